// Where a 64-bit CPython keeps what gputrace reads. tests/programs/python_offsets.c checks it against the headers.
#pragma once

#include <cstdint>
#include <optional>
#include <span>

namespace gputrace {

struct PythonLayout {
  int minor;
  uint16_t thread_frame;  // In 3.11 and 3.12 this leads to a _PyCFrame...
  uint16_t cframe_frame;  // ...which holds the frame here.
  uint16_t frame_previous;
  uint16_t frame_code;
  uint16_t frame_instruction;  // An int before 3.11, then a pointer.
  uint16_t frame_globals;
  uint16_t frame_locals;
  uint16_t frame_object_data;  // From 3.11 a frame object only points to the frame.
  uint16_t code_instructions;
  uint16_t code_local_names;
  uint16_t code_file;
  uint16_t code_name;
  uint16_t code_global_names;
  uint16_t code_first_line;
  uint16_t code_line_table;
  uint16_t ascii_data;
  uint16_t compact_data;
  uint16_t tuple_items;
  uint16_t thread_handling;  // The stack of exceptions being handled, which has an entry for each running generator.
  uint16_t handling_exception;
  uint16_t handling_previous;
  uint16_t exception_traceback;
  // These lead from the runtime to all threads, for a reader in another process.
  uint16_t runtime_interpreter;
  uint16_t interpreter_threads;
  uint16_t thread_next;
  uint16_t thread_handle;
  // The rest are for free-threaded builds.
  uint16_t header_growth = 0;  // Their objects start with a larger header, which moves every python_offset.
  uint16_t string_kind_bit = 2;
  uint16_t frame_copy_index = 0;  // From 3.14, each thread runs its own copy of a function's instructions.
  uint16_t code_copies = 0;

  constexpr bool has_cframe() const { return minor == 11 || minor == 12; }
  constexpr bool has_frame_objects_only() const { return minor <= 10; }
  constexpr bool is_free_threaded() const { return header_growth != 0; }
};

// From 3.13, the variable _PyRuntime starts with a table of offsets for debuggers. This many words of it are read.
inline constexpr size_t kPublishedWords = 96;

// Empty for a version or a build that gputrace does not know. `published` is the start of _PyRuntime.
std::optional<PythonLayout> python_layout(int minor, std::span<const uint64_t, kPublishedWords> published);

// Fields of objects. They are the same in all versions, but for `header_growth`.
namespace python_offset {
inline constexpr int kType = 8;
inline constexpr int kSize = 16;  // Of a tuple, list, bytes, str or code object.
inline constexpr int kCellContent = 16;
inline constexpr int kSetSize = 24;
inline constexpr int kListItems = 24;
inline constexpr int kStringState = 32;
inline constexpr int kBytesData = 32;
inline constexpr int kDictKeys = 32;
inline constexpr int kTracebackNext = 16;
inline constexpr int kTracebackFrame = 24;
inline constexpr int kTracebackInstruction = 32;
inline constexpr int kExceptionArguments = 24;
inline constexpr int kTypeName = 24;
inline constexpr int kTypeStr = 136;
inline constexpr int kTypeFlags = 168;
inline constexpr int kTypeDescriptorGet = 272;
inline constexpr int kTypeMro = 344;
}  // namespace python_offset

}  // namespace gputrace
