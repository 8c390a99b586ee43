// Launches that ask for too much, captures that break, and graphs. The first argument names the scenario.
#include <string_view>
#include <thread>

#include "support.cuh"

template <int kThreads>
__global__ void tuned(float* values) {
  values[threadIdx.x] += kThreads;
}

__global__ void pool(float* values) { values[threadIdx.x] += 1; }

__global__ void __launch_bounds__(128) bounded(float* values) { values[threadIdx.x] += 2; }

__global__ void lookup_index(float* values) { values[threadIdx.x] += 3; }

namespace {

void ask_too_much(std::string_view scenario, float* values) {
  if (scenario == "grid") pool<<<dim3(1, 70000), 32>>>(values);  // at: grid
  if (scenario == "empty") pool<<<0, 32>>>(values);              // at: empty
  if (scenario == "block") pool<<<1, dim3(64, 32)>>>(values);    // at: block
  if (scenario == "bounds") bounded<<<1, 256>>>(values);         // at: bounds
  if (scenario == "shared") pool<<<1, 32, 64 << 10>>>(values);   // at: shared
  if (scenario == "largest") pool<<<dim3(70000, 1, 65535), 1024>>>(values);
  const auto share = cudaFuncAttributeMaxDynamicSharedMemorySize;
  if (scenario == "opt-in") CHECK(cudaFuncSetAttribute(pool, share, 200 << 10));  // at: opt-in
  if (scenario == "opted-in") {
    CHECK(cudaFuncSetAttribute(pool, share, 64 << 10));
    pool<<<1, 32, 64 << 10>>>(values);
  }
}

void try_and_go_on(std::string_view scenario, float* values) {
  if (scenario == "printed") {
    pool<<<1, 2048>>>(values);  // at: printed
    std::puts(cudaGetErrorString(cudaGetLastError()));
  } else if (scenario == "probed") {
    pool<<<1, 2048>>>(values);
    if (cudaGetLastError() == cudaSuccess) return;
  } else if (scenario == "tuned") {
    tuned<2048><<<1, 2048>>>(values);
    std::puts(cudaGetErrorString(cudaGetLastError()));
    tuned<256><<<1, 256>>>(values);
  }
}

void capture(std::string_view scenario, float* values) {
  cudaStream_t stream = nullptr;
  CHECK(cudaStreamCreate(&stream));
  const bool is_local = scenario == "capture-local";
  CHECK(cudaStreamBeginCapture(stream, is_local ? cudaStreamCaptureModeThreadLocal : cudaStreamCaptureModeGlobal));
  lookup_index<<<1, 32, 0, stream>>>(values);                     // at: captured
  if (scenario == "capture-wait") cudaStreamSynchronize(stream);  // at: capture-wait
  if (scenario == "capture-thread" || is_local) {
    std::thread([] {
      void* memory = nullptr;
      cudaMalloc(&memory, 4096);  // at: capture-thread
    }).join();
  }
  pool<<<1, 32, 0, stream>>>(values);
  cudaGraph_t graph = nullptr;
  cudaGraphExec_t executable = nullptr;
  CHECK(cudaStreamEndCapture(stream, &graph));
  CHECK(cudaGraphInstantiate(&executable, graph));
  for (int step = 0; step < 5000; ++step) CHECK(cudaGraphLaunch(executable, stream));
  CHECK(cudaStreamSynchronize(stream));
}

void nested_loops(float* values) {
  for (int tensor = 0; tensor < 7; ++tensor) bounded<<<1, 32>>>(values);
  for (int step = 0; step < 3000; ++step) {
    lookup_index<<<1, 32>>>(values);
    for (int layer = 0; layer < 6; ++layer) pool<<<1, 32>>>(values);
    if (step % 10 == 5) tuned<32><<<1, 32>>>(values);
  }
}

}  // namespace

int main(int, char** arguments) {
  const std::string_view scenario = arguments[1];
  float* values = floats_on(0);
  ask_too_much(scenario, values);
  try_and_go_on(scenario, values);
  if (scenario.substr(0, 7) == "capture") capture(scenario, values);
  if (scenario == "loops") nested_loops(values);
  scale<<<1, 32>>>(values, values, 32);
  CHECK(cudaDeviceSynchronize());
}
