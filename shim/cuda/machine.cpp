#include "shim/cuda/machine.hpp"

#include "shim/core/session.hpp"
#include "shim/cuda/allocations.hpp"
#include "shim/cuda/driver.hpp"
#include "shim/cupti/subscription.hpp"
#include "shim/process/description.hpp"
#include "shim/stacks/site.hpp"
#include "tracer/format/results.hpp"
#include "tracer/inspect/gpu_inventory.hpp"

namespace gputrace::shim {
namespace {

struct Machine {
  std::atomic<bool> success_claimed;
  std::atomic<bool> failure_claimed;
  std::atomic<uint32_t> memory_states;
  std::atomic<int64_t> last_memory_state_ns;
  Inventory at_success;
  Inventory at_failure;
};
PER_TRACE(Machine, machine);

int driver_version() {
  int version = 0;
  if (find_driver() && driver.version != nullptr) driver.version(&version);
  return version;
}

wire::Id variable_id(std::string_view name) {
  const char* value = variable(name);
  return value == nullptr ? 0 : text_id(value);
}

void record_initialisation(int result, int runtime_version, Inventory& inventory) {
  wire::Initialisation start{{},
                             ticks(),
                             exact_site(),
                             result,
                             0,
                             driver_version(),
                             runtime_version,
                             variable_id("CUDA_VISIBLE_DEVICES"),
                             variable_id("CUDA_DEVICE_ORDER")};
  // NVML's state does not survive a fork either.
  if ((session.writer.header().flags & wire::kForkedAfterInit) == 0) {
    const Nvml nvml(find_symbol);
    take_inventory(result == 0 ? driver.library : nullptr, find_symbol, nvml, inventory);
    char release[96]{};
    nvml.driver_release(release);
    start.device_count = inventory.cuda_count;
    if (std::max(inventory.cuda_count, nvml.count()) > wire::kMaxDevices) session.writer.set_flag(wire::kUnlistedGpus);
    start.driver_release = release[0] == '\0' ? 0 : text_id(field_text(release));
    start.inventory_complete = nvml.available();
  }
  session.writer.define(start);
  for (int i = 0; i < inventory.count; ++i) session.writer.define(inventory.devices[i]);
  describe_libraries();
  session.writer.update_clock();
}

void on_driver_log(void*, CUlogLevel, char* message, size_t length) {
  if (this_thread.level == Level::kShim || message == nullptr || !recording()) return;
  if (const Note note; note)
    note.write_failure({.kind = wire::FailureKind::kDriverLog}, {}, {}, {message, strnlen(message, length)});
}

int runtime_version_of(const Entry& entry) {
  const auto runtime = entry.library() == Library::kRuntime ? object_holding(entry.real) : std::nullopt;
  return runtime ? static_cast<int>(library_version(*runtime)) : 0;
}

}  // namespace

void note_initialisation(const Entry& entry, int result) {
  int count = 0;
  const bool initialised =
      find_driver() && driver.device_count != nullptr && driver.device_count(&count) == CUDA_SUCCESS;
  if (initialised && !machine.success_claimed.exchange(true)) {
    record_initialisation(0, runtime_version_of(entry), machine.at_success);
    if (driver.register_log_callback != nullptr) {
      CUlogsCallbackHandle handle{};
      driver.register_log_callback(on_driver_log, nullptr, &handle);
    }
    session.cuda_ready = true;
    start_cupti(variable_text("GPUTRACE_CUPTI"), UnseenCalls::kIgnore);
  }
  // A driver call that merely came before cuInit is no failed start.
  const bool too_early = result == cuda_result::kNotInitialised && entry.library() == Library::kDriver;
  if (!initialised && result != 0 && !too_early && !machine.failure_claimed.exchange(true)) {
    record_initialisation(result, runtime_version_of(entry), machine.at_failure);
  }
}

void note_driver_request(int version) {
  if (version < 12000 || session.cuda_ready || machine.failure_claimed) return;
  const int served = driver_version();
  if (served == 0 || version / 1000 <= served / 1000 || !start_recording() || machine.failure_claimed.exchange(true))
    return;
  const Restore level(this_thread.level, Level::kShim);
  record_initialisation(cuda_result::kInsufficientDriver, version, machine.at_failure);
}

void note_memory_state(int ordinal) {
  // Asking NVML takes milliseconds, and an allocator at its limit may fail and retry all day.
  constexpr uint32_t kAlwaysTaken = 8;
  constexpr uint32_t kMostTaken = 512;
  if (!session.cuda_ready || ordinal < 0 || ordinal >= machine.at_success.visible) return;
  const int64_t now = clock_ns(CLOCK_MONOTONIC);
  const uint32_t taken = machine.memory_states;
  if (taken >= kMostTaken || (taken >= kAlwaysTaken && now - machine.last_memory_state_ns < taken * 100'000'000LL))
    return;
  ++machine.memory_states;
  machine.last_memory_state_ns = now;

  const wire::Device& device = machine.at_success.devices[ordinal];
  wire::MemoryState state{{}, ticks(), device.total_bytes, 0, bytes_allocated_on(ordinal), device.smi_index, ordinal};
  wire::MemoryHolder holders[32];
  const auto known = device.partition != 0 ? std::span<wire::MemoryHolder>()
                                           : Nvml(find_symbol).memory(device.smi_index, state, holders);
  session.writer.define(state, bytes_of(known.data(), known.size()));
}

}  // namespace gputrace::shim
