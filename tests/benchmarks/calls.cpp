// Loops of CUDA and NCCL calls into the null libraries. overhead.py runs them with and without the shim.
#include <benchmark/benchmark.h>
#include <cuda_runtime_api.h>
#include <nccl.h>

#include <algorithm>
#include <cstdint>
#include <fstream>
#include <random>
#include <string>
#include <vector>

#include "tests/benchmarks/null/kernel.hpp"

extern "C" void** __cudaRegisterFatBinary(void*);
extern "C" void __cudaRegisterFunction(void**, const char*, char*, const char*, int, uint3*, uint3*, dim3*, dim3*,
                                       int*);

namespace {

using null_cuda::Stub;

constexpr size_t kLiveAllocations = 10'000;
constexpr size_t kFewAllocations = 16;

Stub three_pointers{"three_pointers", {3, sizeof(void*)}};
Stub block_540{"block_540", {1, 540}};
Stub block_3584{"block_3584", {1, 3584}};
std::vector<void*> allocations;
ncclComm_t communicator;

// What nvcc's generated code does before main, with a fat binary that holds no code.
void register_kernels() {
  static const uint32_t image[] = {0xba55ed50, 16 << 16 | 1, 0, 0};
  static struct {
    uint32_t magic = 0x466243b1;
    uint32_t version = 1;
    const void* data = image;
    const void* unused = nullptr;
  } wrapper;
  void** binary = __cudaRegisterFatBinary(&wrapper);
  for (Stub* stub : {&three_pointers, &block_540, &block_3584}) {
    __cudaRegisterFunction(binary, reinterpret_cast<const char*>(stub), const_cast<char*>(stub->name), stub->name, -1,
                           nullptr, nullptr, nullptr, nullptr, nullptr);
  }
}

void set_up() {
  register_kernels();
  allocations.resize(kLiveAllocations);
  for (void*& address : allocations) cudaMalloc(&address, 2 << 20);
  std::shuffle(allocations.begin(), allocations.end(), std::mt19937(1));
  const int device = 0;
  ncclCommInitAll(&communicator, 1, &device);
}

// Cycles through the first `count` allocations, so that no launch repeats the last one's operands.
class Pointers {
 public:
  explicit Pointers(size_t count) : count_(count) {}
  void* next() {
    if (++index_ == count_) index_ = 0;
    return allocations[index_];
  }

 private:
  size_t count_;
  size_t index_ = 0;
};

void launch(benchmark::State& state) {
  Pointers pointers(kFewAllocations);
  void* values[3];
  void* arguments[] = {&values[0], &values[1], &values[2]};
  for ([[maybe_unused]] auto iteration : state) {
    for (void*& value : values) value = pointers.next();
    cudaLaunchKernel(&three_pointers, 64, 256, arguments, 0, nullptr);
  }
}
BENCHMARK(launch);
BENCHMARK(launch)->Name("two_threads")->Threads(2);

// getrusage would report the parent's peak, which a child inherits, if that is larger.
void footprint(benchmark::State& state) {
  launch(state);
  std::ifstream status("/proc/self/status");
  for (std::string word; status >> word;) {
    if (double kibibytes = 0; word == "VmHWM:" && status >> kibibytes) state.counters["peak_bytes"] = kibibytes * 1024;
  }
}
BENCHMARK(footprint)->Iterations(10'000'000);
BENCHMARK(footprint)->Iterations(100'000'000);

// One struct: pointers spread among small integers, as sizes and strides are.
void launch_block(benchmark::State& state, const Stub* stub, size_t pointer_count) {
  Pointers pointers(kLiveAllocations);
  std::vector<void*> words((stub->function.parameter_size + 7) / 8, reinterpret_cast<void*>(1024));
  const size_t spacing = words.size() / pointer_count;
  void* arguments[] = {words.data()};
  for ([[maybe_unused]] auto iteration : state) {
    for (size_t index = 0; index < pointer_count; ++index) words[index * spacing] = pointers.next();
    cudaLaunchKernel(stub, 64, 256, arguments, 0, nullptr);
  }
}
BENCHMARK_CAPTURE(launch_block, 540, &block_540, 3);
BENCHMARK_CAPTURE(launch_block, 3584, &block_3584, 3);
BENCHMARK_CAPTURE(launch_block, 3584_dense, &block_3584, 144);

void get_device(benchmark::State& state) {
  int device = 0;
  for ([[maybe_unused]] auto iteration : state) cudaGetDevice(&device);
}
BENCHMARK(get_device);

void get_last_error(benchmark::State& state) {
  for ([[maybe_unused]] auto iteration : state) cudaGetLastError();
}
BENCHMARK(get_last_error);

void poll_not_ready(benchmark::State& state) {
  static int event;
  for ([[maybe_unused]] auto iteration : state) cudaEventQuery(reinterpret_cast<cudaEvent_t>(&event));
}
BENCHMARK(poll_not_ready);

void collective(benchmark::State& state) {
  Pointers pointers(kFewAllocations);
  for ([[maybe_unused]] auto iteration : state) {
    ncclAllReduce(pointers.next(), pointers.next(), 1024, ncclFloat, ncclSum, communicator, nullptr);
  }
}
BENCHMARK(collective);

}  // namespace

// Python calls this too, to put its frames under the same loops.
extern "C" int run_benchmarks(int count, char** arguments) {
  benchmark::Initialize(&count, arguments);
  if (benchmark::ReportUnrecognizedArguments(count, arguments)) return 2;
  set_up();
  return benchmark::RunSpecifiedBenchmarks() == 0 ? 1 : 0;
}
