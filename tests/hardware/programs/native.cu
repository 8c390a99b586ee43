// Small CUDA programs, healthy and faulty, chosen by the first argument. Each prints one JSON object.
#include <cuda.h>
#include <dlfcn.h>
#include <sys/prctl.h>
#include <sys/select.h>
#include <unistd.h>

#include <algorithm>
#include <cassert>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <vector>

constexpr int kBlocks = 4, kThreads = 64, kValues = kBlocks * kThreads;

__device__ int device_variable;

__global__ void add_index(int* values, int step) {
  const int index = blockIdx.x * blockDim.x + threadIdx.x;
  values[index] += index + step;
}

__global__ void check_label(int label, int classes) { assert(label < classes); }

namespace {

void check(cudaError_t result) {
  if (result == cudaSuccess) return;
  printf("{\"error\": %d}\n", result);
  exit(1);
}

int* zeros() {
  int* values = nullptr;
  check(cudaMalloc(&values, kValues * sizeof(int)));
  check(cudaMemset(values, 0, kValues * sizeof(int)));
  check(cudaDeviceSynchronize());
  return values;
}

void print_results(const int* values, int launches, int replays) {
  std::vector<int> host(kValues);
  check(cudaDeviceSynchronize());
  check(cudaMemcpy(host.data(), values, kValues * sizeof(int), cudaMemcpyDeviceToHost));
  bool correct = true;
  long sum = 0;
  for (int index = 0; index < kValues; ++index) {
    correct &= host[index] == launches * replays * (index + 1);
    sum += host[index];
  }
  printf("{\"launches\": %d, \"replays\": %d, \"sum\": %ld, \"correct\": %s}\n", launches, replays, sum,
         correct ? "true" : "false");
}

// Every form of launch, since each takes its own way to the driver.
void healthy() {
  int* values = zeros();
  int step = 1, launches = 0;
  void* arguments[] = {&values, &step};
  const void* kernel = reinterpret_cast<const void*>(add_index);
  cudaLaunchConfig_t config{kBlocks, kThreads};
  check(cudaStreamCreate(&config.stream));
  for (int round = 0; round < 5; ++round, launches += 4) {
    add_index<<<kBlocks, kThreads>>>(values, step);
    check(cudaGetLastError());
    check(cudaLaunchKernel(kernel, kBlocks, kThreads, arguments, 0, config.stream));
    check(cudaLaunchKernelEx(&config, add_index, values, step));
    check(cudaLaunchCooperativeKernel(kernel, kBlocks, kThreads, arguments, 0, config.stream));
  }
  print_results(values, launches, 1);
}

// Global mode is the strictest, and the kernel's first launch, when the shim asks about it, is inside the capture.
void graph() {
  constexpr int kLaunches = 3, kReplays = 5;
  int* values = zeros();
  cudaStream_t stream;
  cudaGraph_t captured;
  cudaGraphExec_t executable;
  check(cudaStreamCreate(&stream));
  check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
  for (int launch = 0; launch < kLaunches; ++launch) add_index<<<kBlocks, kThreads, 0, stream>>>(values, 1);
  check(cudaStreamEndCapture(stream, &captured));
  check(cudaGraphInstantiate(&executable, captured, 0));
  for (int replay = 0; replay < kReplays; ++replay) check(cudaGraphLaunch(executable, stream));
  print_results(values, kLaunches, kReplays);
}

void bad_ordinal() {
  int count = 0;
  check(cudaGetDeviceCount(&count));
  check(cudaSetDevice(count));
}

void host_pointer() {
  std::vector<int> values(kValues);
  add_index<<<kBlocks, kThreads>>>(values.data(), 1);
  check(cudaDeviceSynchronize());
}

// Unlike a host pointer, this faults under HMM too.
void null_pointer() {
  add_index<<<kBlocks, kThreads>>>(nullptr, 1);
  check(cudaDeviceSynchronize());
}

void failed_assertion() {
  check_label<<<1, 1>>>(10, 10);
  check(cudaDeviceSynchronize());
}

void fill() {
  size_t available = 0, total = 0;
  check(cudaMemGetInfo(&available, &total));
  void* block = nullptr;
  for (int part = 0; part < 5; ++part) check(cudaMalloc(&block, total / 4));
}

// Until a file named stop appears.
void loop() {
  prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY);
  int* values = zeros();
  int launches = 0;
  for (; access("stop", F_OK) != 0 && launches < 100'000; ++launches) {
    add_index<<<kBlocks, kThreads>>>(values, 1);
    check(cudaDeviceSynchronize());
    if (launches == 0) fclose(fopen("ready", "w"));
    timeval pause{0, 5000};
    select(0, nullptr, nullptr, nullptr, &pause);
  }
  print_results(values, launches, 1);
}

