#include "shim/stacks/python_stack.hpp"

#include "shim/cpython/cells.hpp"
#include "shim/recording/definitions.hpp"
#include "shim/recording/session.hpp"
#include "tracer/format/hash.hpp"
#include "tracer/inspect/python_lines.hpp"

namespace gputrace::shim {

std::atomic<uint64_t> code_epoch;
std::atomic<void (*)()> on_new_python_stack;

namespace {

// A stack's Stage is cached in the two bits that its id leaves clear.
constexpr uint32_t kStageBits = 1U << 31 | kLateIds;
constexpr uint32_t bits_of(Stage stage) {
  const auto number = static_cast<uint32_t>(stage);
  return number >> 1 << 31 | (number & 1) * kLateIds;
}
constexpr Stage stage_in(uint32_t bits) { return static_cast<Stage>(bits >> 31 << 1 | (bits / kLateIds & 1)); }

struct PythonStacks {
  Cache<1 << 16> by_position;  // Frame ids, with their stage.
  KnownIds<1 << 17> frames;
  alignas(64) std::atomic<wire::Id> backward;  // The stack of the latest backward() call.
};
PER_TRACE(PythonStacks, python_stacks);

// The stage inside a function that was called in the stage `outer`.
Stage stage_within(Stage outer, PyObject* code) {
  const auto name = python_text<32>(field<PyObject*>(code, python.layout->code_name));
  const auto is_in = [&](std::string_view file) {
    return python_text<512>(field<PyObject*>(code, python.layout->code_file)).view().ends_with(file);
  };
  const bool differentiates = name.view() == "backward" || name.view() == "grad";
  if (outer == Stage::kBackward || (differentiates && is_in("torch/autograd/__init__.py"))) return Stage::kBackward;
  // This wraps the step() of every optimizer. Lightning has it call the forward pass, as a closure.
  if (name.view() == "wrapper" && is_in("torch/optim/optimizer.py")) return Stage::kOptimizer;
  if (outer == Stage::kOptimizer) return contains(name.view(), "closure") ? Stage::kOther : outer;
  return name.view() == "__init__" ? Stage::kSetUp : outer;
}

uint32_t learn_python_stack(uint64_t innermost, wire::Id caller) {
  uint64_t frames[PythonWalker<OwnMemory>::kDeepest];
  size_t depth = 0;
  own_frames().walk(innermost, [&](uint64_t frame) {
    frames[depth++] = frame;
    return true;
  });
  Stage stage = Stage::kOther;
  while (depth-- > 0) {
    PyObject* code = code_of(frames[depth]);
    if (code == nullptr) continue;
    caller = python_frame_id(caller, code, own_frames().instruction_offset(frames[depth]));
    if (caller == 0) return 0;
    stage = stage_within(stage, code);
  }
  if (const auto notify = on_new_python_stack.load()) notify();
  return caller | bits_of(stage);
}

[[gnu::noinline]] uint32_t look_up_python_stack(uint64_t hash, uint64_t innermost, wire::Id caller) {
  uint32_t known = python_stacks.by_position.find(hash);
  if (known != 0 && !is_stale(known & ~kStageBits)) return known;
  known = learn_python_stack(innermost, caller);
  // A small trace may have had no room for it, and may yet grow.
  if (known != 0 || recording()) python_stacks.by_position.set(hash, known != 0 ? known : bits_of(Stage::kSetUp));
  return known;
}

}  // namespace

wire::Id python_frame_id(wire::Id caller, PyObject* code, int instruction_offset) {
  const PythonLayout& layout = *python.layout;
  const auto file = python_text<512>(field<PyObject*>(code, layout.code_file));
  const auto function = python_text<128>(field<PyObject*>(code, layout.code_name));
  // Without a GIL, PyCode_Addr2Line may not be called from native code.
  const int line = python_line(layout.minor, bytes_in(field<PyObject*>(code, layout.code_line_table)),
                               field<int>(code, layout.code_first_line), instruction_offset);
  wire::PythonFrame frame{{}, caller, text_id(file.view()), text_id(function.view()), line};
  if (const std::string_view source = cell_line(file.view(), frame.line); !source.empty())
    frame.source = text_id(source);
  return python_stacks.frames.find_or(hash_text(bytes_of(&frame)), [&] { return define(frame); });
}

[[gnu::hot]] wire::Id python_stack() {
  if (load_acquire(python.layout) == nullptr) return 0;
  const wire::Id outer = this_thread.runs_backward ? python_stacks.backward.load(kRelaxed) : 0;
  const uint64_t innermost = innermost_frame();
  this_thread.stage = this_thread.runs_backward ? Stage::kBackward : Stage::kOther;
  if (innermost == 0) return outer;

  uint64_t hash = code_epoch.load(kRelaxed) << 32 | outer;
  own_frames().walk_positions(innermost,
                              [&](uint64_t key) { hash = std::rotl(hash, 7) + key * 0x9e3779b97f4a7c15ULL; });
  hash = mix(0, hash);
  uint32_t known = python_stacks.by_position.find(hash);
  if (known == 0 || wire::is_late(known & ~kStageBits)) [[unlikely]]
    known = look_up_python_stack(hash, innermost, outer);
  const wire::Id id = known & ~kStageBits;
  if (this_thread.runs_backward) return id;
  this_thread.stage = stage_in(known);
  if (this_thread.stage == Stage::kBackward) {
    this_thread.calls_backward = true;
    python_stacks.backward.store(id, kRelaxed);
  }
  return id;
}

bool is_running(const PyObject* frame_object) {
  return innermost_frame() == own_frames().frame_of_object(word(frame_object));
}

}  // namespace gputrace::shim
