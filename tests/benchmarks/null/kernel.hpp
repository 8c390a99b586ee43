// The null libraries do no work, so that tens of nanoseconds added to a call can be seen. This is their kernel.
#pragma once

#include <cstddef>

namespace null_cuda {

// What a CUfunction points to. All its parameters have one size.
struct Function {
  size_t parameter_count;
  size_t parameter_size;
};

// Stands for a kernel's host stub. As in CUDA, the driver's handle is another address.
struct Stub {
  const char* name;
  Function function;
};

}  // namespace null_cuda
