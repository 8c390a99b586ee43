// Where the threads of a quiet process are, and whether it is idle. A wait in Gloo, in the store or in a data loader
// makes no call that the shim could record, so it is read from outside.
#pragma once

#include <mutex>

#include "tools/watch/saved_sighting.hpp"
#include "tracer/reader/trace.hpp"

namespace gputrace {

// Looking at a process costs far more than reading the end of its trace. One who reads every second keeps the last
// look at each process here, and renews a few at each reading.
struct SightingCache {
  static constexpr int kLooksInOneReading = 4;

  struct Look {
    int64_t taken_ns = 0;
    std::optional<SightedProcess> seen;
  };

  std::mutex mutex;
  std::map<uint64_t, Look> by_nonce;
  int looks_left = 0;
};

// Appends ThreadStacks and a SightedProcess: those that `gputrace run` saved, or for a live process on this host that
// has long been quiet, those of two quick looks. Does nothing if the process has got further since, to a pack, or to a
// trace that has ThreadStacks already. Several threads may call it at once.
// Without a cache, also appends the samples of its pauses.
// `path` is where the trace was found. A spool file's `trace.path` is on a network that may have stalled.
void add_sighting(Trace& trace, const std::string& path, SightingCache* cache = nullptr);

}  // namespace gputrace
