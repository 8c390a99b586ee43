// What is known about a launch that CUDA refused: the limits that applied, and whether the program told its user.
#pragma once

#include "shim/call/call.hpp"

namespace gputrace::shim {

// Call it once the event of the launch, or of the kernel query, has been opened.
void add_limits(Call& call, const void* handle, dim3 grid, dim3 block);

// Raising a kernel's share of dynamic shared memory is refused beyond what the GPU has.
struct SetKernelAttribute {
  const void* handle;
  int attribute;
  int value;
  static bool wanted(int) { return false; }
  void leave(Call& call) const;
};

struct DescribeError {
  Entry entry;
  int error;
  void always(const char* text) const;
};

}  // namespace gputrace::shim
