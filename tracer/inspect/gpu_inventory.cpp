#include "tracer/inspect/gpu_inventory.hpp"

#include <cuda.h>
#include <dlfcn.h>
#include <unistd.h>
#define NVML_NO_UNVERSIONED_FUNC_DEFS
#include <nvml.h>

#include "tracer/format/text.hpp"

namespace gputrace {
namespace {

// True if the library has the function and it succeeds.
template <class Function, class... Arguments>
bool call(SymbolLookup lookup, void* library, const char* name, Arguments... arguments) {
  auto* function = library == nullptr ? nullptr : reinterpret_cast<Function*>(lookup(library, name));
  return function != nullptr && function(arguments...) == 0;
}

template <class Function, class... Arguments>
nvmlReturn_t call(const NvmlLibrary& library, const char* name, Arguments... arguments) {
  auto* function = reinterpret_cast<Function*>(library.function(name));
  return function != nullptr ? function(arguments...) : NVML_ERROR_FUNCTION_NOT_FOUND;
}

constexpr std::string_view kNvmlFunctions[] = {"nvmlInit_v2",
                                               "nvmlShutdown",
                                               "nvmlDeviceGetCount_v2",
                                               "nvmlDeviceGetHandleByIndex_v2",
                                               "nvmlDeviceGetUUID",
                                               "nvmlDeviceGetName",
                                               "nvmlDeviceGetCudaComputeCapability",
                                               "nvmlDeviceGetPciInfo_v3",
                                               "nvmlDeviceGetMemoryInfo",
                                               "nvmlSystemGetDriverVersion",
                                               "nvmlDeviceGetComputeRunningProcesses_v3",
                                               "nvmlDeviceGetTotalEccErrors",
                                               "nvmlDeviceGetComputeMode",
                                               "nvmlDeviceGetFieldValues",
                                               "nvmlDeviceGetNvLinkState",
                                               "nvmlDeviceGetCurrentClocksThrottleReasons",
                                               "nvmlEventSetCreate",
                                               "nvmlEventSetFree",
                                               "nvmlDeviceRegisterEvents",
                                               "nvmlEventSetWait_v2"};

#define NVML_RESULT(name, ...) call<decltype(name)>(library_, #name __VA_OPT__(, ) __VA_ARGS__)
#define NVML(...) (NVML_RESULT(__VA_ARGS__) == NVML_SUCCESS)
#define DRIVER(name, ...) call<decltype(name)>(lookup, driver, #name, __VA_ARGS__)

template <class Record>
void set_pci_address(Record& device, unsigned domain, unsigned bus, unsigned slot) {
  FixedText<16> address;
  address.append_digits(domain, 16, 4) << ':';
  address.append_digits(bus, 16, 2) << ':';
  address.append_digits(slot, 16, 2) << ".0";
  set_field(device.pci_bus_id, address.view());
}

void set_uuid(wire::Device& device, const CUuuid& uuid) {
  FixedText<48> text;
  text << "GPU";
  for (size_t i = 0; i < sizeof uuid.bytes; ++i) {
    if (i == 0 || i == 4 || i == 6 || i == 8 || i == 10) text << '-';
    text.append_digits(static_cast<uint8_t>(uuid.bytes[i]), 16, 2);
  }
  set_field(device.uuid, text.view());
}

void describe_visible(void* driver, SymbolLookup lookup, int ordinal, wire::Device& device) {
  device = {{}, ordinal, -1};
  CUdevice handle = ordinal;
  DRIVER(cuDeviceGet, &handle, ordinal);
  const auto attribute = [&](CUdevice_attribute which) {
    int value = 0;
    DRIVER(cuDeviceGetAttribute, &value, which, handle);
    return value;
  };
  device.sm = attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) * 10 +
              attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
  device.pageable_access = attribute(CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS);
  device.integrated = attribute(CU_DEVICE_ATTRIBUTE_INTEGRATED);
  set_pci_address(device, attribute(CU_DEVICE_ATTRIBUTE_PCI_DOMAIN_ID), attribute(CU_DEVICE_ATTRIBUTE_PCI_BUS_ID),
                  attribute(CU_DEVICE_ATTRIBUTE_PCI_DEVICE_ID));
  DRIVER(cuDeviceTotalMem_v2, &device.total_bytes, handle);
  DRIVER(cuDeviceGetName, +device.name, static_cast<int>(sizeof device.name - 1), handle);
  if (CUuuid uuid{}; DRIVER(cuDeviceGetUuid_v2, &uuid, handle) ||
                     call<decltype(cuDeviceGetUuid_v2)>(lookup, driver, "cuDeviceGetUuid", &uuid, handle)) {
    set_uuid(device, uuid);
  }
}

// Gives visible devices their nvidia-smi index. False if this GPU is hidden.
bool match_visible(const wire::Device& physical, std::span<wire::Device> visible) {
  for (wire::Device& device : visible) {
    if (field_text(device.uuid) != field_text(physical.uuid)) continue;
    device.smi_index = physical.smi_index;
    device.partition = 0;
    return true;
  }
  bool matched = false;
  for (wire::Device& device : visible) {
    if (device.smi_index >= 0 || field_text(device.pci_bus_id) != field_text(physical.pci_bus_id)) continue;
    device.smi_index = physical.smi_index;
    if (device.uuid[0] == '\0') {
      set_field(device.uuid, field_text(physical.uuid));
    } else if (physical.uuid[0] != '\0') {
      device.partition = 1;
      std::copy_n("MIG", 3, device.uuid);
    }
    matched = true;
  }
  return matched;
}

}  // namespace

