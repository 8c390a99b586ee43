// Kernel launches. No device code runs: a kernel checks its pointer arguments, then does what --kernel says.
#include "driver/launch.h"

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <optional>
#include <utility>

#include "driver/memory.h"
#include "driver/profiler.h"
#include "driver/streams.h"

namespace sim {
namespace {

using Clock = std::chrono::steady_clock;

constexpr int kMaxThreadsPerBlock = 1024;

thread_local Work* next_kernel_body = nullptr;

// Null unless this run of the kernel is to misbehave.
const KernelRule* find_rule(const std::vector<const KernelRule*>& candidates) {
  static auto& runs = immortal<std::map<const KernelRule*, int>>();
  const KernelRule* found = nullptr;
  for (const KernelRule* rule : candidates) {
    if ((rule->nth == 0 || ++runs[rule] == rule->nth) && !found) found = rule;
  }
  return found;
}

struct KernelRun {
  std::vector<CUdeviceptr> pointers;
  std::vector<const KernelRule*> candidate_rules;
  std::string name;  // Only with candidate rules.
  Work body;
  std::optional<Clock::time_point> started;
  const KernelRule* rule = nullptr;

  CUresult operator()() {
    if (!started) {
      started = candidate_rules.empty() ? Clock::time_point() : Clock::now();
      rule = find_rule(candidate_rules);
      for (const CUdeviceptr pointer : pointers) {
        const Region* region = find_region(pointer);
        if (region && !kernel_can_reach(context_of_running_work(), *region)) return CUDA_ERROR_ILLEGAL_ADDRESS;
      }
    }
    if (rule) TRY(misbehave());
    return body ? body() : CUDA_SUCCESS;
  }

