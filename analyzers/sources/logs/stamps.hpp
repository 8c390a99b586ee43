// The times that logs give.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

namespace gputrace {

struct Stamp {
  int64_t time_ns;  // A time without a zone is taken as local time.
  size_t length;    // Of its text.
};

// Of "2026-01-02 03:04:05.678+01:00", "E0102 03:04:05", "Jan  2 03:04:05" or "Fri Jan  2 03:04:05 2026" at the start of
// the text. A missing year is the one that puts it shortly before `written_ns`.
std::optional<Stamp> stamp_at_start(std::string_view text, int64_t written_ns);
// The first timestamp near the start of the line.
std::optional<Stamp> find_stamp(std::string_view line, int64_t written_ns);

}  // namespace gputrace
