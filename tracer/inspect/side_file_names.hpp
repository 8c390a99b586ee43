// The names of the files, beside a process's trace, in which `gputrace run` keeps what it saw of that process.
#pragma once

#include "tracer/format/text.hpp"

namespace gputrace {

inline constexpr std::string_view kSightingFile = "sighting", kSamplesFile = "samples";

// Hidden, so that readers pass over it, and named after the trace's nonce, because the trace may be renamed.
inline FixedText<64> side_file_name(std::string_view kind, uint64_t nonce) {
  FixedText<64> name;
  return (name << ".gputrace-" << kind << '-').append_digits(nonce, 16, 16);
}

inline FixedText<64> unfinished_side_file_name(std::string_view kind, uint64_t nonce) {
  return side_file_name(kind, nonce) << ".new";
}

}  // namespace gputrace