NvmlLibrary::NvmlLibrary(SymbolLookup lookup) {
  static_assert(std::size(kNvmlFunctions) <= sizeof functions_ / sizeof(void*));
  void* library = dlopen("libnvidia-ml.so.1", RTLD_LAZY | RTLD_LOCAL);
  if (library == nullptr) dlerror();
  for (size_t i = 0; library != nullptr && i < std::size(kNvmlFunctions); ++i)
    functions_[i] = lookup(library, kNvmlFunctions[i].data());
}

void* NvmlLibrary::function(std::string_view name) const {
  const auto* listed = std::ranges::find(kNvmlFunctions, name);
  return listed != std::end(kNvmlFunctions) ? functions_[listed - kNvmlFunctions] : nullptr;
}

Nvml::Nvml(const NvmlLibrary& library) : library_(library) {
  initialised_ = NVML(nvmlInit_v2);
  if (unsigned count = 0; initialised_ && NVML(nvmlDeviceGetCount_v2, &count)) count_ = static_cast<int>(count);
}

Nvml::~Nvml() {
  if (xids_ != nullptr) NVML_RESULT(nvmlEventSetFree, xids_);
  if (initialised_) NVML_RESULT(nvmlShutdown);
}

bool Nvml::describe(int index, wire::Device& device) const {
  device = {{}, wire::kNoDevice, index};
  nvmlDevice_t handle{};
  if (!NVML(nvmlDeviceGetHandleByIndex_v2, index, &handle)) return false;
  if (char uuid[NVML_DEVICE_UUID_V2_BUFFER_SIZE]{}; NVML(nvmlDeviceGetUUID, handle, +uuid, sizeof uuid)) {
    set_field(device.uuid, field_text(uuid));
  }
  NVML_RESULT(nvmlDeviceGetName, handle, +device.name, sizeof device.name);
  if (int major = 0, minor = 0; NVML(nvmlDeviceGetCudaComputeCapability, handle, &major, &minor)) {
    device.sm = major * 10 + minor;
  }
  if (nvmlPciInfo_t pci{}; NVML(nvmlDeviceGetPciInfo_v3, handle, &pci)) {
    set_pci_address(device, pci.domain, pci.bus, pci.device);
  }
  if (nvmlMemory_t memory{}; NVML(nvmlDeviceGetMemoryInfo, handle, &memory)) device.total_bytes = memory.total;
  return true;
}

void Nvml::driver_release(std::span<char> text) const {
  if (initialised_) NVML_RESULT(nvmlSystemGetDriverVersion, text.data(), text.size());
}

std::span<wire::MemoryHolder> Nvml::memory(int index, wire::MemoryState& state,
                                           std::span<wire::MemoryHolder> holders) const {
  nvmlDevice_t handle{};
  if (!available() || index < 0 || !NVML(nvmlDeviceGetHandleByIndex_v2, index, &handle)) return {};
  if (nvmlMemory_t memory{}; NVML(nvmlDeviceGetMemoryInfo, handle, &memory)) {
    state.total_bytes = memory.total;
    state.used_bytes = memory.used;
  }
  nvmlProcessInfo_t processes[64]{};
  unsigned count = std::size(processes);
  if (!NVML(nvmlDeviceGetComputeRunningProcesses_v3, handle, &count, +processes)) return {};
  holders = holders.first(std::min({size_t{count}, holders.size(), std::size(processes)}));
  for (size_t i = 0; i < holders.size(); ++i) {
    const bool known = processes[i].usedGpuMemory != static_cast<unsigned long long>(NVML_VALUE_NOT_AVAILABLE);
    holders[i] = {known ? processes[i].usedGpuMemory : 0, processes[i].pid};
  }
  return holders;
}

