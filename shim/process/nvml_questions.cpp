#include "shim/process/nvml_questions.hpp"

#include "shim/base/background_thread.hpp"
#include "shim/loader/loader.hpp"
#include "shim/recording/session.hpp"
#include "tracer/writer/settings.hpp"

namespace gputrace::shim {
namespace {

constexpr int64_t kPatienceNs = 1'000'000'000;

// A thread that is late still writes here, so none of it is on the caller's stack.
struct Questioning {
  Lock lock;
  NvmlLibrary library;
  void (*question)(const Nvml&);
  std::atomic<bool> is_answered;
  bool was_late;
  bool has_listed;
  HostGpus host;
  GpuMemory memory;
};
PER_TRACE(Questioning, asking);

void* answer(void*) {
  this_thread.level = Level::kShim;
  asking.question(Nvml(asking.library));
  asking.is_answered = true;
  return nullptr;
}

// On the job's thread, which may be holding the loader's lock.
NvmlLibrary load_nvml() {
  if (read_settings().uses_nvml) return NvmlLibrary(find_symbol);
  session.writer.set_flag(wire::kNvmlSwitchedOff);
  return {};
}

// The lock must be held.
bool ask(const NvmlLibrary& library, void (*question)(const Nvml&)) {
  if (!library.is_present()) return false;
  asking.library = library;
  asking.question = question;
  asking.is_answered = false;
  const std::optional<pthread_t> thread = start_joinable_thread(answer);
  if (!thread) return false;
  const int64_t deadline = clock_ns(CLOCK_MONOTONIC) + kPatienceNs;
  while (!asking.is_answered && clock_ns(CLOCK_MONOTONIC) < deadline) nap();
  asking.was_late = !asking.is_answered;
  if (asking.was_late)
    pthread_detach(*thread);
  else
    pthread_join(*thread, nullptr);
  return !asking.was_late;
}

}  // namespace

const HostGpus* ask_nvml_for_gpus() {
  const NvmlLibrary library = load_nvml();
  const Holding holding(asking.lock);
  if (!holding) return nullptr;
  if (!asking.has_listed && !asking.was_late) {
    asking.has_listed = ask(library, [](const Nvml& nvml) {
      list_physical_gpus(nvml, asking.host.gpus);
      nvml.driver_release(asking.host.driver_release);
    });
  }
  return asking.has_listed ? &asking.host : nullptr;
}

void ask_nvml_for_memory(GpuMemory& memory) {
  const NvmlLibrary library = load_nvml();
  const Holding holding(asking.lock);
  if (!holding || asking.was_late) return;
  asking.memory = memory;
  const bool answered = ask(library, [](const Nvml& nvml) {
    GpuMemory& asked = asking.memory;
    asked.holder_count = nvml.memory(asked.state.smi_index, asked.state, asked.holders).size();
  });
  if (answered) memory = asking.memory;
}

}  // namespace gputrace::shim
