// Records a Python exception. Runs no user-defined code, and leaves every object as it was. Needs the GIL.
#pragma once

#include "shim/cpython/interpreter.hpp"
#include "tracer/format/failures.hpp"

namespace gputrace::shim {

void record_exception(wire::FailureKind kind, PyObject* exception, PyObject* traceback);

FixedText<wire::kMaxMessage> exception_message(const PyObject* exception);
const PyObject* last_traceback_entry(const PyObject* traceback);

}  // namespace gputrace::shim
