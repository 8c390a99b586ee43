#include "shim/process/driver.hpp"

#include <dlfcn.h>

#include "shim/loader/loader.hpp"

namespace gputrace::shim {

Driver driver;
std::atomic<uint32_t> context_epoch;

namespace {

WordMap<int16_t, 1 << 10> context_devices;  // The device, plus one.

}  // namespace

bool find_driver() {
  static std::atomic<uint64_t> searched_at;
  if (load_acquire(driver.library) != nullptr) return true;
  const uint64_t loads = load_count();
  if (searched_at == loads) return false;
  void* library = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
  if (library == nullptr) {
    dlerror();
    searched_at = loads;
    return false;
  }
  const auto find = [&]<class Pointer>(Pointer& target, const char* name) {
    store_release(target, reinterpret_cast<Pointer>(find_symbol(library, name)));
  };

  find(driver.version, "cuDriverGetVersion");
  find(driver.device_count, "cuDeviceGetCount");
  find(driver.context_device, "cuCtxGetDevice");
  find(driver.capture_info, "cuStreamGetCaptureInfo_v2");
  find(driver.pointer_attributes, "cuPointerGetAttributes");
  find(driver.address_range, "cuMemGetAddressRange_v2");
  find(driver.function_name, "cuFuncGetName");
  find(driver.kernel_name, "cuKernelGetName");
  find(driver.function_parameter, "cuFuncGetParamInfo");
  find(driver.kernel_parameter, "cuKernelGetParamInfo");
  find(driver.function_module, "cuFuncGetModule");
  find(driver.function_attribute, "cuFuncGetAttribute");
  find(driver.kernel_attribute, "cuKernelGetAttribute");
  find(driver.device_attribute, "cuDeviceGetAttribute");
  find(driver.device_pool, "cuDeviceGetMemPool");
  find(driver.pool_attribute, "cuMemPoolGetAttribute");
  find(driver.register_log_callback, "cuLogsRegisterCallback");
  if (int version = 0; driver.version != nullptr && driver.version(&version) == CUDA_SUCCESS && version >= 13020) {
    find(driver.function_parameter_count, "cuFuncGetParamCount");
    find(driver.kernel_parameter_count, "cuKernelGetParamCount");
  }
  store_release(driver.library, library);
  return true;
}

void start_following_contexts() {
  store_release(driver.current_context,
                reinterpret_cast<PFN_cuCtxGetCurrent_v4000>(find_symbol(driver.library, "cuCtxGetCurrent")));
}

void note_context(Word context, int device) { context_devices.set(context.value, static_cast<int16_t>(device + 1)); }

int16_t device_of_context(Word context) { return static_cast<int16_t>(context_devices.find(context.value) - 1); }

int16_t learn_current_context(CUcontext context) {
  const uint32_t epoch = context_epoch;
  // After a fault the driver may refuse to answer. The context's device from before is then still valid.
  if (CUdevice device = 0; driver.context_device != nullptr && driver.context_device(&device) == CUDA_SUCCESS) {
    note_context(context, device);
  }
  const int16_t device = device_of_context(context);
  if (device < 0) return this_thread.selected_device;
  this_thread.context = context;
  this_thread.context_epoch = epoch;
  return this_thread.context_device = device;
}

}  // namespace gputrace::shim
