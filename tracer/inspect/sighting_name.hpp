// What the file is called in which `gputrace run` keeps a process's latest stacks, beside its trace.
#pragma once

#include "tracer/format/text.hpp"

namespace gputrace {

// Hidden, so that readers pass over it, and named after the trace's nonce, because the trace may be renamed.
inline FixedText<64> sighting_name(uint64_t nonce) {
  FixedText<64> name;
  return (name << ".gputrace-sighting-").append_digits(nonce, 16, 16);
}

inline FixedText<64> unfinished_sighting_name(uint64_t nonce) { return sighting_name(nonce) << ".new"; }

}  // namespace gputrace