// The median of batches too short to fill the launch queue, so that the host's time is what is measured.
constexpr int kBatches = 101, kBatch = 200;

template <class Call>
double nanoseconds_per(Call call) {
  std::vector<double> times;
  for (int batch = 0; batch < kBatches; ++batch) {
    const auto start = std::chrono::steady_clock::now();
    for (int index = 0; index < kBatch; ++index) call();
    times.push_back(std::chrono::duration<double, std::nano>(std::chrono::steady_clock::now() - start).count());
    check(cudaDeviceSynchronize());
  }
  std::sort(times.begin(), times.end());
  return times[kBatches / 2] / kBatch;
}

void time_launches() {
  int* values = zeros();
  cudaEvent_t event;
  check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming));
  const double launch = nanoseconds_per([&] { add_index<<<1, 32>>>(values, 1); });
  const double probe = nanoseconds_per([&] {
    cudaEventRecord(event);
    cudaEventQuery(event);
  });
  int device = 0;
  const double get_device = nanoseconds_per([&] { cudaGetDevice(&device); });
  const double last_error = nanoseconds_per([] { cudaGetLastError(); });
  printf(
      "{\"launches\": %d, \"launch_ns\": %.1f, \"event_probe_ns\": %.1f, \"get_device_ns\": %.1f, \"last_error_ns\": "
      "%.1f}\n",
      kBatches * kBatch, launch, probe, get_device, last_error);
}

// The least that a tracer built on CUPTI's callbacks would cost: they are delivered, and do nothing.
void time_with_callbacks() {
  constexpr int kDriverDomain = 1;
  void* cupti = dlopen(getenv("CUPTI_LIBRARY"), RTLD_NOW);
  const auto subscribe = reinterpret_cast<int (*)(void**, void (*)(), void*)>(dlsym(cupti, "cuptiSubscribe"));
  const auto enable = reinterpret_cast<int (*)(unsigned, void*, int)>(dlsym(cupti, "cuptiEnableDomain"));
  void* subscriber = nullptr;
  if (!subscribe || !enable ||
      subscribe(
          &subscriber, [] {}, nullptr) != 0 ||
      enable(1, subscriber, kDriverDomain) != 0)
    check(cudaErrorNotSupported);
  time_launches();
}

void side_effects() {
  int count = 0, device = 0, after_queries = -1, after_set = -1;
  unsigned flags = 0;
  cudaDeviceProp properties;
  check(cudaGetDeviceCount(&count));
  check(cudaGetDeviceProperties(&properties, 0));
  check(cudaGetDevice(&device));
  void* driver = dlopen("libcuda.so.1", RTLD_LAZY);
  const auto get_state =
      reinterpret_cast<decltype(&cuDevicePrimaryCtxGetState)>(dlsym(driver, "cuDevicePrimaryCtxGetState"));
  const auto get_device = reinterpret_cast<decltype(&cuDeviceGet)>(dlsym(driver, "cuDeviceGet"));
  get_state(0, &flags, &after_queries);
  check(cudaSetDevice(0));
  get_state(0, &flags, &after_set);
  get_device(&device, count);
  const int after_driver_failure = cudaGetLastError();
  cudaSetDevice(count);
  get_device(&device, 0);
  printf(
      "{\"context_after_queries\": %d, \"context_after_set_device\": %d, \"error_after_driver_failure\": %d, "
      "\"error_kept\": %d}\n",
      after_queries, after_set, after_driver_failure, cudaGetLastError());
}

// For a build without code for this GPU.
void error_codes() {
  check_label<<<1, 1>>>(0, 1);
  const int launch = cudaGetLastError();
  cudaFuncAttributes attributes;
  const int query = cudaFuncGetAttributes(&attributes, check_label);
  const int symbol = cudaMemcpyToSymbol(device_variable, &launch, sizeof launch);
  printf("{\"launch\": %d, \"attributes\": %d, \"symbol\": %d}\n", launch, query, symbol);
}

}  // namespace

int main(int count, char** arguments) {
  const std::pair<const char*, void (*)()> modes[] = {{"healthy", healthy},
                                                      {"graph", graph},
                                                      {"bad-ordinal", bad_ordinal},
                                                      {"host-pointer", host_pointer},
                                                      {"null-pointer", null_pointer},
                                                      {"assert", failed_assertion},
                                                      {"fill", fill},
                                                      {"time", time_launches},
                                                      {"time-callbacks", time_with_callbacks},
                                                      {"loop", loop},
                                                      {"side-effects", side_effects},
                                                      {"error-codes", error_codes}};
  for (const auto& [name, run] : modes) {
    if (count == 2 && strcmp(arguments[1], name) == 0) return run(), 0;
  }
  fputs("usage: native MODE\n", stderr);
  return 2;
}
