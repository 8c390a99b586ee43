#include "tracer/inspect/python_lines.hpp"

#include <cstdint>

#include "tracer/format/text.hpp"

namespace gputrace {
namespace {

// Pairs of steps, in bytes and in lines. In 3.9 a line starts after its step in bytes; in 3.10 it spans it.
int line_from_pairs(int minor, std::string_view table, int64_t line, int offset) {
  constexpr int8_t kNoLine = -128;
  int64_t address = 0;
  for (size_t i = 0; i + 1 < table.size() && address <= offset; i += 2) {
    address += static_cast<uint8_t>(table[i]);
    const auto step = static_cast<int8_t>(table[i + 1]);
    if (minor == 9 ? address <= offset : step != kNoLine) line += step;
  }
  return static_cast<int>(line);
}

int64_t signed_varint(std::string_view bytes) {
  int64_t value = 0;
  for (size_t i = 0; i < bytes.size() && i < 5; ++i) {
    value |= static_cast<int64_t>(bytes[i] & 63) << 6 * i;
    if ((bytes[i] & 64) == 0) break;
  }
  return (value & 1) != 0 ? -(value >> 1) : value >> 1;
}

// Only the first byte of an entry has its top bit set. It holds the entry's form and how many instructions it spans.
int line_from_locations(std::string_view table, int64_t line, int offset) {
  constexpr int kFirstOneLineForm = 10, kNoColumnsForm = 13, kLongForm = 14;
  int64_t address = 0;
  for (size_t i = 0; i < table.size() && address <= offset; ++i) {
    if ((table[i] & 128) == 0) continue;
    const int form = table[i] >> 3 & 15;
    address += 2 * ((table[i] & 7) + 1);
    if (form == kNoColumnsForm || form == kLongForm)
      line += signed_varint(slice(table, i + 1));
    else if (form >= kFirstOneLineForm && form < kNoColumnsForm)
      line += form - kFirstOneLineForm;
  }
  return static_cast<int>(line);
}

}  // namespace

int python_line(int minor, std::string_view table, int first_line, int offset) {
  return minor <= 10 ? line_from_pairs(minor, table, first_line, offset)
                     : line_from_locations(table, first_line, offset);
}

}  // namespace gputrace