GpuHealth Nvml::health(int index) const {
  GpuHealth health{.smi_index = index};
  const auto answers = [&](nvmlReturn_t result) {
    if (result == NVML_ERROR_GPU_IS_LOST) health.is_lost = 1;
    if (result == NVML_ERROR_RESET_REQUIRED && health.recovery <= Recovery::kNone)
      health.recovery = Recovery::kResetGpu;
    return result == NVML_SUCCESS;
  };
  nvmlDevice_t handle{};
  if (!answers(NVML_RESULT(nvmlDeviceGetHandleByIndex_v2, index, &handle))) return health;
  if (char uuid[NVML_DEVICE_UUID_V2_BUFFER_SIZE]{}; answers(NVML_RESULT(nvmlDeviceGetUUID, handle, +uuid, sizeof uuid)))
    set_field(health.uuid, field_text(uuid));
  if (nvmlPciInfo_t pci{}; NVML(nvmlDeviceGetPciInfo_v3, handle, &pci))
    set_pci_address(health, pci.domain, pci.bus, pci.device);
  nvmlFieldValue_t recovery{NVML_FI_DEV_GET_GPU_RECOVERY_ACTION};
  if (answers(NVML_RESULT(nvmlDeviceGetFieldValues, handle, 1, &recovery)) && answers(recovery.nvmlReturn))
    health.recovery = static_cast<Recovery>(recovery.value.uiVal);
  if (unsigned long long errors = 0; answers(NVML_RESULT(
          nvmlDeviceGetTotalEccErrors, handle, NVML_MEMORY_ERROR_TYPE_UNCORRECTED, NVML_VOLATILE_ECC, &errors)))
    health.uncorrected_errors = static_cast<int64_t>(errors);
  if (nvmlComputeMode_t mode{}; answers(NVML_RESULT(nvmlDeviceGetComputeMode, handle, &mode)))
    health.compute_mode = static_cast<ComputeMode>(mode);
  if (nvmlEnableState_t state{}; NVML(nvmlDeviceGetNvLinkState, handle, 0U, &state))
    health.has_nvlink = state == NVML_FEATURE_ENABLED;
  wire::MemoryState unused{};
  wire::MemoryHolder holder[1];
  if (health.compute_mode == ComputeMode::kExclusiveProcess && !memory(index, unused, holder).empty())
    health.first_holder = static_cast<int32_t>(holder[0].pid);
  return health;
}

uint32_t Nvml::slowdown_reasons(int index) const {
  // Drivers of every age have this older name of nvmlDeviceGetCurrentClocksEventReasons.
  using Function = decltype(nvmlDeviceGetCurrentClocksEventReasons);
  nvmlDevice_t handle{};
  unsigned long long reasons = 0;
  if (!NVML(nvmlDeviceGetHandleByIndex_v2, index, &handle) ||
      call<Function>(library_, "nvmlDeviceGetCurrentClocksThrottleReasons", handle, &reasons) != NVML_SUCCESS)
    return 0;
  return reasons & (kHardwareSlowdown | kSoftwareThermal | kHardwareThermal | kPowerBrake);
}

bool Nvml::listen_for_xids() {
  if (!available() || !NVML(nvmlEventSetCreate, &xids_)) return false;
  bool listens = false;
  for (int index = 0; index < count_; ++index) {
    nvmlDevice_t handle{};
    listens |= NVML(nvmlDeviceGetHandleByIndex_v2, index, &handle) &&
               NVML(nvmlDeviceRegisterEvents, handle, nvmlEventTypeXidCriticalError, xids_);
  }
  return listens;
}

std::optional<KernelEvent> Nvml::next_xid(int patience_ms) const {
  nvmlEventData_t data{};
  const nvmlReturn_t result = NVML_RESULT(nvmlEventSetWait_v2, xids_, &data, patience_ms);
  // Once a GPU is lost, the wait may fail at once each time.
  if (result != NVML_SUCCESS && result != NVML_ERROR_TIMEOUT) usleep(patience_ms * 1000);
  if (result != NVML_SUCCESS || data.eventType != nvmlEventTypeXidCriticalError) return std::nullopt;
  KernelEvent event{.code = static_cast<int32_t>(data.eventData)};
  if (nvmlPciInfo_t pci{}; NVML(nvmlDeviceGetPciInfo_v3, data.device, &pci))
    set_pci_address(event, pci.domain, pci.bus, pci.device);
  return event;
}

void list_physical_gpus(const Nvml& nvml, PhysicalGpus& gpus) {
  gpus.count = nvml.count();
  for (int index = 0; index < std::min(gpus.count, wire::kMaxDevices); ++index)
    gpus.answered[index] = nvml.describe(index, gpus.devices[index]);
}

void list_visible_gpus(void* driver, SymbolLookup lookup, Inventory& inventory) {
  if (!DRIVER(cuDeviceGetCount, &inventory.cuda_count)) inventory.cuda_count = 0;
  inventory.count = inventory.visible = std::clamp(inventory.cuda_count, 0, wire::kMaxDevices);
  for (int ordinal = 0; ordinal < inventory.visible; ++ordinal) {
    describe_visible(driver, lookup, ordinal, inventory.devices[ordinal]);
  }
}

void merge_physical_gpus(const PhysicalGpus& gpus, Inventory& inventory) {
  const std::span visible(inventory.devices, inventory.visible);
  for (int index = 0; index < std::min(gpus.count, wire::kMaxDevices); ++index) {
    if (!gpus.answered[index] || !match_visible(gpus.devices[index], visible))
      inventory.devices[inventory.count++] = gpus.devices[index];
  }
}

void take_inventory(void* driver, SymbolLookup lookup, const Nvml& nvml, Inventory& inventory) {
  PhysicalGpus gpus;
  list_physical_gpus(nvml, gpus);
  list_visible_gpus(driver, lookup, inventory);
  merge_physical_gpus(gpus, inventory);
}

}  // namespace gputrace
