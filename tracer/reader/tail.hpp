// Which chunks hold the end of a trace. Most verdicts need no more, and a job of thousands of ranks has time for no
// more.
#pragma once

#include <algorithm>
#include <functional>
#include <span>
#include <vector>

#include "tracer/format/ring_ends.hpp"

namespace gputrace {

// Copies bytes of a trace file, and returns how many there were.
using ReadAt = std::function<size_t(uint64_t offset, std::span<char> into)>;

// About how many of the newest events to read. Each thread's last ones are read too, however old.
struct Tail {
  static constexpr size_t kAll = SIZE_MAX;

  size_t calls = kAll;
  size_t collectives = kAll;

  bool is_whole() const { return calls == kAll && collectives == kAll; }
};

// How much of the region's first `wanted` bytes the file really has.
inline uint64_t available(const wire::Region& region, uint64_t wanted, uint64_t length) {
  return region.offset >= length ? 0 : std::min({wanted, region.size, length - region.offset});
}

inline uint64_t bytes_in_use(const wire::Ring& ring) {
  return std::min<uint64_t>(ring.tickets, ring.chunk_count) * ring.chunk_size;
}

struct RingEnd {
  std::vector<uint64_t> chunks;  // Their indices, ascending.
  uint64_t first_ticket = 0;     // No chunk from this one on is left out. Zero if the ring is read whole.
  std::vector<wire::ChunkOwner> owners;
};

// `chunks_present` is how many the file has room for. A trace that does not list its chunks' owners is read whole.
RingEnd find_ring_end(const ReadAt& read, const wire::Header& header, wire::RingIndex index, uint64_t chunks_present,
                      Tail tail);

// Reads those chunks, one after the other. What the file lacks is zeros.
void gather_chunks(const ReadAt& read, const wire::Ring& ring, std::span<const uint64_t> chunks, std::span<char> into);

}  // namespace gputrace
