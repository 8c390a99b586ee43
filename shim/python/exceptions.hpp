// Records a Python exception. Runs no user-defined code, and leaves every object as it was.
#pragma once

#include "shim/cpython/interpreter.hpp"
#include "shim/recording/session.hpp"
#include "tracer/format/failures.hpp"

namespace gputrace::shim {

// Needs the GIL.
void record_exception(wire::FailureKind kind, PyObject* exception, PyObject* traceback);

// Whether the calling thread is in a handler, `finally` or `__exit__`. If so, its exception has been recorded.
bool note_exception_in_flight();

wire::Id traceback_id(const Note& note, const PyObject* exception);
// Equal for exceptions with the same type and the same traceback.
uint64_t hash_of_traceback(const PyObject* exception);
FixedText<wire::kMaxMessage> exception_message(const PyObject* exception);
const PyObject* last_traceback_entry(const PyObject* traceback);

}  // namespace gputrace::shim
