// A driver with one device, which accepts every launch and finishes none.
#include <cuda.h>

#include <atomic>
#include <string_view>

#include "tests/benchmarks/null/kernel.hpp"

namespace {

constexpr size_t kGranule = 2 << 20;

int only_context;
std::atomic<CUdeviceptr> next_address = 0x7000'0000'0000;

template <class T>
CUresult answer(T* out, T value) {
  *out = value;
  return CUDA_SUCCESS;
}

}  // namespace

CUresult cuDriverGetVersion(int* version) { return answer(version, CUDA_VERSION); }
CUresult cuDeviceGetCount(int* count) { return answer(count, 1); }
CUresult cuCtxGetCurrent(CUcontext* context) { return answer(context, reinterpret_cast<CUcontext>(&only_context)); }
CUresult cuCtxGetDevice(CUdevice* device) { return answer(device, 0); }
CUresult cuEventQuery(CUevent) { return CUDA_ERROR_NOT_READY; }

CUresult cuMemAlloc(CUdeviceptr* address, size_t size) {
  return answer(address, next_address.fetch_add((size + kGranule - 1) / kGranule * kGranule));
}

CUresult cuFuncGetParamInfo(CUfunction handle, size_t index, size_t* offset, size_t* size) {
  const auto& function = *reinterpret_cast<const null_cuda::Function*>(handle);
  if (index >= function.parameter_count) return CUDA_ERROR_INVALID_VALUE;
  *offset = index * function.parameter_size;
  return answer(size, function.parameter_size);
}

CUresult cuLaunchKernel(CUfunction, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, CUstream,
                        void**, void**) {
  return CUDA_SUCCESS;
}

CUresult cuGetProcAddress(const char* symbol, void** out, int, cuuint64_t, CUdriverProcAddressQueryResult*) {
  const std::string_view name = symbol;
  if (name == "cuLaunchKernel") return answer(out, reinterpret_cast<void*>(&cuLaunchKernel));
  if (name == "cuMemAlloc") return answer(out, reinterpret_cast<void*>(&cuMemAlloc));
  if (name == "cuEventQuery") return answer(out, reinterpret_cast<void*>(&cuEventQuery));
  return CUDA_ERROR_NOT_FOUND;
}
