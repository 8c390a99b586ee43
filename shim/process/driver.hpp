// The few questions that the shim asks the driver. None initialises it, and none touches the runtime's last error.
#pragma once

#include "shim/base/containers.hpp"
#include "shim/base/thread_state.hpp"
#include "shim/base/vendor.hpp"

namespace gputrace::shim {

// Entry points that an old driver lacks are null.
struct Driver {
  void* library;  // Set last.
  PFN_cuDriverGetVersion_v2020 version;
  PFN_cuDeviceGetCount_v2000 device_count;
  PFN_cuCtxGetDevice_v2000 context_device;
  PFN_cuStreamGetCaptureInfo_v11030 capture_info;
  PFN_cuPointerGetAttributes_v7000 pointer_attributes;
  PFN_cuMemGetAddressRange_v3020 address_range;
  PFN_cuFuncGetName_v12030 function_name;
  PFN_cuKernelGetName_v12030 kernel_name;
  PFN_cuFuncGetParamInfo_v12040 function_parameter;
  PFN_cuKernelGetParamInfo_v12040 kernel_parameter;
  CUresult (*function_parameter_count)(CUfunction, size_t*);
  CUresult (*kernel_parameter_count)(CUkernel, size_t*);
  PFN_cuFuncGetModule_v11000 function_module;
  PFN_cuFuncGetAttribute_v2020 function_attribute;
  PFN_cuKernelGetAttribute_v12000 kernel_attribute;
  PFN_cuDeviceGetAttribute_v2000 device_attribute;
  PFN_cuDeviceGetMemPool_v11020 device_pool;
  PFN_cuMemPoolGetAttribute_v11020 pool_attribute;
  PFN_cuLogsRegisterCallback_v12090 register_log_callback;
  PFN_cuCtxGetCurrent_v4000 current_context;  // Null until CUDA has started.
};

extern Driver driver;
extern std::atomic<uint32_t> context_epoch;

// Fills `driver` if the job has loaded libcuda.
bool find_driver();
// Call this once CUDA has started. Before that, asking for the current context is an error.
void start_following_contexts();

void note_context(Word context, int device);
int16_t device_of_context(Word context);
int16_t learn_current_context(CUcontext context);

inline int16_t current_device() {
  CUcontext context = nullptr;
  const auto current_context = load_acquire(driver.current_context);
  if (current_context == nullptr || current_context(&context) != CUDA_SUCCESS || context == nullptr) [[unlikely]] {
    return this_thread.selected_device;
  }
  const bool known = context == this_thread.context && this_thread.context_epoch == context_epoch.load(kRelaxed);
  if (known) [[likely]]
    return this_thread.context_device;
  return learn_current_context(context);
}

}  // namespace gputrace::shim
