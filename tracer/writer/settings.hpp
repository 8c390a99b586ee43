// The GPUTRACE_* variables.
#pragma once

#include <sys/types.h>

#include "tracer/inspect/small_file.hpp"

namespace gputrace {

struct Settings {
  uint64_t buffer_bytes = 32 << 20;
  unsigned earlier_runs_kept = 3;
  mode_t file_mode = 0600;
  FixedText<256> complaint;  // About values that were replaced by their defaults.
};

Settings read_settings();
bool recording_disabled();

// GPUTRACE_OUTPUT, made absolute against `directory`, with its placeholders still in it.
PathText output_pattern(std::string_view directory);

}  // namespace gputrace
