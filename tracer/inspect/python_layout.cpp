#include "tracer/inspect/python_layout.hpp"

#include <algorithm>
#include <cstring>

namespace gputrace {
namespace {

// These versions publish no offsets. tests/programs/python_offsets.c prints each row from the headers.
// clang-format off
constexpr PythonLayout kUnpublishedLayouts[] = {
    {9, 24, 0, 24, 32, 104, 48, 360, 0, 0, 72, 104, 112, 64, 40, 120, 48, 72, 24, 144, 8, 24, 32, 40, 8, 8, 176},
    {10, 24, 0, 24, 32, 96, 48, 352, 0, 0, 72, 104, 112, 64, 40, 120, 48, 72, 24, 144, 8, 24, 32, 40, 8, 8, 176},
    {11, 56, 8, 48, 32, 56, 8, 72, 24, 184, 96, 112, 120, 32, 72, 136, 48, 72, 24, 120, 0, 8, 40, 48, 16, 8, 152},
    {12, 56, 0, 8, 0, 56, 24, 72, 24, 192, 96, 112, 120, 32, 68, 136, 40, 56, 24, 104, 0, 8, 40, 48, 72, 8, 136},
};
// clang-format on

// The published table has a section for each structure. Sections grow between versions, so these words move.
struct Sections {
  int minor;
  size_t thread;
  size_t thread_handle;
  size_t frame;
  size_t code;
  size_t object;
  size_t tuple;
  size_t string;
  size_t thread_exception;  // Zero if it is not published.
};

constexpr Sections kSections[] = {
    {13, 19, 24, 28, 34, 44, 50, 67, 0},
    {14, 22, 27, 31, 39, 50, 56, 77, 0},
    {15, 22, 30, 39, 47, 58, 68, 89, 36},
};

std::optional<PythonLayout> published_layout(const Sections& at, std::span<const uint64_t> words) {
  constexpr size_t kIsFreeThreaded = 2, kNewestInterpreter = 5, kInterpreterThreads = 9;
  constexpr uint16_t kFreeThreadedGrowth = 16, kWord = 8;
  const auto offset = [&](size_t index, int plus = 0) { return static_cast<uint16_t>(words[index] + plus); };
  const uint16_t growth = words[kIsFreeThreaded] != 0 ? kFreeThreadedGrowth : 0;
  const auto after_header = [&](int plain) { return static_cast<uint16_t>(plain + growth); };

  // Reject a build that traces references, which has another object header, and a table whose layout has changed.
  if (memcmp(words.data(), "xdebugpy", kWord) != 0 || words[at.object + 1] != after_header(python_offset::kType) ||
      words[at.string + 1] != after_header(python_offset::kStringState))
    return std::nullopt;

  // What is not published lies beside something that is, or at a fixed distance from its object's header.
  PythonLayout layout{
      .minor = at.minor,
      .thread_frame = offset(at.thread + 4),
      .frame_previous = offset(at.frame + 1),
      .frame_code = offset(at.frame + 2),
      .frame_instruction = offset(at.frame + 3),
      .frame_globals = offset(at.frame + 1, 2 * kWord),
      .frame_locals = offset(at.frame + 4),
      .frame_object_data = after_header(24),
      .code_instructions = offset(at.code + 9),
      .code_local_names = offset(at.code + 7),
      .code_file = offset(at.code + 1),
      .code_name = offset(at.code + 2),
      .code_global_names = after_header(32),
      .code_first_line = offset(at.code + 5),
      .code_line_table = offset(at.code + 4),
      .ascii_data = offset(at.string + 3),
      .compact_data = offset(at.string + 3, 2 * kWord),
      .tuple_items = offset(at.tuple + 1),
      .thread_handling = at.thread_exception != 0 ? offset(at.thread_exception, kWord) : offset(at.thread + 4, 48),
      .handling_previous = kWord,
      .exception_traceback = after_header(40),
      .runtime_interpreter = offset(kNewestInterpreter, kWord),
      .interpreter_threads = offset(kInterpreterThreads),
      .thread_next = offset(at.thread + 2),
      .thread_handle = offset(at.thread_handle),
      .header_growth = growth};
  if (layout.is_free_threaded() && at.minor >= 14) {
    layout.string_kind_bit = 8;
    layout.frame_copy_index = offset(at.frame + 7);
    layout.code_copies = offset(at.code + 10);
  }
  return layout;
}

}  // namespace

std::optional<PythonLayout> python_layout(int minor, std::span<const uint64_t, kPublishedWords> published) {
  for (const PythonLayout& layout : kUnpublishedLayouts) {
    if (layout.minor == minor) return layout;
  }
  for (const Sections& sections : kSections) {
    if (sections.minor == minor) return published_layout(sections, published);
  }
  return std::nullopt;
}

}  // namespace gputrace
