// Counts the exceptions that a job catches, since one that makes a rank skip a step leaves no other mark.
#pragma once

#include "shim/cpython/interpreter.hpp"

namespace gputrace::shim {

// Needs the GIL. `code` is the code object that contains the handler.
void count_caught_exception(const PyObject* code, const PyObject* exception);

}  // namespace gputrace::shim
