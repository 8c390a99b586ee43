#include "shim/cuda/refusals.hpp"

#include "shim/cuda/kernels.hpp"
#include "tracer/format/hash.hpp"
#include "tracer/values/launch_shape.hpp"

namespace gputrace::shim {
namespace {

static_assert(sizeof(wire::LaunchLimits) <= wire::kMaxOperands * sizeof(wire::Operand));

bool has_valid_shape(const wire::LaunchLimits& launch) {
  for (size_t axis = 0; axis < 3; ++axis) {
    if (launch.grid[axis] - 1 >= kLargestGrid[axis] || launch.block[axis] - 1 >= kLargestBlock[axis]) return false;
  }
  return launch.block[0] * launch.block[1] * launch.block[2] <= kMostThreadsInBlock;
}

void ask_about_kernel(Call& call, const void* handle, wire::LaunchLimits& limits) {
  const Kernel* kernel = find_kernel(handle);
  if (kernel == nullptr) return;
  const Kernel::Handle kind = kernel->handle_kind;
  void* known = const_cast<void*>(kind == Kernel::Handle::kStub ? function_of_stub(handle, call) : handle);
  const auto ask = [&](int32_t& answer, CUfunction_attribute attribute) {
    if (known == nullptr) return;
    if (kind != Kernel::Handle::kKernel && driver.function_attribute != nullptr &&
        driver.function_attribute(&answer, attribute, static_cast<CUfunction>(known)) == CUDA_SUCCESS)
      return;
    if (kind != Kernel::Handle::kFunction && kind != Kernel::Handle::kStub && driver.kernel_attribute != nullptr)
      driver.kernel_attribute(&answer, attribute, static_cast<CUkernel>(known), call.device());
  };
  ask(limits.most_threads, CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK);
  ask(limits.registers, CU_FUNC_ATTRIBUTE_NUM_REGS);
  ask(limits.static_shared_bytes, CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES);
  ask(limits.most_dynamic_shared_bytes, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES);
}

}  // namespace

void add_limits(Call& call, const void* handle, dim3 grid, dim3 block) {
  wire::LaunchLimits limits{{grid.x, grid.y, grid.z}, {block.x, block.y, block.z}};
  // If the grid or block is invalid, CUDA may not have loaded the kernel. A query about it could fail, and replace the
  // job's last error.
  if (has_valid_shape(limits) && driver.device_attribute != nullptr) {
    ask_about_kernel(call, handle, limits);
    driver.device_attribute(&limits.device_shared_bytes, CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN,
                            call.device());
    driver.device_attribute(&limits.device_registers, CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK, call.device());
  }
  memcpy(&call.payload<wire::Launch>() + 1, &limits, sizeof limits);
  call.event->flags |= wire::kRefused;
  call.grow(sizeof limits);
}

void SetKernelAttribute::leave(Call& call) const {
  KernelQuery{handle}.leave(call);
  if (call.result != cuda_result::kInvalidValue || attribute != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) return;
  call.payload<wire::Launch>().shared_bytes = std::max(value, 0);
  add_limits(call, handle, {}, {});
}

void DescribeError::always(const char*) const {
  if (error == 0 || this_thread.refused_kernel == nullptr || this_thread.level != Level::kJob || !recording()) return;
  const Restore keep_errno(errno);
  const Restore level(this_thread.level, Level::kShim);
  const Kernel* kernel = find_kernel(std::exchange(this_thread.refused_kernel, nullptr));
  if (kernel == nullptr) return;
  Call call(entry, Level::kJob);
  call.timed = false;
  call.open(Kind::kDescribeError, wire::Launch{.kernel = kernel->id, .stream_device = wire::kNoDevice});
  call.keep_first_of_caller(kernel->id);
  call.finish();
}

}  // namespace gputrace::shim