  CUresult misbehave() const {
    switch (rule->effect) {
      case KernelEffect::kSlow:
        return Clock::now() - *started < std::chrono::milliseconds(rule->milliseconds) ? CUDA_ERROR_NOT_READY
                                                                                       : CUDA_SUCCESS;
      case KernelEffect::kHang:
        return CUDA_ERROR_NOT_READY;
      case KernelEffect::kAssert:
        std::fprintf(stderr, "kernel.cu:1: %s: block: [0,0,0], thread: [0,0,0] Assertion `simulated` failed.\n",
                     name.c_str());
        return CUDA_ERROR_ASSERT;
      case KernelEffect::kIllegalAddress:
        return CUDA_ERROR_ILLEGAL_ADDRESS;
      case KernelEffect::kEcc:
        return CUDA_ERROR_ECC_UNCORRECTABLE;
    }
    return CUDA_SUCCESS;
  }
};

bool is_valid(const CUlaunchConfig& shape) {
  const uint64_t threads = uint64_t{shape.blockDimX} * shape.blockDimY * shape.blockDimZ;
  return threads > 0 && threads <= kMaxThreadsPerBlock && shape.blockDimZ <= 64 && shape.gridDimX > 0 &&
         shape.gridDimX <= INT32_MAX && shape.gridDimY > 0 && shape.gridDimY <= 65535 && shape.gridDimZ > 0 &&
         shape.gridDimZ <= 65535;
}

std::string_view packed_arguments(void** extra) {
  const char* buffer = nullptr;
  size_t size = 0;
  for (; extra && extra[0] != CU_LAUNCH_PARAM_END; extra += 2) {
    if (extra[0] == CU_LAUNCH_PARAM_BUFFER_POINTER) buffer = static_cast<const char*>(extra[1]);
    if (extra[0] == CU_LAUNCH_PARAM_BUFFER_SIZE) size = *static_cast<const size_t*>(extra[1]);
  }
  return {buffer, buffer ? size : 0};
}

// Pointers inside structs are not followed: kernels carry stale ones that they never use.
std::vector<CUdeviceptr> pointer_arguments(CUfunction function, void** arguments, std::string_view packed) {
  std::vector<CUdeviceptr> pointers;
  for (size_t i = 0; i < function->parameters.size(); ++i) {
    const Parameter& parameter = function->parameters[i];
    if (parameter.size != sizeof(CUdeviceptr)) continue;
    const auto value = arguments ? read_at<CUdeviceptr>({static_cast<const char*>(arguments[i]), parameter.size}, 0)
                                 : read_at<CUdeviceptr>(packed, parameter.offset);
    if (value > UINT32_MAX) pointers.push_back(value);
  }
  return pointers;
}

bool launches_block() {
  static const char* const setting = std::getenv("CUDA_LAUNCH_BLOCKING");
  static const bool block = setting && std::strcmp(setting, "1") == 0;
  return block;
}

CUresult launch(CUfunction function, const CUlaunchConfig& shape, void** arguments, void** extra) {
  CUstream stream = shape.hStream;
  TRY(resolve_stream(stream));
  CUcontext context = stream->context;
  if (context->fault != CUDA_SUCCESS && context->launches_since_fault++ == machine().fault_delay) {
    return poll(context, {});
  }
  Work work;
  TRY(prepare_kernel(work, context, function, shape, arguments, extra));
  if (const Profiler* listener = profiler; listener && !stream->capture) {
    resolve_function(function, context);
    work = listener->time_kernel(std::move(work), function->name.c_str(), context->device, stream->id);
  }
  TRY(submit(stream, std::move(work)));
  return launches_block() && !stream->capture ? wait_for_stream(stream) : CUDA_SUCCESS;
}

int default_attribute(CUfunction function, CUfunction_attribute attribute) {
  switch (attribute) {
    case CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK:
      return kMaxThreadsPerBlock;
    case CU_FUNC_ATTRIBUTE_NUM_REGS:
      return 32;
    case CU_FUNC_ATTRIBUTE_PTX_VERSION:
    case CU_FUNC_ATTRIBUTE_BINARY_VERSION:
      return function->sm;
    case CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES:
      return 48 * 1024;
    default:
      return 0;
  }
}

}  // namespace

void set_next_kernel_body(Work body) {
  delete std::exchange(next_kernel_body, body ? new Work(std::move(body)) : nullptr);
}

CUresult prepare_kernel(Work& work, CUcontext context, CUfunction function, const CUlaunchConfig& shape,
                        void** arguments, void** extra) {
  TRY(resolve_function(function, context));
  REQUIRE(function->context == context, INVALID_HANDLE);
  const std::string_view packed = packed_arguments(extra);
  REQUIRE(is_valid(shape) && !(arguments && packed.data()), INVALID_VALUE);
  REQUIRE(arguments || packed.data() || function->parameters.empty(), INVALID_VALUE);
  KernelRun run{pointer_arguments(function, arguments, packed)};
  for (const KernelRule& rule : machine().kernel_rules) {
    if (rule.gpu >= 0 && rule.gpu != gpu_of(context->device).index) continue;
    if (function->name.find(rule.name_part) == std::string::npos) continue;
    run.candidate_rules.push_back(&rule);
    run.name = function->name;
  }
  if (next_kernel_body) run.body = *next_kernel_body;
  work = std::move(run);
  return CUDA_SUCCESS;
}

extern "C" {

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                        unsigned block_y, unsigned block_z, unsigned shared_bytes, CUstream stream, void** arguments,
                        void** extra) {
  const CUlaunchConfig shape{grid_x, grid_y, grid_z, block_x, block_y, block_z, shared_bytes, stream};
  const cuLaunchKernel_params told{function, grid_x,       grid_y, grid_z,    block_x, block_y,
                                   block_z,  shared_bytes, stream, arguments, extra};
  return profiled(__func__, &told, function, [&] { return launch(function, shape, arguments, extra); });
}

CUresult cuLaunchCooperativeKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                                   unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                                   CUstream stream, void** arguments) {
  const CUlaunchConfig shape{grid_x, grid_y, grid_z, block_x, block_y, block_z, shared_bytes, stream};
  const cuLaunchCooperativeKernel_params told{function, grid_x,  grid_y,       grid_z, block_x,
                                              block_y,  block_z, shared_bytes, stream, arguments};
  return profiled(__func__, &told, function, [&] { return launch(function, shape, arguments, {}); });
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* shape, CUfunction function, void** arguments, void** extra) {
  const cuLaunchKernelEx_params told{shape, function, arguments, extra};
  return profiled(__func__, &told, function, [&] {
    REQUIRE(shape, INVALID_VALUE);
    return launch(function, *shape, arguments, extra);
  });
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute attribute, CUfunction function) {
  ENTER(kInit);
  TRY(resolve_function(function, current_context()));
  return answer(value, function->attributes.emplace(attribute, default_attribute(function, attribute)).first->second);
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
  ENTER(kInit);
  TRY(resolve_function(function, current_context()));
  function->attributes[attribute] = value;
  return CUDA_SUCCESS;
}

CUresult cuKernelGetAttribute(int* value, CUfunction_attribute attribute, CUkernel kernel, CUdevice) {
  return cuFuncGetAttribute(value, attribute, reinterpret_cast<CUfunction>(kernel));
}

CUresult cuKernelSetAttribute(CUfunction_attribute attribute, int value, CUkernel kernel, CUdevice) {
  return cuFuncSetAttribute(reinterpret_cast<CUfunction>(kernel), attribute, value);
}

CUresult cuFuncSetCacheConfig(CUfunction function, CUfunc_cache) {
  ENTER(kInit);
  return resolve_function(function, current_context());
}

CUresult cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, CUfunction function, int block_size, size_t,
                                                              unsigned) {
  ENTER(kInit);
  TRY(resolve_function(function, current_context()));
  REQUIRE(block_size > 0, INVALID_VALUE);
  return answer(blocks, std::min(kMaxThreadsPerBlock / block_size, 16));
}

CUresult cuOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, CUfunction function, int block_size, size_t shared) {
  return cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(blocks, function, block_size, shared, 0);
}

}  // extern "C"
}  // namespace sim
