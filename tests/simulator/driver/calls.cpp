// The frame around every call, error texts, and the error log.
#include <cstdio>
#include <map>
#include <utility>

#include "common/errors.h"
#include "driver/driver.h"

struct CUlogsCallbackEntry_st {
  CUlogsCallback function;
  void* data;
};

namespace sim {

std::mutex& driver_lock = immortal<std::mutex>();

namespace {

auto& log_callbacks = immortal<std::set<CUlogsCallbackHandle>>();
thread_local CUresult error_to_log = CUDA_SUCCESS;

// As cuda.h lists them.
bool is_sticky(CUresult error) {
  return error == CUDA_ERROR_ECC_UNCORRECTABLE || error == CUDA_ERROR_NVLINK_UNCORRECTABLE ||
         error == CUDA_ERROR_CONTAINED || error == CUDA_ERROR_ILLEGAL_ADDRESS || error == CUDA_ERROR_LAUNCH_TIMEOUT ||
         error == CUDA_ERROR_ASSERT ||
         (error >= CUDA_ERROR_HARDWARE_STACK_ERROR && error <= CUDA_ERROR_LAUNCH_FAILED) ||
         error == CUDA_ERROR_TENSOR_MEMORY_LEAK || error == CUDA_ERROR_MPS_CLIENT_TERMINATED ||
         error == CUDA_ERROR_EXTERNAL_DEVICE;
}

// The error that --fail has for this call, whose name may end in a version.
CUresult planted_error(std::string_view name) {
  static auto& calls = immortal<std::map<const CallFault*, int>>();
  CUcontext context = current_context();
  for (const CallFault& fault : machine().call_faults) {
    const bool is_on_gpu = fault.gpu < 0 || (context && gpu_of(context->device).index == fault.gpu);
    if (name.substr(0, name.find("_v")) != fault.function || !is_on_gpu ||
        (fault.nth != 0 && ++calls[&fault] != fault.nth))
      continue;
    const auto error = static_cast<CUresult>(fault.result);
    if (context && is_sticky(error)) {
      context->fault = error;
      context->fault_noticed = true;
    }
    return fail(error);
  }
  return CUDA_SUCCESS;
}

}  // namespace

CUresult fail(CUresult error) { return error_to_log = error; }

Call::Call(const char* name, Needs needs) : name_(name) {
  // Checked first, because a forked child may have inherited the lock in its held state.
  if (needs != Needs::kNothing) status_ = initialisation_status();
  if (status_ != CUDA_SUCCESS) return;
  driver_lock.lock();
  locked_ = true;
  if (needs == Needs::kContext) status_ = check_context(current_context());
  if (status_ == CUDA_SUCCESS && !machine().call_faults.empty()) status_ = planted_error(name);
}

Call::~Call() {
  if (!locked_) return;
  const CUresult error = std::exchange(error_to_log, CUDA_SUCCESS);
  std::vector<CUlogsCallbackEntry_st> listeners;
  if (error != CUDA_SUCCESS) {
    for (CUlogsCallbackHandle callback : log_callbacks) listeners.push_back(*callback);
  }
  driver_lock.unlock();
  for (const auto& listener : listeners) {
    char message[160];
    const int length = std::snprintf(message, sizeof message, "Returning %d (%s) from %s", error,
                                     find_error(error) ? find_error(error)->driver_name : "unnamed", name_);
    listener.function(listener.data, CU_LOG_LEVEL_ERROR, message, length);
  }
}

extern "C" {

CUresult cuGetErrorName(CUresult code, const char** name) {
  const ErrorText* error = find_error(code);
  *name = error ? error->driver_name : nullptr;
  return *name ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuGetErrorString(CUresult code, const char** text) {
  const ErrorText* error = find_error(code);
  *text = error && error->driver_name ? error->text : nullptr;
  return *text ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuLogsRegisterCallback(CUlogsCallback function, void* data, CUlogsCallbackHandle* handle) {
  ENTER(kNothing);
  REQUIRE(machine().driver_version >= 12090, NOT_SUPPORTED);
  REQUIRE(function, INVALID_VALUE);
  store(handle, *log_callbacks.insert(new CUlogsCallbackEntry_st{function, data}).first);
  return CUDA_SUCCESS;
}

CUresult cuLogsUnregisterCallback(CUlogsCallbackHandle handle) {
  ENTER(kNothing);
  REQUIRE(log_callbacks.erase(handle), INVALID_VALUE);
  delete handle;
  return CUDA_SUCCESS;
}

}  // extern "C"
}  // namespace sim
