// Finds the tensors and small integers among a traceback's variables. Needs the GIL.
#pragma once

#include <span>

#include "shim/cpython/interpreter.hpp"
#include "tracer/format/failures.hpp"

namespace gputrace::shim {

struct TracebackFrame {
  PyObject* object;
  const void* data;
  PyObject* code;
  wire::Id id;
};

// Returns the part of `storage` that it filled.
std::span<const wire::Value> read_variables(std::span<const TracebackFrame> frames, std::span<wire::Value> storage);

}  // namespace gputrace::shim
