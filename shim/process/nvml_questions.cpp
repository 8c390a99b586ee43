#include "shim/process/nvml_questions.hpp"

#include <array>

#include "shim/base/background_thread.hpp"
#include "shim/loader/loader.hpp"
#include "shim/recording/session.hpp"
#include "tracer/writer/settings.hpp"

namespace gputrace::shim {
namespace {

constexpr int64_t kPatienceNs = 1'000'000'000;

// The NVML thread may still write here after its caller has timed out, so none of this is on the caller's stack.
struct Questioning {
  Lock lock;
  NvmlLibrary library;
  void (*question)(const Nvml&);
  std::atomic<bool> is_answered;
  bool was_late;
  std::atomic<bool> has_listed;
  std::atomic<size_t> health_count;
  std::optional<std::array<GpuHealth, wire::kMaxDevices>> health;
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

// Runs on the job's thread, because that thread may hold the loader's lock, which would block ours.
NvmlLibrary load_nvml() {
  if (read_settings().uses_nvml) return NvmlLibrary(find_symbol);
  session.writer.set_flag(wire::kNvmlSwitchedOff);
  return {};
}

void examine_gpus(const Nvml& nvml) {
  asking.health_count = 0;
  auto& health = asking.health.emplace();
  for (int index = 0; index < std::min(nvml.count(), wire::kMaxDevices); ++index) {
    health[index] = nvml.health(index);
    health[index].time_ns = clock_ns(CLOCK_REALTIME);
    ++asking.health_count;
  }
}

// Those GPUs that had answered in time.
std::span<const GpuHealth> examined_gpus() {
  const size_t count = asking.health_count;
  return count != 0 ? std::span<const GpuHealth>(asking.health->data(), count) : std::span<const GpuHealth>();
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
    ask(library, [](const Nvml& nvml) {
      list_physical_gpus(nvml, asking.host.gpus);
      nvml.driver_release(asking.host.driver_release);
      asking.has_listed = true;
      examine_gpus(nvml);
    });
  }
  return asking.has_listed ? &asking.host : nullptr;
}

std::span<const GpuHealth> first_gpu_health() { return examined_gpus(); }

std::span<const GpuHealth> ask_nvml_for_health() {
  const NvmlLibrary library = load_nvml();
  const Holding holding(asking.lock);
  if (!holding || asking.was_late) return {};
  ask(library, examine_gpus);
  return examined_gpus();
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
