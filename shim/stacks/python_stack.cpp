#include "shim/stacks/python_stack.hpp"

#include "shim/cpython/cells.hpp"
#include "shim/recording/definitions.hpp"
#include "shim/recording/session.hpp"
#include "tracer/format/hash.hpp"

namespace gputrace::shim {
namespace {

constexpr uint32_t kInBackward = 1U << 31;

struct PythonStacks {
  Cache<1 << 16> by_position;  // Frame ids, with kInBackward.
  KnownIds<1 << 17> frames;
  alignas(64) std::atomic<wire::Id> backward;  // The stack of the latest backward() call.
};
PER_TRACE(PythonStacks, stacks);

std::atomic<uint64_t> code_epoch;

uint64_t innermost_frame() {
  // While the interpreter shuts down, it frees the states of threads that still run.
  const void* thread = python.is_initialised() != 0 ? python.this_thread_state() : nullptr;
  return thread != nullptr ? own_frames().innermost(word(thread)) : 0;
}

// Null for the interpreter's own entry frames.
PyObject* code_of(uint64_t frame) {
  const uint64_t code = own_frames().code_of(frame);
  return own_frames().is_program_code(code) ? reinterpret_cast<PyObject*>(code) : nullptr;
}

bool starts_backward(const PythonLayout& layout, PyObject* code) {
  const auto name = python_text<32>(field<PyObject*>(code, layout.code_name));
  return (name.view() == "backward" || name.view() == "grad") &&
         python_text<512>(field<PyObject*>(code, layout.code_file)).view().ends_with("torch/autograd/__init__.py");
}

[[gnu::noinline]] uint32_t learn_stack(uint64_t innermost, wire::Id caller) {
  uint64_t frames[PythonWalker<OwnMemory>::kDeepest];
  size_t depth = 0;
  own_frames().walk(innermost, [&](uint64_t frame) {
    frames[depth++] = frame;
    return true;
  });
  bool in_backward = false;
  while (depth-- > 0) {
    PyObject* code = code_of(frames[depth]);
    if (code == nullptr) continue;
    caller = python_frame_id(caller, code, own_frames().instruction_offset(frames[depth]));
    if (caller == 0) return 0;
    in_backward |= starts_backward(*python.layout, code);
  }
  return caller | (in_backward ? kInBackward : 0);
}

}  // namespace

wire::Id python_frame_id(wire::Id caller, PyObject* code, int instruction_offset) {
  const PythonLayout& layout = *python.layout;
  const auto file = python_text<512>(field<PyObject*>(code, layout.code_file));
  const auto function = python_text<128>(field<PyObject*>(code, layout.code_name));
  wire::PythonFrame frame{
      {}, caller, text_id(file.view()), text_id(function.view()), python.line_at(code, instruction_offset)};
  if (const std::string_view source = cell_line(file.view(), frame.line); !source.empty())
    frame.source = text_id(source);
  return stacks.frames.find_or(hash_text(bytes_of(&frame)), [&] { return define(frame); });
}

wire::Id python_stack() {
  if (load_acquire(python.layout) == nullptr) return 0;
  const wire::Id outer = this_thread.runs_backward ? stacks.backward.load(kRelaxed) : 0;
  const uint64_t innermost = innermost_frame();
  if (innermost == 0) return outer;

  uint64_t hash = code_epoch.load(kRelaxed) << 32 | outer;
  size_t depth = 0;
  const PythonWalker<OwnMemory> frames = own_frames();
  frames.walk(innermost, [&](uint64_t frame) {
    hash = std::rotl(hash, 7) + frames.position(frame) * 0x9e3779b97f4a7c15ULL;
    ++depth;
    return true;
  });
  hash = mix(hash, depth);
  uint32_t known = stacks.by_position.find(hash);
  if (known == 0 || is_stale(known & ~kInBackward)) [[unlikely]] {
    known = learn_stack(innermost, outer);
    // A small trace may have had no room for it, and may yet grow.
    if (known != 0 || recording()) stacks.by_position.set(hash, known != 0 ? known : kInBackward);
  }
  const wire::Id id = known & ~kInBackward;
  if ((known & kInBackward) != 0 && id != 0 && !this_thread.runs_backward) stacks.backward.store(id, kRelaxed);
  return id;
}

void forget_python_code() { ++code_epoch; }

bool is_running(const PyObject* frame_object) {
  return innermost_frame() == own_frames().frame_of_object(word(frame_object));
}

bool any_python_frame(bool (*visit)(PyObject* code)) {
  bool found = false;
  own_frames().walk(innermost_frame(), [&](uint64_t frame) {
    PyObject* code = code_of(frame);
    found = code != nullptr && visit(code);
    return !found;
  });
  return found;
}

}  // namespace gputrace::shim
