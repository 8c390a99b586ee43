// The hash behind identities and digests. Its values are part of the format.
#pragma once

#include <cstdint>
#include <string_view>

namespace gputrace {

constexpr uint64_t mix(uint64_t state, uint64_t value) {
  state = (state + 0x9e3779b97f4a7c15ULL) * 0xff51afd7ed558ccdULL ^ value;
  state = (state ^ state >> 32) * 0xbf58476d1ce4e5b9ULL;
  return state ^ state >> 29;
}

constexpr uint64_t hash_text(std::string_view text, uint64_t state = 0) {
  uint64_t word = 0;
  for (size_t i = 0; i < text.size(); ++i) {
    word = word << 8 | static_cast<uint8_t>(text[i]);
    if (i % 8 == 7) state = mix(state, word);
  }
  return mix(mix(state, word), text.size());
}

}  // namespace gputrace
