// Launches one kernel in every form. The grid size tells the forms apart.
#include <cuda.h>
#include <dlfcn.h>

#include "support.cuh"

int main() {
  float* values = floats_on(1);
  int count = 32;
  void* arguments[] = {&values, &values, &count};
  cudaStream_t stream;
  CHECK(cudaStreamCreate(&stream));

  scale<<<1, 32>>>(values, values, count);
  CHECK(cudaLaunchKernel(reinterpret_cast<void*>(scale), 2, 32, arguments, 0, stream));
  CHECK(cudaLaunchCooperativeKernel(reinterpret_cast<void*>(scale), 3, 32, arguments));
  const cudaLaunchConfig_t config{4, 32, 0, stream};
  CHECK(cudaLaunchKernelEx(&config, scale, values, values, count));

  cudaFunction_t function;
  CHECK(cudaGetFuncBySymbol(&function, reinterpret_cast<void*>(scale)));
  CHECK(cuLaunchKernel(function, 5, 1, 1, 32, 1, 1, 0, stream, arguments, nullptr));
  const CUlaunchConfig driver_config{6, 1, 1, 32, 1, 1, 0, stream};
  CHECK(cuLaunchKernelEx(&driver_config, function, arguments, nullptr));
  CHECK(cuLaunchCooperativeKernel(function, 7, 1, 1, 32, 1, 1, 0, stream, arguments));

  auto* launch = reinterpret_cast<decltype(&cuLaunchKernel)>(dlsym(dlopen("libcuda.so.1", RTLD_NOW), "cuLaunchKernel"));
  CHECK(launch(function, 8, 1, 1, 32, 1, 1, 0, stream, arguments, nullptr));
  CHECK(cuGetProcAddress("cuLaunchKernel", reinterpret_cast<void**>(&launch), 12000, 0, nullptr));
  struct {
    float *output, *input;
    int count;
  } packed{values, values, count};
  size_t size = 2 * sizeof(float*) + sizeof(int);
  void* extra[] = {CU_LAUNCH_PARAM_BUFFER_POINTER, &packed, CU_LAUNCH_PARAM_BUFFER_SIZE, &size, CU_LAUNCH_PARAM_END};
  CHECK(launch(function, 9, 1, 1, 32, 1, 1, 0, stream, nullptr, extra));

  cudaGraph_t graph;
  cudaGraphExec_t executable;
  CHECK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
  scale<<<10, 32, 0, stream>>>(values, values, count);
  CHECK(cudaStreamEndCapture(stream, &graph));
  CHECK(cudaGraphInstantiate(&executable, graph));
  CHECK(cudaGraphLaunch(executable, stream));

  void *pitched, *managed, *pinned, *pooled;
  size_t pitch;
  static char registered[8192];
  CHECK(cudaMallocPitch(&pitched, &pitch, 100, 4));
  CHECK(cudaMallocManaged(&managed, 100));
  CHECK(cudaMallocHost(&pinned, 100));
  CHECK(cudaHostRegister(registered, sizeof registered, 0));
  CHECK(cudaMallocAsync(&pooled, 100, stream));
  CHECK(cudaMemcpyAsync(pinned, pooled, 100, cudaMemcpyDefault, stream));
  CHECK(cudaFreeAsync(pooled, stream));

  CUmemAllocationProp properties{
      CU_MEM_ALLOCATION_TYPE_PINNED, CU_MEM_HANDLE_TYPE_NONE, {CU_MEM_LOCATION_TYPE_DEVICE, 0}};
  const CUmemAccessDesc access{{CU_MEM_LOCATION_TYPE_DEVICE, 1}, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  CUmemGenericAllocationHandle physical;
  CUdeviceptr mapped;
  CHECK(cuMemCreate(&physical, 2 << 20, &properties, 0));
  CHECK(cuMemAddressReserve(&mapped, 2 << 20, 0, 0, 0));
  CHECK(cuMemMap(mapped, 2 << 20, 0, physical, 0));
  CHECK(cuMemSetAccess(mapped, 2 << 20, &access, 1));
  scale<<<11, 32>>>(values, reinterpret_cast<float*>(mapped), count);
  CHECK(cudaDeviceSynchronize());
}
