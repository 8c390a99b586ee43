#include "shim/cuda/machine.hpp"

#include "shim/cuda/memory.hpp"
#include "shim/process/driver.hpp"
#include "shim/recording/session.hpp"

#include "shim/loader/loader.hpp"
#include "shim/process/libraries.hpp"
#include "shim/process/nvml_questions.hpp"
#include "shim/recording/driver_log.hpp"
#include "shim/recording/host_evidence.hpp"
#include "shim/stacks/site.hpp"
#include "tracer/format/results.hpp"
#include "tracer/inspect/gpu_inventory.hpp"

namespace gputrace::shim {
namespace {

// A start of CUDA, as it is recorded.
struct Start {
  Inventory inventory;
  wire::Id record;
  wire::Id devices[wire::kMaxDevices];
  std::atomic<bool> lacks_physical_gpus;
};

struct Machine {
  std::atomic<bool> success_claimed;
  std::atomic<bool> failure_claimed;
  std::atomic<bool> refusal_is_inferred;  // From a request for entry points, and from no failing call.
  std::atomic<uint32_t> examinations;
  std::atomic<uint32_t> memory_states;
  std::atomic<int64_t> last_memory_state_ns;
  Start at_success;
  Start at_failure;
};
PER_TRACE(Machine, machine);

constinit std::atomic<int> remembered_driver_version;

int driver_version() {
  int version = remembered_driver_version;
  if (find_driver() && driver.version != nullptr) driver.version(&version);
  return version;
}

wire::Id variable_id(std::string_view name) {
  const char* value = variable(name);
  return value == nullptr ? 0 : text_id(value);
}

void add_physical_gpus_to(Start& start) {
  if (!start.lacks_physical_gpus.exchange(false)) return;
  const HostGpus* host = ask_nvml_for_gpus();
  const Note note;
  auto* record = session.writer.find<wire::Initialisation>(start.record);
  if (host == nullptr || !note || record == nullptr) return;
  note_gpu_health(note, first_gpu_health());
  Inventory& inventory = start.inventory;
  merge_physical_gpus(host->gpus, inventory);
  for (int i = 0; i < inventory.count; ++i) {
    if (i >= inventory.visible)
      session.writer.define(inventory.devices[i]);
    else if (auto* device = session.writer.find<wire::Device>(start.devices[i]))
      *device = inventory.devices[i];
  }
  if (host->gpus.count > wire::kMaxDevices) session.writer.set_flag(wire::kUnlistedGpus);
  if (host->driver_release[0] != '\0') record->driver_release = text_id(field_text(host->driver_release));
  record->inventory_complete = host->gpus.count >= 0;
}

void record_initialisation(int result, int runtime_version, Start& start) {
  wire::Initialisation record{{},
                              ticks(),
                              exact_site(),
                              result,
                              0,
                              driver_version(),
                              runtime_version,
                              variable_id("CUDA_VISIBLE_DEVICES"),
                              variable_id("CUDA_DEVICE_ORDER")};
  // NVML's state does not survive a fork either.
  const bool may_ask = (session.writer.header().flags & wire::kForkedAfterInit) == 0;
  Inventory& inventory = start.inventory;
  if (may_ask && result == 0) list_visible_gpus(driver.library, find_symbol, inventory);
  record.device_count = inventory.cuda_count;
  if (inventory.cuda_count > wire::kMaxDevices) session.writer.set_flag(wire::kUnlistedGpus);
  start.record = session.writer.define(record);
  for (int i = 0; i < inventory.visible; ++i) start.devices[i] = session.writer.define(inventory.devices[i]);
  start.lacks_physical_gpus = may_ask;
  add_physical_gpus();
  describe_libraries();
  session.writer.update_clock();
}

void on_driver_log(void*, CUlogLevel, char* message, size_t length) {
  if (this_thread.level != Level::kShim && message != nullptr && has_called_cuda())
    hold_driver_message({message, strnlen(message, length)});
}

int runtime_version_of(const Entry& entry) {
  const auto runtime = entry.library() == Library::kRuntime ? object_holding(entry.real) : std::nullopt;
  return runtime ? static_cast<int>(library_version(*runtime)) : 0;
}

bool driver_is_initialised() {
  int count = 0;
  return find_driver() && driver.device_count != nullptr && driver.device_count(&count) == CUDA_SUCCESS;
}

bool note_success(int runtime_version) {
  if (machine.success_claimed.exchange(true)) return false;
  start_following_contexts();
  record_initialisation(0, runtime_version, machine.at_success);
  if (CUlogsCallbackHandle handle{}; driver.register_log_callback != nullptr)
    driver.register_log_callback(on_driver_log, nullptr, &handle);
  session.cuda_ready = true;
  return true;
}

bool is_cuinit(const Call& call) { return call.event != nullptr && call.event->kind == Kind::kInitialise; }

// Asking a driver that has not started is an error, which would go into the driver's log as if the job had made it.
bool may_have_started_cuda(const Call& call) {
  using namespace cuda_result;
  constexpr int32_t kFailedStarts[] = {kNotInitialised, kStubLibrary,    kInsufficientDriver, kNoDevice,
                                       kSystemNotReady, kDriverMismatch, kCompatUnsupported};
  if (call.result == 0) return call.implies_initialisation;
  return !is_cuinit(call) && !machine.failure_claimed && std::ranges::count(kFailedStarts, call.result) == 0;
}

void note_memory_state(int ordinal) {
  // Asking NVML takes milliseconds, and an allocator at its limit may fail and retry for weeks.
  constexpr uint32_t kAlwaysTaken = 8;
  constexpr int64_t kPauseStepNs = 100'000'000, kLongestPauseNs = 30'000'000'000;
  const Inventory& inventory = machine.at_success.inventory;
  if (!session.cuda_ready || ordinal < 0 || ordinal >= inventory.visible) return;
  const int64_t now = clock_ns(CLOCK_MONOTONIC);
  const uint32_t taken = machine.memory_states;
  if (taken >= kAlwaysTaken && now - machine.last_memory_state_ns < std::min(taken * kPauseStepNs, kLongestPauseNs))
    return;
  ++machine.memory_states;
  machine.last_memory_state_ns = now;

  const wire::Device& device = inventory.devices[ordinal];
  GpuMemory memory{{{}, ticks(), device.total_bytes, 0, bytes_held_on(ordinal), device.smi_index, ordinal}};
  if (device.partition == 0) ask_nvml_for_memory(memory);
  define(memory.state, bytes_of(memory.holders, memory.holder_count));
}

}  // namespace

int driver_version_without_loader() {
  int version = remembered_driver_version;
  if (const auto ask = load_acquire(driver.version); version == 0 && ask != nullptr) ask(&version);
  return version;
}

void add_physical_gpus() {
  if (session.writer.extent() == Extent::kNoFile) return;
  const Restore keep_errno(errno);
  const NoCancellation no_cancellation;
  add_physical_gpus_to(machine.at_failure);
  add_physical_gpus_to(machine.at_success);
}

bool note_initialisation(const Call& call) {
  if (may_have_started_cuda(call) && driver_is_initialised()) return note_success(runtime_version_of(call.entry));
  // A driver call that merely came before cuInit is no failed start.
  const bool too_early = call.result == cuda_result::kNotInitialised && call.entry.library() == Library::kDriver;
  if (call.result == 0 || too_early || machine.success_claimed) return false;
  if (!machine.failure_claimed.exchange(true)) {
    record_initialisation(call.result, runtime_version_of(call.entry), machine.at_failure);
    note_host_after_failure(Note());
  } else if (is_cuinit(call) && machine.refusal_is_inferred.exchange(false)) {
    // The runtime has gone on to start the driver, so it did not reject the driver as too old after all.
    if (auto* record = session.writer.find<wire::Initialisation>(machine.at_failure.record))
      record->result = call.result;
  }
  return false;
}

void look_for_initialised_driver() {
  if (!session.cuda_ready && driver_is_initialised()) note_success(0);
}

void remember_driver_version(const void* driver_function) {
  if (session.cuda_ready || remembered_driver_version != 0) return;
  // Not through find_driver, which would keep the driver loaded.
  const auto ask = reinterpret_cast<decltype(driver.version)>(symbol_beside(driver_function, "cuDriverGetVersion"));
  if (int version = 0; ask != nullptr && ask(&version) == CUDA_SUCCESS) remembered_driver_version = version;
}

bool driver_will_be_refused(int runtime_version) {
  if (runtime_version < 12000 || session.cuda_ready || machine.failure_claimed) return false;
  const int served = driver_version();
  return served != 0 && runtime_version / 1000 > served / 1000;
}

void note_refused_driver(int runtime_version) {
  if (machine.failure_claimed.exchange(true)) return;
  machine.refusal_is_inferred = true;
  const Restore level(this_thread.level, Level::kShim);
  Note().persist();
  record_initialisation(cuda_result::kInsufficientDriver, runtime_version, machine.at_failure);
}

void examine_machine() {
  // After a fault every call fails, and a program may go on making them.
  constexpr uint32_t kMostExaminations = 3;
  if (machine.examinations >= kMostExaminations || machine.examinations++ >= kMostExaminations) return;
  const bool may_ask = session.cuda_ready && !was_forked_after_init();
  const std::span<const GpuHealth> gpus = may_ask ? ask_nvml_for_health() : std::span<const GpuHealth>();
  const Note note;
  note_gpu_health(note, gpus);
  note_host_after_failure(note);
}

void note_if_out_of_memory(Call& call) {
  if (call.finds_memory_taken) note_memory_state(call.refresh_device());
  if (call.result != cuda_result::kOutOfMemory) return;
  const Kind kind = call.event != nullptr ? call.event->kind : Kind::kOther;
  if (kind == Kind::kAllocate)
    note_memory_state(call.payload<wire::Block>().device);
  else if (kind == Kind::kCreateContext || kind == Kind::kSelectDevice)
    note_memory_state(call.payload<wire::Ordinals>().ordinal);
  else
    note_memory_state(call.device());
}

}  // namespace gputrace::shim
