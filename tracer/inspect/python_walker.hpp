// Walks CPython's frames and reads its strings, for the shim and for readers outside the process.
//
// `Memory` has value<T>(address). The shim's reads directly; another process's gives zero where nothing is mapped.
#pragma once

#include <cstddef>
#include <span>
#include <string_view>

#include "tracer/inspect/python_layout.hpp"

namespace gputrace {

// CPython's Py_TPFLAGS_*_SUBCLASS bits.
enum class PythonFamily { kHeapType = 9, kInteger = 24, kList, kTuple, kBytes, kString, kDict, kException, kType };

template <class Memory>
class PythonWalker {
 public:
  // Another process's memory may change under the reader, so every chain is bounded.
  static constexpr size_t kDeepest = 200;

  PythonWalker(const Memory& memory, const PythonLayout& layout, uint64_t code_type)
      : memory_(memory), layout_(layout), code_type_(code_type) {}

  // Zero if the thread runs no Python code.
  uint64_t innermost(uint64_t thread_state) const {
    const uint64_t frame = word(thread_state + layout_.thread_frame);
    return layout_.has_cframe() && frame != 0 ? word(frame + layout_.cframe_frame) : frame;
  }

  // From 3.11, a frame object only points to its frame.
  uint64_t frame_of_object(uint64_t object) const {
    return layout_.has_frame_objects_only() ? object : word(object + layout_.frame_object_data);
  }

  // Calls visit(frame) from this frame outwards, until it returns false.
  template <class Visit>
  [[gnu::always_inline]] void walk(uint64_t frame, Visit visit) const {
    const size_t previous = layout_.frame_previous;
    for (size_t depth = 0; frame != 0 && depth < kDeepest && visit(frame); ++depth) frame = word(frame + previous);
  }

  // From 3.14, references in frames carry flags in their low bits.
  uint64_t code_of(uint64_t frame) const { return word(frame + layout_.frame_code) & ~uint64_t{7}; }

  // False for what the interpreter's own entry frames hold.
  bool is_program_code(uint64_t code) const {
    if (code == 0 || member(code, python_offset::kType) != code_type_) return false;
    char file[16];
    return layout_.minor != 12 || text(word(code + layout_.code_file), file) != "<shim>";
  }

  // In bytes from the code's first instruction.
  int instruction_offset(uint64_t frame) const {
    if (layout_.has_frame_objects_only())
      return memory_.template value<int>(frame + layout_.frame_instruction) * (layout_.minor == 9 ? 1 : 2);
    return static_cast<int>(word(frame + layout_.frame_instruction) - first_instruction(frame));
  }

  // Calls visit(key) for each frame, with a key for its code object and the place in it.
  template <class Visit>
  [[gnu::always_inline]] void walk_positions(uint64_t innermost, Visit visit) const {
    const size_t instruction = layout_.frame_instruction;
    // From 3.11 the instruction pointer alone is enough, unless it points into a thread's copy of the code, whose
    // memory may be reused for other code.
    if (!layout_.has_frame_objects_only() && layout_.code_copies == 0) [[likely]]
      return walk(innermost, [&](uint64_t frame) { return visit(word(frame + instruction)), true; });
    const size_t code = layout_.frame_code;
    walk(innermost, [&](uint64_t frame) {
      return visit(word(frame + code) << 16 ^ memory_.template value<uint32_t>(frame + instruction)), true;
    });
  }

  // A word of an object, at one of python_offset.
  uint64_t member(uint64_t object, int offset) const { return word(object + offset + layout_.header_growth); }

  // The exception whose handler, `finally` or `__exit__` the thread is in; zero if there is none.
  uint64_t exception_in_flight(uint64_t thread_state) const {
    uint64_t entry = word(thread_state + layout_.thread_handling);
    for (size_t depth = 0; entry != 0 && depth < kDeepest; ++depth, entry = word(entry + layout_.handling_previous)) {
      const uint64_t value = word(entry + layout_.handling_exception);
      if (is_a(value, PythonFamily::kException)) return value;
    }
    return 0;
  }

  bool is_a(uint64_t object, PythonFamily family) const {
    return object != 0 &&
           (member(member(object, python_offset::kType), python_offset::kTypeFlags) >> static_cast<int>(family) & 1) !=
               0;
  }

  // A str as UTF-8, from the character at `first` on, as far as it fits.
  std::string_view text(uint64_t string, std::span<char> buffer, size_t first = 0) const {
    const uint64_t state = member(string, python_offset::kStringState) >> layout_.string_kind_bit;
    const size_t width = state & 7;
    const bool compact = (state >> 3 & 1) != 0, ascii = (state >> 4 & 1) != 0;
    const uint64_t compact_data = string + (ascii ? layout_.ascii_data : layout_.compact_data);
    const uint64_t data = compact ? compact_data : word(string + layout_.compact_data);
    if (data == 0 || width == 0) return {};
    size_t size = 0;
    for (size_t index = first, length = member(string, python_offset::kSize); index < length; ++index) {
      const uint32_t point = character(data + index * width, width);
      const size_t following = continuation_bytes(point);
      if (size + following >= buffer.size()) break;
      buffer[size++] = static_cast<char>(following == 0 ? point : 0xff80 >> following | point >> 6 * following);
      for (size_t left = following; left-- > 0;) buffer[size++] = static_cast<char>(0x80 | (point >> 6 * left & 0x3f));
    }
    return {buffer.data(), size};
  }

 private:
  uint64_t word(uint64_t address) const { return memory_.template value<uint64_t>(address); }

  uint64_t first_instruction(uint64_t frame) const {
    const uint64_t code = code_of(frame);
    const uint32_t copy =
        layout_.code_copies != 0 ? memory_.template value<uint32_t>(frame + layout_.frame_copy_index) : 0;
    if (copy == 0) return code + layout_.code_instructions;
    // The array of copies starts with its length.
    const uint64_t copies = word(code + layout_.code_copies);
    return copies != 0 && copy < word(copies) ? word(copies + (copy + 1) * sizeof copies) : 0;
  }

  uint32_t character(uint64_t address, size_t width) const {
    if (width == 1) return memory_.template value<uint8_t>(address);
    return width == 2 ? memory_.template value<uint16_t>(address) : memory_.template value<uint32_t>(address);
  }

  static size_t continuation_bytes(uint32_t point) {
    // Python represents a path's undecodable bytes by these surrogates.
    const bool is_raw_byte = point >= 0xdc80 && point <= 0xdcff;
    if (point < 0x80 || is_raw_byte) return 0;
    if (point < 0x800) return 1;
    return point < 0x10000 ? 2 : 3;
  }

  const Memory& memory_;
  const PythonLayout& layout_;
  uint64_t code_type_;
};

}  // namespace gputrace
