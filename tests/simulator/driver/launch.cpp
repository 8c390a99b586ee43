// Kernel launches. No device code runs: a kernel checks its pointer arguments, then does what --kernel says.
#include "driver/launch.h"

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <optional>
#include <utility>

#include "common/health.h"
#include "driver/memory.h"
#include "driver/profiler.h"
#include "driver/streams.h"

namespace sim {
namespace {

using Clock = std::chrono::steady_clock;

thread_local KernelBody* next_kernel_body = nullptr;

// Null unless this run of the kernel is to misbehave.
const KernelRule* find_rule(const std::vector<const KernelRule*>& candidates) {
  static auto& runs = immortal<std::map<const KernelRule*, int>>();
  const KernelRule* found = nullptr;
  for (const KernelRule* rule : candidates) {
    if ((rule->nth == 0 || ++runs[rule] == rule->nth) && !found) found = rule;
  }
  return found;
}

const Gpu& running_gpu() { return gpu_of(context_of_running_work()->device); }

CUresult fault_at(CUdeviceptr address) {
  health::raise_xid(running_gpu(), 31, address);
  return CUDA_ERROR_ILLEGAL_ADDRESS;
}

// What the program gets for it.
CUresult result_of_xid(int code) {
  switch (code) {
    case 48:
    case 94:
    case 95:
      return CUDA_ERROR_ECC_UNCORRECTABLE;
    case 74:
      return CUDA_ERROR_NVLINK_UNCORRECTABLE;
    case 63:
    case 92:
      return CUDA_SUCCESS;
    case 119:
      return CUDA_ERROR_NOT_READY;
    default:
      return CUDA_ERROR_LAUNCH_FAILED;
  }
}

struct KernelRun {
  std::vector<CUdeviceptr> pointers;
  std::vector<const KernelRule*> candidate_rules;
  std::string name;  // Only with candidate rules.
  KernelBody body;
  std::optional<Clock::time_point> started;
  const KernelRule* rule = nullptr;

  CUresult operator()() {
    if (body.is_aborted && body.is_aborted()) return CUDA_SUCCESS;
    if (!started) {
      started = candidate_rules.empty() ? Clock::time_point() : Clock::now();
      rule = find_rule(candidate_rules);
      for (const CUdeviceptr pointer : pointers) {
        const Region* region = find_region(pointer);
        if (region && !kernel_can_reach(context_of_running_work(), *region)) return fault_at(pointer);
      }
      if (rule && rule->effect == KernelEffect::kXid) health::raise_xid(running_gpu(), rule->xid);
    }
    if (rule) TRY(misbehave());
    return body.work ? body.work() : CUDA_SUCCESS;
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
        health::raise_xid(running_gpu(), 43);
        return CUDA_ERROR_ASSERT;
      case KernelEffect::kIllegalAddress: {
        const Region* block = pointers.empty() ? nullptr : find_region(pointers.front());
        return fault_at((block ? block->base + block->size : 0) + rule->past);
      }
      case KernelEffect::kXid:
        return result_of_xid(rule->xid);
    }
    return CUDA_SUCCESS;
  }
};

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
  for (size_t i = 0; i < function->kernel.parameters.size(); ++i) {
    const Parameter& parameter = function->kernel.parameters[i];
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
  if (machine().fault_delay >= 0) catch_up();  // The delay counts from the faulty launch, whatever the clock says.
  if (context->fault != CUDA_SUCCESS && context->launches_since_fault++ == machine().fault_delay) {
    return poll(context, {});
  }
  Work work;
  TRY(prepare_kernel(work, context, function, shape, arguments, extra));
  if (const Profiler* listener = profiler; listener && !stream->capture) {
    resolve_function(function, context);
    work = listener->time_kernel(std::move(work), function->name.c_str(), context->device, stream->id);
  }
  TRY(submit_kernel(stream, std::move(work)));
  return launches_block() && !stream->capture ? wait_for_stream(stream) : CUDA_SUCCESS;
}

}  // namespace

void set_next_kernel_body(KernelBody body) {
  delete std::exchange(next_kernel_body, body.work ? new KernelBody(std::move(body)) : nullptr);
}

CUresult prepare_kernel(Work& work, CUcontext context, CUfunction function, const CUlaunchConfig& shape,
                        void** arguments, void** extra) {
  TRY(resolve_function(function, context));
  REQUIRE(function->context == context, INVALID_HANDLE);
  const std::string_view packed = packed_arguments(extra);
  TRY(check_launch_limits(function, shape));
  REQUIRE(!(arguments && packed.data()), INVALID_VALUE);
  REQUIRE(arguments || packed.data() || function->kernel.parameters.empty(), INVALID_VALUE);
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
  return profiled(__func__, &told, function, [&] {
    CUstream resolved = stream;
    TRY(resolve_stream(resolved));
    TRY(resolve_function(function, resolved->context));
    TRY(check_cooperative_limit(function, shape));
    return launch(function, shape, arguments, {});
  });
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* shape, CUfunction function, void** arguments, void** extra) {
  const cuLaunchKernelEx_params told{shape, function, arguments, extra};
  return profiled(__func__, &told, function, [&] {
    REQUIRE(shape, INVALID_VALUE);
    return launch(function, *shape, arguments, extra);
  });
}

}  // extern "C"
}  // namespace sim
