// One-process faults and their healthy look-alikes. The argument names the scenario; "at:" marks its guilty line.
#include <unistd.h>

#include <functional>
#include <map>
#include <string>
#include <thread>
#include <vector>

#include "support.cuh"

struct Operands {
  float* output;
  const float* input;
  void* unused[6];
};

__global__ void scale_packed(Operands operands) { operands.output[0] = operands.input[0]; }

void finish() {
  CHECK(cudaGetLastError());
  CHECK(cudaDeviceSynchronize());
}

void healthy() {
  float* values = floats_on(0);
  scale<<<1, 32>>>(values, values, 32);  // at: healthy
  finish();
}

void unchecked() {
  float* values = floats_on(0);
  scale<<<1, 32>>>(values, values, 32);  // at: unchecked
  cudaDeviceSynchronize();
}

void probe() {
  cudaFuncAttributes attributes;
  if (cudaFuncGetAttributes(&attributes, scale) != cudaSuccess) cudaGetLastError();
  if (cudaSetDevice(64) != cudaSuccess) cudaGetLastError();
  floats_on(0);
  finish();
}

void fall_back() {
  int count = 0;
  std::puts(cudaGetDeviceCount(&count) == cudaSuccess ? "gpu" : "cpu");
}

void other_gpu() {
  float* input = floats_on(1);
  float* output = floats_on(0);
  scale<<<1, 32>>>(output, output, 32);
  scale<<<1, 32>>>(output, input, 32);  // at: other-gpu
  finish();
}

void peer() {
  float* input = floats_on(1);
  float* output = floats_on(0);
  CHECK(cudaDeviceEnablePeerAccess(1, 0));
  if (cudaDeviceEnablePeerAccess(1, 0) != cudaSuccess) cudaGetLastError();
  scale<<<1, 32>>>(output, input, 32);
  CHECK(cudaMemcpy(input, output, 64, cudaMemcpyDeviceToDevice));
  finish();
}

void shared_memory() {
  float *pinned, *managed;
  CHECK(cudaSetDevice(1));
  CHECK(cudaMallocHost(&pinned, 256));
  CHECK(cudaMallocManaged(&managed, 256));
  CHECK(cudaSetDevice(0));
  scale<<<1, 32>>>(managed, pinned, 32);
  finish();
}

void host_pointer() {
  std::vector<float> input(32);
  scale<<<1, 32>>>(floats_on(0), input.data(), 32);  // at: host-pointer
  finish();
}

void stale_bytes() {
  float* elsewhere = floats_on(1);
  float* values = floats_on(0);
  scale_packed<<<1, 1>>>({values, values, {elsewhere, elsewhere}});
  finish();
}

void all_elsewhere() {
  float* values = floats_on(1);
  CHECK(cudaSetDevice(0));
  scale_packed<<<1, 1>>>({values, values + 8, {}});  // at: all-elsewhere
  finish();
}

void reused_address() {
  CHECK(cudaFree(floats_on(1)));
  healthy();
}

void stream(int device, bool launches) {
  cudaStream_t stream;
  cudaEvent_t event;
  CHECK(cudaSetDevice(device));
  CHECK(cudaStreamCreate(&stream));
  float* values = floats_on(0);
  CHECK(cudaEventCreate(&event));
  CHECK(cudaEventRecord(event, nullptr));
  CHECK(cudaStreamWaitEvent(stream, event));
  if (launches) scale<<<1, 32, 0, stream>>>(values, values, 32);  // at: other-stream
  finish();
}

void other_event() {
  cudaEvent_t event;
  CHECK(cudaEventCreate(&event));
  CHECK(cudaSetDevice(1));
  CHECK(cudaEventRecord(event, nullptr));  // at: other-event
}

void bad_ordinal() {
  CHECK(cudaSetDevice(3));  // at: bad-ordinal
}

void set_mask(bool late, bool for_child) {
  int count = 0;
  if (late) CHECK(cudaGetDeviceCount(&count));  // at: first-call
  setenv("CUDA_VISIBLE_DEVICES", "2", 1);       // at: late-mask
  if (for_child) CHECK(std::system("true"));
  healthy();
}

void fill_up(bool retries) {
  void* block = nullptr;
  for (int i = 0; i < 40; ++i) {
    const cudaError_t result = cudaMalloc(&block, 1 << 30);  // at: fill-up
    if (result != cudaSuccess && !retries) std::exit(1);
  }
  cudaGetLastError();
  healthy();
}

void two_kernels() {
  float* values = floats_on(0);
  scale<<<1, 32>>>(values, values, 32);
  finish();
  scale_packed<<<1, 1>>>({values, values, {}});  // at: two-kernels
  float host = 0;
  CHECK(cudaMemcpy(&host, values, sizeof host, cudaMemcpyDeviceToHost));
}

void left_over() {
  float* values = floats_on(0);
  cudaSetDevice(64);  // at: left-over
  scale<<<1, 32>>>(values, values, 32);
  finish();
}

// Each thread's launches count up in their grid size, so a lost or torn one shows. The count goes to stdout.
void flood(long launches) {
  float* values = floats_on(0);
  const auto launch = [&](unsigned thread) {
    for (unsigned i = 1; i <= launches; ++i) {
      scale<<<i, thread, i % 4096>>>(values, values + i % 1024, 1);
      if (i % 64 == 0) dprintf(STDOUT_FILENO, "%u %u\n", thread, i);
    }
  };
  std::thread other(launch, 2);
  launch(1);
  other.join();
}

void short_threads() {
  float* values = floats_on(0);
  for (int i = 0; i < 10000; ++i) std::thread([&] { scale<<<1, 32>>>(values, values, 32); }).join();
}

int main(int, char** arguments) {
  const std::map<std::string, std::function<void()>> scenarios{
      {"healthy", healthy},
      {"unchecked", unchecked},
      {"probe", probe},
      {"fall-back", fall_back},
      {"other-gpu", other_gpu},
      {"peer", peer},
      {"shared-memory", shared_memory},
      {"host-pointer", host_pointer},
      {"stale-bytes", stale_bytes},
      {"all-elsewhere", all_elsewhere},
      {"reused-address", reused_address},
      {"other-stream", [] { stream(1, true); }},
      {"own-stream", [] { stream(0, true); }},
      {"wait-across", [] { stream(1, false); }},
      {"other-event", other_event},
      {"bad-ordinal", bad_ordinal},
      {"late-mask", [] { set_mask(true, false); }},
      {"early-mask", [] { set_mask(false, false); }},
      {"child-mask", [] { set_mask(true, true); }},
      {"fill-up", [] { fill_up(false); }},
      {"retry", [] { fill_up(true); }},
      {"two-kernels", two_kernels},
      {"left-over", left_over},
      {"flood", [] { flood(1L << 30); }},
      {"burst", [] { flood(20000); }},
      {"short-threads", short_threads},
      {"abort", [] { healthy(), std::abort(); }},
      {"fault-then-burst", [] { all_elsewhere(), flood(20000); }}};
  scenarios.at(arguments[1])();
}
