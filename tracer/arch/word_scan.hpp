// Finds the words of a parameter block that fall in an address range.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <cstring>

namespace gputrace {

// Below this, vectors do not pay.
inline constexpr size_t kFewWords = 16;

// Bit i is set if word i lies in [lowest, lowest + extent). At most 64 words, at any alignment.
uint64_t words_in_range(const char* words, size_t count, uint64_t lowest, uint64_t extent);
inline uint64_t words_in_range_portable(const char* words, size_t count, uint64_t lowest, uint64_t extent) {
  uint64_t hits = 0;
  for (size_t index = 0; index < count; ++index) {
    uint64_t value = 0;
    memcpy(&value, words + index * 8, sizeof value);
    hits |= uint64_t{value - lowest < extent} << index;
  }
  return hits;
}

// Until visit(index, value) returns false.
template <class Visit>
[[gnu::always_inline]] inline void for_each_word_in_range(const void* block, size_t count, uint64_t lowest,
                                                          uint64_t extent, Visit visit) {
  const char* words = static_cast<const char*>(block);
  const auto word_at = [&](size_t index) {
    uint64_t value = 0;
    memcpy(&value, words + index * 8, sizeof value);
    return value;
  };
  if (count < kFewWords) {
    for (size_t index = 0; index < count; ++index) {
      if (word_at(index) - lowest < extent && !visit(index, word_at(index))) return;
    }
    return;
  }
  for (size_t first = 0; first < count; first += 64) {
    uint64_t hits = words_in_range(words + first * 8, std::min<size_t>(count - first, 64), lowest, extent);
    for (; hits != 0; hits &= hits - 1) {
      const size_t index = first + std::countr_zero(hits);
      if (!visit(index, word_at(index))) return;
    }
  }
}

}  // namespace gputrace
