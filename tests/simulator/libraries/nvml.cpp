// The stand-in NVML. Like nvidia-smi, it lists every GPU in PCI bus order, whatever CUDA's variables say.
#define NVML_NO_UNVERSIONED_FUNC_DEFS
#include <nvml.h>

#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <functional>
#include <map>

#include "common/health.h"
#include "common/ledger.h"

struct nvmlEventSet_st {
  std::map<int, int> first_xids;  // By GPU: the number of the first Xid after its registration.
  int next = 0;
};

namespace sim {
namespace {

std::atomic<int> initialisations = 0;

const Gpu* to_gpu(nvmlDevice_t device) {
  for (const Gpu& gpu : machine().gpus) {
    if (static_cast<const void*>(&gpu) == device) return &gpu;
  }
  return nullptr;
}

nvmlReturn_t check(bool arguments_valid) {
  if (initialisations <= 0) return NVML_ERROR_UNINITIALIZED;
  return arguments_valid ? NVML_SUCCESS : NVML_ERROR_INVALID_ARGUMENT;
}

#define CHECK(arguments_valid) \
  if (const nvmlReturn_t error = check(arguments_valid)) return error

#define CHECK_GPU(device, arguments_valid)    \
  CHECK(to_gpu(device) && (arguments_valid)); \
  if (health::is_lost(*to_gpu(device))) return NVML_ERROR_GPU_IS_LOST

nvmlReturn_t find_device(nvmlDevice_t* device, const std::function<bool(const Gpu&)>& matches) {
  for (const Gpu& gpu : machine().gpus) {
    if (!matches(gpu)) continue;
    if (health::is_lost(gpu)) return NVML_ERROR_GPU_IS_LOST;
    *device = reinterpret_cast<nvmlDevice_t>(const_cast<Gpu*>(&gpu));
    return NVML_SUCCESS;
  }
  return NVML_ERROR_NOT_FOUND;
}

nvmlReturn_t copy_text(const std::string& text, char* buffer, unsigned length) {
  if (text.size() >= length) return NVML_ERROR_INSUFFICIENT_SIZE;
  std::snprintf(buffer, length, "%s", text.c_str());
  return NVML_SUCCESS;
}

template <class ProcessInfo>
nvmlReturn_t list_processes(nvmlDevice_t device, unsigned* count, ProcessInfo* processes) {
  CHECK(to_gpu(device) && count && (processes || *count == 0));
  const auto holders = ledger::holders(*to_gpu(device));
  const bool fits = holders.size() <= *count;
  *count = holders.size();
  if (!fits) return NVML_ERROR_INSUFFICIENT_SIZE;
  for (const ledger::Holder& holder : holders) {
    ProcessInfo& process = *processes++ = {static_cast<unsigned>(holder.pid), holder.bytes};
    if constexpr (requires { process.gpuInstanceId; }) process.gpuInstanceId = process.computeInstanceId = UINT32_MAX;
  }
  return NVML_SUCCESS;
}

int driver_branch() {
  const std::map<int, int> branches{{0, 450},     {11040, 470}, {11080, 520}, {12000, 525}, {12010, 530}, {12020, 535},
                                    {12030, 545}, {12040, 550}, {12050, 555}, {12060, 560}, {12070, 565}, {12080, 570},
                                    {12090, 575}, {13000, 580}, {13010, 590}, {13020, 595}};
  return std::prev(branches.upper_bound(machine().driver_version))->second;
}

}  // namespace

extern "C" {

nvmlReturn_t nvmlInit_v2() {
  ++initialisations;
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlInitWithFlags(unsigned) { return nvmlInit_v2(); }

nvmlReturn_t nvmlShutdown() {
  CHECK(true);
  --initialisations;
  return NVML_SUCCESS;
}

const char* nvmlErrorString(nvmlReturn_t result) {
  constexpr const char* kTexts[] = {"Success",
                                    "Uninitialized",
                                    "Invalid Argument",
                                    "Not Supported",
                                    "Insufficient Permissions",
                                    "Already Initialized",
                                    "Not Found",
                                    "Insufficient Size"};
  return result < std::size(kTexts) ? kTexts[result] : "Unknown Error";
}

nvmlReturn_t nvmlSystemGetDriverVersion(char* version, unsigned length) {
  CHECK(version);
  return copy_text(std::to_string(driver_branch()) + ".65.06", version, length);
}

nvmlReturn_t nvmlSystemGetCudaDriverVersion_v2(int* version) {
  if (!version) return NVML_ERROR_INVALID_ARGUMENT;
  *version = machine().driver_version;
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetCount_v2(unsigned* count) {
  CHECK(count);
  *count = machine().gpus.size();
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetHandleByIndex_v2(unsigned index, nvmlDevice_t* device) {
  CHECK(device && index < machine().gpus.size());
  return find_device(device, [&](const Gpu& gpu) { return gpu.index == static_cast<int>(index); });
}

nvmlReturn_t nvmlDeviceGetHandleByUUID(const char* uuid, nvmlDevice_t* device) {
  CHECK(uuid && device);
  return find_device(device, [&](const Gpu& gpu) { return gpu.uuid_text() == uuid; });
}

nvmlReturn_t nvmlDeviceGetHandleByPciBusId_v2(const char* bus_id, nvmlDevice_t* device) {
  CHECK(bus_id && device);
  return find_device(device, [&](const Gpu& gpu) { return gpu.has_bus_id(bus_id); });
}

nvmlReturn_t nvmlDeviceGetIndex(nvmlDevice_t device, unsigned* index) {
  CHECK(to_gpu(device) && index);
  *index = to_gpu(device)->index;
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetMinorNumber(nvmlDevice_t device, unsigned* minor) {
  return nvmlDeviceGetIndex(device, minor);
}

nvmlReturn_t nvmlDeviceGetUUID(nvmlDevice_t device, char* uuid, unsigned length) {
  CHECK(to_gpu(device) && uuid);
  return copy_text(to_gpu(device)->uuid_text(), uuid, length);
}

nvmlReturn_t nvmlDeviceGetName(nvmlDevice_t device, char* name, unsigned length) {
  CHECK(to_gpu(device) && name);
  return copy_text(to_gpu(device)->name, name, length);
}

nvmlReturn_t nvmlDeviceGetPciInfo_v3(nvmlDevice_t device, nvmlPciInfo_t* pci) {
  CHECK(to_gpu(device) && pci);
  *pci = {};
  pci->bus = to_gpu(device)->pci_bus;
  std::snprintf(pci->busIdLegacy, sizeof pci->busIdLegacy, "0000:%02X:00.0", pci->bus & 0xff);
  std::snprintf(pci->busId, sizeof pci->busId, "00000000:%02X:00.0", pci->bus);
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetCudaComputeCapability(nvmlDevice_t device, int* major, int* minor) {
  CHECK(to_gpu(device) && major && minor);
  *major = to_gpu(device)->sm / 10;
  *minor = to_gpu(device)->sm % 10;
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetMemoryInfo(nvmlDevice_t device, nvmlMemory_t* memory) {
  CHECK_GPU(device, memory);
  if (machine().integrated) return NVML_ERROR_NOT_SUPPORTED;
  memory->total = to_gpu(device)->memory;
  memory->used = ledger::used(*to_gpu(device));
  memory->free = memory->total - memory->used;
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetMemoryInfo_v2(nvmlDevice_t device, nvmlMemory_v2_t* memory) {
  CHECK(to_gpu(device) && memory);
  if (machine().integrated) return NVML_ERROR_NOT_SUPPORTED;
  nvmlMemory_t plain{};
  nvmlDeviceGetMemoryInfo(device, &plain);
  *memory = {.version = memory->version, .total = plain.total, .free = plain.free, .used = plain.used};
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetComputeRunningProcesses(nvmlDevice_t device, unsigned* count, nvmlProcessInfo_v1_t* list) {
  return list_processes(device, count, list);
}

nvmlReturn_t nvmlDeviceGetComputeRunningProcesses_v2(nvmlDevice_t device, unsigned* count, nvmlProcessInfo_v2_t* list) {
  return list_processes(device, count, list);
}

nvmlReturn_t nvmlDeviceGetComputeRunningProcesses_v3(nvmlDevice_t device, unsigned* count, nvmlProcessInfo_t* list) {
  return list_processes(device, count, list);
}

nvmlReturn_t nvmlDeviceGetComputeMode(nvmlDevice_t device, nvmlComputeMode_t* mode) {
  CHECK_GPU(device, mode);
  *mode = static_cast<nvmlComputeMode_t>(machine().compute_mode);
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetCurrentClocksEventReasons(nvmlDevice_t device, unsigned long long* reasons) {
  CHECK_GPU(device, reasons);
  *reasons = to_gpu(device)->clock_reasons;
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetCurrentClocksThrottleReasons(nvmlDevice_t device, unsigned long long* reasons) {
  return nvmlDeviceGetCurrentClocksEventReasons(device, reasons);
}

nvmlReturn_t nvmlDeviceGetTotalEccErrors(nvmlDevice_t device, nvmlMemoryErrorType_t type, nvmlEccCounterType_t,
                                         unsigned long long* count) {
  CHECK_GPU(device, count);
  *count = type == NVML_MEMORY_ERROR_TYPE_UNCORRECTED ? health::uncorrected_errors(*to_gpu(device)) : 0;
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetFieldValues(nvmlDevice_t device, int count, nvmlFieldValue_t* fields) {
  CHECK_GPU(device, fields);
  for (nvmlFieldValue_t* field = fields; field != fields + count; ++field) {
    field->nvmlReturn = field->fieldId == NVML_FI_DEV_GET_GPU_RECOVERY_ACTION ? NVML_SUCCESS : NVML_ERROR_NOT_SUPPORTED;
    field->valueType = NVML_VALUE_TYPE_UNSIGNED_INT;
    field->value.uiVal = health::recovery_action(*to_gpu(device));
  }
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetNvLinkState(nvmlDevice_t device, unsigned, nvmlEnableState_t* state) {
  CHECK_GPU(device, state);
  if (!machine().has_nvlink) return NVML_ERROR_NOT_SUPPORTED;
  *state = NVML_FEATURE_ENABLED;
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlEventSetCreate(nvmlEventSet_t* set) {
  CHECK(set);
  *set = new nvmlEventSet_st();
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlEventSetFree(nvmlEventSet_t set) {
  CHECK(set);
  delete set;
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceRegisterEvents(nvmlDevice_t device, unsigned long long types, nvmlEventSet_t set) {
  CHECK_GPU(device, set);
  if (types != nvmlEventTypeXidCriticalError) return NVML_ERROR_NOT_SUPPORTED;
  set->first_xids[to_gpu(device)->index] = health::xid_count();
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlEventSetWait_v2(nvmlEventSet_t set, nvmlEventData_t* data, unsigned milliseconds) {
  CHECK(set && data);
  constexpr unsigned kPauseMs = 20;
  for (unsigned waited = 0;; waited += kPauseMs) {
    while (const auto xid = health::xid_number(set->next)) {
      const auto first = set->first_xids.find(xid->gpu);
      if (set->next++ < (first != set->first_xids.end() ? first->second : INT32_MAX)) continue;
      auto* device = reinterpret_cast<nvmlDevice_t>(const_cast<Gpu*>(&machine().gpus[xid->gpu]));
      *data = {device, nvmlEventTypeXidCriticalError, static_cast<unsigned>(xid->code), UINT32_MAX, UINT32_MAX};
      return NVML_SUCCESS;
    }
    if (waited >= milliseconds) return NVML_ERROR_TIMEOUT;
    usleep(kPauseMs * 1000);
  }
}

}  // extern "C"
}  // namespace sim
