// The calling thread's own Python frames, read without the GIL. They cannot change while the thread is in native code.
#pragma once

#include <span>

#include "shim/cpython/interpreter.hpp"
#include "tracer/format/layout.hpp"

namespace gputrace::shim {

// Zero if there are no frames. On an autograd thread, the stack goes on into the backward() that started the work.
wire::Id python_stack();

wire::Id python_frame_id(wire::Id caller, PyObject* code, int instruction_offset);

// Code objects were made, perhaps where freed ones lay.
void forget_python_code();

// Whether the frame object is that of the calling thread's innermost frame.
bool is_running(const PyObject* frame_object);

// Whether visit(code) holds for any of the calling thread's frames.
bool any_python_frame(bool (*visit)(PyObject* code));

}  // namespace gputrace::shim
