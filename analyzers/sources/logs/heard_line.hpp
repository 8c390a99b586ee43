// One line of a log, as it is passed to the readers for NCCL, the watchdog, launchers and the kernel.
#pragma once

#include "analyzers/sources/logs/log.hpp"
#include "analyzers/sources/logs/wordings.hpp"

namespace gputrace {

struct HeardLine {
  Logs& logs;
  LogFile& file;
  Stream& stream;
  uint64_t number;
  std::string_view whole;
  Prefixed parts;

  // The voice that the line's prefixes name, or that of the given speaker. It is created if it is new.
  Voice& voice() const { return voice_of(parts.speaker); }
  Voice& voice_of(const SpeakerOf<std::string_view>& speaker) const;
  // Returns a copy of the line that can be cited, and records its timestamp.
  Said said() const;
};

// Adds an item, and drops the oldest once there are `most`.
template <class Items, class Item>
Item& keep_latest(Logs& logs, Items& items, Item item, size_t most, size_t bytes) {
  if (items.size() == most)
    items.erase(items.begin());
  else
    logs.keep(sizeof item + bytes);
  return items.emplace_back(std::move(item));
}

// Each returns whether it handles this kind of match, and the line really is what the match suggests.
bool read_watchdog_line(const HeardLine& line, const Match& match);
bool read_launcher_line(const HeardLine& line, const Match& match);
bool read_nccl_line(const HeardLine& line, const Match& match);
bool read_kernel_line(const HeardLine& line, const Match& match);

// Adds a line to the stack that a watchdog has announced, if it is one. Such lines have no rank's prefix.
bool read_watchdog_frame(const HeardLine& line);

}  // namespace gputrace
