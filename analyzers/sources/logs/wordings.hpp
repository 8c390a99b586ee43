// Finds the knowledge tables' wordings in a line.
#pragma once

#include <array>
#include <optional>

#include "analyzers/knowledge/log_lines.hpp"

namespace gputrace {

struct Match {
  LogLine kind{};
  size_t start = 0;
  bool is_whole = true;  // Otherwise the line ends within a long wording, as when it was wrapped.

  // Empty, or nothing, if the wording has no such part.
  std::string_view text(std::string_view name) const;
  std::optional<int64_t> number(std::string_view name) const;
  // Clamped to what the caller can hold.
  int small_number(std::string_view name, int otherwise = -1) const;

  std::array<std::pair<std::string_view, std::string_view>, 10> parts{};
  size_t part_count = 0;
};

// The first of log_wordings() that starts at `from` or later.
std::optional<Match> next_match(std::string_view line, size_t from = 0);
// The first match of this wording in the line.
std::optional<Match> find_wording(std::string_view wording, std::string_view line);

}  // namespace gputrace
