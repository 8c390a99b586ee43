// Finds trace files and packs, and sorts their processes into runs.
#pragma once

#include <map>

#include "tracer/reader/attempts.hpp"
#include "tracer/reader/trace.hpp"

namespace gputrace {

// One process's trace, not yet read.
struct Source {
  std::string path;
  wire::Header header;
  uint64_t pack_offset = 0;  // Of the compressed trace; zero in a plain file.
  uint64_t pack_size = 0;
  bool named = false;                 // The user gave this file itself, not its folder or a sibling.
  std::function<Trace(Tail)> make{};  // Set if the trace is not just what the file holds.
  AttemptRange attempts{};            // Not `header.identity.attempt`, which is only what a variable said.

  Trace read(Tail tail = {}) const;
  // Cheaper than read(): the events and allocations may be left out.
  Trace read_definitions() const;
  // Now, or when it was packed.
  Liveness liveness() const;
};

struct Run {
  std::string id;
  int64_t started_ns;
  std::vector<Source> sources;

  std::vector<int> attempts() const;
};

struct Catalogue {
  std::vector<Run> runs;                // Newest first.
  std::vector<std::string> unreadable;  // Why, for each file that looks like a trace but cannot be used.
};

// Whether a folder's subfolders count only while nothing has been found above them.
enum class Search { kNearest, kEverywhere };

// A named file brings in its siblings. Throws InputError if a named path is unusable, or there is no trace at all.
Catalogue find_traces(const std::vector<std::string>& paths, Search search = Search::kNearest);

}  // namespace gputrace
