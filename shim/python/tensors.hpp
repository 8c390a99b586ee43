// The shape, type and device of PyTorch, CuPy, JAX and NumPy arrays, through their native accessors only.
#pragma once

#include "shim/cpython/interpreter.hpp"
#include "tracer/format/failures.hpp"

namespace gputrace::shim {

// While one exists, __torch_function__ overrides and modes are off for this thread.
class TensorReader {
 public:
  TensorReader();
  TensorReader(const TensorReader&) = delete;
  TensorReader& operator=(const TensorReader&) = delete;
  ~TensorReader();

  // False if the object is no tensor, or could only be described by running Python code.
  bool describe(PyObject* object, wire::Value& value) const;
  bool needs_gradient(PyObject* tensor) const;

 private:
  Reference overrides_off_;
};

}  // namespace gputrace::shim
