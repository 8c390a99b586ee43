// CUPTI: one subscriber, callbacks for the driver calls that the stand-in driver reports, and kernel activity records.
#include <cupti.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <list>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "common/driver_library.h"

struct CUpti_Subscriber_st {
  std::atomic<CUpti_CallbackFunc> callback;
  void* data;
  std::array<std::atomic<bool>, CUPTI_DRIVER_TRACE_CBID_SIZE> enabled;
};

namespace {

using Record = CUpti_ActivityKernel10;

struct Buffer {
  uint8_t* bytes = nullptr;
  size_t size = 0;
  std::vector<std::shared_ptr<Record>> records;
};

#define CALL(name) std::pair<const char*, CUpti_CallbackId>(#name, CUPTI_DRIVER_TRACE_CBID_##name)
constexpr std::array kCalls{CALL(cuLaunchKernel),     CALL(cuLaunchKernelEx),    CALL(cuLaunchCooperativeKernel),
                            CALL(cuGraphLaunch),      CALL(cuCtxSynchronize_v2), CALL(cuStreamSynchronize),
                            CALL(cuEventSynchronize), CALL(cuMemAlloc_v2)};

const sim::BackDoor* back_door = nullptr;
CUpti_Subscriber_st subscriber;
std::atomic<uint32_t> last_correlation = 0;
thread_local uint32_t correlation = 0;
thread_local uint64_t correlation_data = 0;

std::mutex activity_lock;
bool kernels_enabled = false;
CUpti_BuffersCallbackRequestFunc request_buffer = nullptr;
CUpti_BuffersCallbackCompleteFunc complete_buffer = nullptr;
auto& buffers = *new std::list<Buffer>();
auto& kernel_names = *new std::set<std::string>();  // Records outlive the modules of their kernels.
size_t dropped_records = 0;

uint64_t now_ns() { return std::chrono::nanoseconds(std::chrono::system_clock::now().time_since_epoch()).count(); }

void on_call(const char* name, const void* arguments, const CUresult* result, CUcontext context, const char* kernel) {
  if (!result) correlation = ++last_correlation, correlation_data = 0;
  const auto* call = std::find_if(kCalls.begin(), kCalls.end(),
                                  [&](const auto& known) { return std::string_view(known.first) == name; });
  const CUpti_CallbackFunc callback = subscriber.callback;
  if (!callback || !subscriber.enabled[call->second]) return;
  const CUpti_CallbackData details{result ? CUPTI_API_EXIT : CUPTI_API_ENTER,
                                   name,
                                   arguments,
                                   const_cast<CUresult*>(result),
                                   kernel,
                                   context,
                                   1,
                                   &correlation_data,
                                   correlation};
  callback(subscriber.data, CUPTI_CB_DOMAIN_DRIVER_API, call->second, &details);
}

// A kernel has its place in a buffer from its launch on, and its times once it has ended.
sim::Work time_kernel(sim::Work kernel, const char* name, CUdevice device, uint64_t stream) {
  const std::lock_guard hold(activity_lock);
  if (!kernels_enabled || !request_buffer) return kernel;
  if (buffers.empty() || (buffers.back().records.size() + 1) * sizeof(Record) > buffers.back().size) {
    Buffer buffer;
    size_t most_records = 0;
    request_buffer(&buffer.bytes, &buffer.size, &most_records);
    if (!buffer.bytes) return ++dropped_records, kernel;
    buffers.push_back(buffer);
  }
  const auto record = buffers.back().records.emplace_back(std::make_shared<Record>());
  record->kind = CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL;
  record->deviceId = device;
  record->streamId = stream;
  record->correlationId = correlation;
  record->name = kernel_names.emplace(name).first->c_str();
  return [kernel = std::move(kernel), record, start = uint64_t{0}]() mutable {
    if (start == 0) start = now_ns();
    const CUresult result = kernel();
    const std::lock_guard hold(activity_lock);
    // The documentation does not say whether a kernel that faults gets times. Here it does.
    if (result != CUDA_ERROR_NOT_READY) record->start = start, record->end = now_ns();
    return result;
  };
}

constexpr sim::Profiler kProfiler{on_call, time_kernel};

CUptiResult set_enabled(CUpti_ActivityKind kind, bool enabled) {
  if (kind != CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL) return CUPTI_ERROR_INVALID_KIND;
  const std::lock_guard hold(activity_lock);
  kernels_enabled = enabled;
  return CUPTI_SUCCESS;
}

}  // namespace

CUptiResult cuptiGetResultString(CUptiResult result, const char** name) {
  *name = result == CUPTI_ERROR_NOT_INITIALIZED ? "CUPTI_ERROR_NOT_INITIALIZED" : "CUPTI_ERROR_UNKNOWN";
  return CUPTI_SUCCESS;
}

CUptiResult cuptiGetVersion(uint32_t* version) {
  *version = CUPTI_API_VERSION;
  return CUPTI_SUCCESS;
}

