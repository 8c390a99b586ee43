// The calling thread's own Python frames, read without the GIL. They cannot change while the thread is in native code.
#pragma once

#include <span>

#include "shim/cpython/interpreter.hpp"
#include "tracer/format/layout.hpp"

namespace gputrace::shim {

// Zero if there are no frames. Also sets the thread's stage. On an autograd thread, the stack goes on into the
// backward() that started the work.
wire::Id python_stack();

wire::Id python_frame_id(wire::Id caller, PyObject* code, int instruction_offset);

// Incremented whenever code objects are created, since they may reuse the addresses of freed ones.
extern std::atomic<uint64_t> code_epoch;
inline void forget_python_code() { ++code_epoch; }

// Called without the GIL, whenever a thread is found at a place for the first time.
extern std::atomic<void (*)()> on_new_python_stack;

// Null if there is none. While the interpreter shuts down, it frees the states of threads that still run.
inline const void* own_thread_state() { return python.is_initialised() != 0 ? python.this_thread_state() : nullptr; }

inline uint64_t innermost_frame() {
  const void* thread = own_thread_state();
  return thread != nullptr ? own_frames().innermost(word(thread)) : 0;
}

// Null for the interpreter's own entry frames.
inline PyObject* code_of(uint64_t frame) {
  const uint64_t code = own_frames().code_of(frame);
  return own_frames().is_program_code(code) ? reinterpret_cast<PyObject*>(code) : nullptr;
}

// Whether the frame object is that of the calling thread's innermost frame.
bool is_running(const PyObject* frame_object);

// Whether visit(code) holds for any of the calling thread's frames.
inline bool any_python_frame(auto visit) {
  bool found = false;
  own_frames().walk(innermost_frame(), [&](uint64_t frame) {
    PyObject* code = code_of(frame);
    found = code != nullptr && visit(code);
    return !found;
  });
  return found;
}

}  // namespace gputrace::shim
