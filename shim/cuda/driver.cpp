#include "shim/cuda/driver.hpp"

#include <dlfcn.h>

#include "shim/resolve/loader.hpp"

namespace gputrace::shim {

Driver driver;
std::atomic<uint32_t> context_epoch;

namespace {

WordMap<int16_t, 1 << 10> context_devices;  // The device, plus one.

}  // namespace

bool find_driver() {
  static std::atomic<uint64_t> searched_at;
  if (load_acquire(driver.current_context) != nullptr) return true;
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
  store_release(driver.library, library);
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
  find(driver.register_log_callback, "cuLogsRegisterCallback");
  find(driver.current_context, "cuCtxGetCurrent");
  return true;
}

void note_context(Word context, int device) { context_devices.set(context.value, static_cast<int16_t>(device + 1)); }

int16_t device_of_context(Word context) { return static_cast<int16_t>(context_devices.find(context.value) - 1); }

int16_t learn_current_context(CUcontext context) {
  const uint32_t epoch = context_epoch;
  // After a fault the driver may refuse to answer; then what it said before still holds.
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