CUptiResult cuptiSubscribe(CUpti_SubscriberHandle* handle, CUpti_CallbackFunc callback, void* data) {
  const sim::DriverLibrary driver{dlopen("libcuda.so.1", RTLD_NOW)};
  if (!driver.handle) return CUPTI_ERROR_NOT_INITIALIZED;
  back_door = driver.back_door();
  if (!back_door->set_profiler(&kProfiler)) return CUPTI_ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED;
  subscriber.data = data;
  subscriber.callback = callback;
  *handle = &subscriber;
  return CUPTI_SUCCESS;
}

CUptiResult cuptiUnsubscribe(CUpti_SubscriberHandle handle) {
  if (handle != &subscriber || !subscriber.callback.exchange(nullptr)) return CUPTI_ERROR_INVALID_PARAMETER;
  std::fill(subscriber.enabled.begin(), subscriber.enabled.end(), false);
  back_door->set_profiler(nullptr);
  return CUPTI_SUCCESS;
}

CUptiResult cuptiGetCallbackName(CUpti_CallbackDomain domain, uint32_t id, const char** name) {
  const auto* call = std::find_if(kCalls.begin(), kCalls.end(), [&](const auto& known) { return known.second == id; });
  if (domain != CUPTI_CB_DOMAIN_DRIVER_API || call == kCalls.end()) return CUPTI_ERROR_INVALID_PARAMETER;
  *name = call->first;
  return CUPTI_SUCCESS;
}

CUptiResult cuptiEnableCallback(uint32_t enable, CUpti_SubscriberHandle handle, CUpti_CallbackDomain domain,
                                CUpti_CallbackId id) {
  if (handle != &subscriber || domain != CUPTI_CB_DOMAIN_DRIVER_API || id >= subscriber.enabled.size())
    return CUPTI_ERROR_INVALID_PARAMETER;
  subscriber.enabled[id] = enable != 0;
  return CUPTI_SUCCESS;
}

CUptiResult cuptiEnableDomain(uint32_t enable, CUpti_SubscriberHandle handle, CUpti_CallbackDomain domain) {
  if (handle != &subscriber || domain != CUPTI_CB_DOMAIN_DRIVER_API) return CUPTI_ERROR_INVALID_PARAMETER;
  std::fill(subscriber.enabled.begin(), subscriber.enabled.end(), enable != 0);
  return CUPTI_SUCCESS;
}

CUptiResult cuptiGetDeviceId(CUcontext context, uint32_t* device) {
  if (!context) return CUPTI_ERROR_INVALID_CONTEXT;
  *device = back_door->device_of(context);
  return CUPTI_SUCCESS;
}

CUptiResult cuptiGetTimestamp(uint64_t* time) {
  *time = now_ns();
  return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityRegisterCallbacks(CUpti_BuffersCallbackRequestFunc request,
                                           CUpti_BuffersCallbackCompleteFunc complete) {
  if (!request || !complete) return CUPTI_ERROR_INVALID_PARAMETER;
  const std::lock_guard hold(activity_lock);
  request_buffer = request;
  complete_buffer = complete;
  return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityEnable(CUpti_ActivityKind kind) { return set_enabled(kind, true); }
CUptiResult cuptiActivityDisable(CUpti_ActivityKind kind) { return set_enabled(kind, false); }

CUptiResult cuptiActivityFlushAll(uint32_t flags) {
  std::vector<Buffer> ready;
  {
    const std::lock_guard hold(activity_lock);
    if (!complete_buffer) return CUPTI_ERROR_INVALID_OPERATION;
    buffers.remove_if([&](const Buffer& buffer) {
      const bool waits = std::any_of(buffer.records.begin(), buffer.records.end(),
                                     [](const auto& record) { return record->end == 0; });
      if (waits && !(flags & CUPTI_ACTIVITY_FLAG_FLUSH_FORCED)) return false;
      auto* next = reinterpret_cast<Record*>(buffer.bytes);
      for (const auto& record : buffer.records) *next++ = *record;
      ready.push_back(buffer);
      return true;
    });
  }
  for (const Buffer& buffer : ready)
    complete_buffer(nullptr, 0, buffer.bytes, buffer.size, buffer.records.size() * sizeof(Record));
  return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityGetNextRecord(uint8_t* buffer, size_t used, CUpti_Activity** record) {
  uint8_t* next = *record ? reinterpret_cast<uint8_t*>(*record) + sizeof(Record) : buffer;
  if (next >= buffer + used) return CUPTI_ERROR_MAX_LIMIT_REACHED;
  *record = reinterpret_cast<CUpti_Activity*>(next);
  return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityGetNumDroppedRecords(CUcontext, uint32_t, size_t* dropped) {
  const std::lock_guard hold(activity_lock);
  *dropped = std::exchange(dropped_records, 0);
  return CUPTI_SUCCESS;
}
