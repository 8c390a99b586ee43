// The GPUTRACE_* variables.
#pragma once

#include <sys/types.h>

#include "tracer/inspect/small_file.hpp"

namespace gputrace {

struct Settings {
  uint64_t buffer_bytes = 32 << 20;
  uint64_t limit_bytes = 2ULL << 30;  // For one run on one host.
  unsigned earlier_runs_kept = 3;
  bool uses_nvml = true;
  mode_t file_mode = 0600;
  FixedText<256> complaint;  // About values that were replaced by their defaults.
};

// A variable's value, without the spaces, quotes and carriage return that a file of variables may leave around it.
std::string_view setting(std::string_view name);
// 1, true, yes or on, and their opposites, in any case.
std::optional<bool> parse_switch(std::string_view text);

Settings read_settings();
bool recording_disabled();

// GPUTRACE_OUTPUT, made absolute against `directory` or the home folder, with its placeholders still in it.
PathText output_pattern(std::string_view directory);

}  // namespace gputrace
