// Where CPython keeps what a stack walk needs, for 64-bit builds with the GIL.
// tests/programs/python_offsets.c prints these rows from each version's headers.
#pragma once

#include <cstdint>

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
  uint16_t ascii_data;
  uint16_t compact_data;
  uint16_t tuple_items;
  uint16_t thread_handling;  // The stack of exceptions being handled, which has an entry for each running generator.
  uint16_t handling_exception;
  uint16_t handling_previous;
  uint16_t exception_traceback;

  constexpr bool has_cframe() const { return minor == 11 || minor == 12; }
  constexpr bool has_frame_objects_only() const { return minor <= 10; }
};

inline constexpr PythonLayout kPythonLayouts[] = {
    {9, 24, 0, 24, 32, 104, 48, 360, 0, 0, 72, 104, 112, 64, 48, 72, 24, 144, 8, 24, 32},
    {10, 24, 0, 24, 32, 96, 48, 352, 0, 0, 72, 104, 112, 64, 48, 72, 24, 144, 8, 24, 32},
    {11, 56, 8, 48, 32, 56, 8, 72, 24, 184, 96, 112, 120, 32, 48, 72, 24, 120, 0, 8, 40},
    {12, 56, 0, 8, 0, 56, 24, 72, 24, 192, 96, 112, 120, 32, 40, 56, 24, 104, 0, 8, 40},
    {13, 72, 0, 8, 0, 56, 24, 72, 24, 200, 96, 112, 120, 32, 40, 56, 24, 120, 0, 8, 40},
    {14, 72, 0, 8, 0, 56, 24, 80, 24, 208, 96, 112, 120, 32, 40, 56, 32, 120, 0, 8, 40},
};

constexpr const PythonLayout* python_layout(int minor) {
  for (const PythonLayout& layout : kPythonLayouts) {
    if (layout.minor == minor) return &layout;
  }
  return nullptr;
}

// The same in all of these versions.
namespace python_offset {
inline constexpr int kType = 8;
inline constexpr int kSize = 16;  // Of a tuple, list, bytes or str.
inline constexpr int kTypeName = 24;
inline constexpr int kListItems = 24;
inline constexpr int kStringState = 32;
inline constexpr int kBytesData = 32;
inline constexpr int kTracebackNext = 16;
inline constexpr int kTracebackFrame = 24;
inline constexpr int kTracebackInstruction = 32;
inline constexpr int kExceptionArguments = 24;
inline constexpr int kTypeFlags = 168;
inline constexpr int kTypeDescriptorGet = 272;
inline constexpr int kTypeMro = 344;
}  // namespace python_offset

}  // namespace gputrace
