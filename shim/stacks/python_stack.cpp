#include "shim/stacks/python_stack.hpp"

#include "shim/core/session.hpp"
#include "shim/python/cells.hpp"
#include "tracer/format/hash.hpp"

namespace gputrace::shim {
namespace {

constexpr size_t kDeepest = 200;
constexpr uint32_t kInBackward = 1U << 31;

struct PythonStacks {
  Cache<1 << 16> by_position;  // Frame ids, with kInBackward.
  WordMap<wire::Id, 1 << 17> frames;
  alignas(64) std::atomic<wire::Id> backward;  // The stack of the latest backward() call.
};
PER_TRACE(PythonStacks, stacks);

std::atomic<uint64_t> code_epoch;

const void* innermost_frame(const PythonLayout& layout) {
  // While the interpreter shuts down, it frees the states of threads that still run.
  const void* thread = python.is_initialised() != 0 ? python.this_thread_state() : nullptr;
  if (thread == nullptr) return nullptr;
  const void* frame = field<const void*>(thread, layout.thread_frame);
  return layout.has_cframe() && frame != nullptr ? field<const void*>(frame, layout.cframe_frame) : frame;
}

// Null for the interpreter's own entry frames.
PyObject* code_of(const PythonLayout& layout, const void* frame) {
  PyObject* code = untagged(field<uint64_t>(frame, layout.frame_code));
  if (code == nullptr || type_of(code) != python.code_type) return nullptr;
  const bool is_entry =
      layout.minor == 12 && python_text<16>(field<PyObject*>(code, layout.code_file)).view() == "<shim>";
  return is_entry ? nullptr : code;
}

int instruction_offset(const PythonLayout& layout, const void* frame, const PyObject* code) {
  if (layout.has_frame_objects_only()) return field<int>(frame, layout.frame_instruction) * (layout.minor == 9 ? 1 : 2);
  return static_cast<int>(field<uint64_t>(frame, layout.frame_instruction) - word(code) - layout.code_instructions);
}

bool starts_backward(const PythonLayout& layout, PyObject* code) {
  const auto name = python_text<32>(field<PyObject*>(code, layout.code_name));
  return (name.view() == "backward" || name.view() == "grad") &&
         python_text<512>(field<PyObject*>(code, layout.code_file)).view().ends_with("torch/autograd/__init__.py");
}

[[gnu::noinline]] uint32_t learn_stack(const PythonLayout& layout, const void* frame, wire::Id caller) {
  const void* frames[kDeepest];
  size_t depth = 0;
  for (; frame != nullptr && depth < kDeepest; frame = field<const void*>(frame, layout.frame_previous))
    frames[depth++] = frame;
  bool in_backward = false;
  while (depth-- > 0) {
    PyObject* code = code_of(layout, frames[depth]);
    if (code == nullptr) continue;
    caller = python_frame_id(caller, code, instruction_offset(layout, frames[depth], code));
    if (caller == 0) return 0;
    in_backward |= starts_backward(layout, code);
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
  const uint64_t key = hash_text(bytes_of(&frame));
  wire::Id id = stacks.frames.find(key);
  if (id == 0) stacks.frames.set(key, id = session.writer.define(frame));
  return id;
}

wire::Id python_stack() {
  if (load_acquire(python.layout) == nullptr) return 0;
  const PythonLayout& layout = *python.layout;
  const wire::Id outer = this_thread.runs_backward ? stacks.backward.load(kRelaxed) : 0;
  const void* innermost = innermost_frame(layout);
  if (innermost == nullptr) return outer;

  // From 3.11 the instruction pointer alone identifies the code and the place in it.
  uint64_t hash = code_epoch.load(kRelaxed) << 32 | outer;
  size_t depth = 0;
  const size_t previous = layout.frame_previous, instruction = layout.frame_instruction, code = layout.frame_code;
  const bool by_index = layout.has_frame_objects_only();
  for (const void* frame = innermost; frame != nullptr && depth++ < kDeepest;
       frame = field<const void*>(frame, previous)) {
    const uint64_t position = by_index ? field<uint64_t>(frame, code) << 16 ^ field<uint32_t>(frame, instruction)
                                       : field<uint64_t>(frame, instruction);
    hash = std::rotl(hash, 7) + position * 0x9e3779b97f4a7c15ULL;
  }
  hash = mix(hash, depth);
  uint32_t known = stacks.by_position.find(hash);
  if (known == 0) [[unlikely]] {
    known = learn_stack(layout, innermost, outer);
    stacks.by_position.set(hash, known != 0 ? known : kInBackward);
  }
  const wire::Id id = known & ~kInBackward;
  if ((known & kInBackward) != 0 && id != 0 && !this_thread.runs_backward) stacks.backward.store(id, kRelaxed);
  return id;
}

void forget_python_code() { ++code_epoch; }

bool is_running(const PyObject* frame_object) {
  const PythonLayout& layout = *python.layout;
  return innermost_frame(layout) ==
         (layout.has_frame_objects_only() ? frame_object : field<const void*>(frame_object, layout.frame_object_data));
}

bool any_python_frame(bool (*visit)(PyObject* code)) {
  const PythonLayout& layout = *python.layout;
  const void* frame = innermost_frame(layout);
  for (size_t depth = 0; frame != nullptr && depth < kDeepest;
       ++depth, frame = field<const void*>(frame, layout.frame_previous)) {
    if (PyObject* code = code_of(layout, frame); code != nullptr && visit(code)) return true;
  }
  return false;
}

}  // namespace gputrace::shim
