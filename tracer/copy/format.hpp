// What a trace holds after its Header when it is written on node-local storage (a spool file) and copied from there.
#pragma once

#include <cstring>

#include "tracer/format/hash.hpp"
#include "tracer/format/layout.hpp"

namespace gputrace::wire {

inline constexpr uint64_t kCopyMagic = 0x59504f4354555047;   // GPUTCOPY
inline constexpr uint64_t kSpoolMagic = 0x4c4f505354555047;  // GPUTSPOL

// The start of a copy. Another host may see any mix of old and new bytes, so this and each chunk have a checksum.
struct CopyHeader {
  Header header;
  uint64_t magic;
  int64_t copied_ns;     // By the writer's clock. Renewed even if nothing else has changed.
  uint64_t writer_gone;  // One once the writer has ended, in whatever way.
  struct {
    uint64_t floor;  // Chunks up to this generation are out of date, unless they are owned.
    uint64_t records;
    uint64_t launches;  // These two count all that was ever written.
  } rings[kRingCount];
  uint64_t checksum;
};

// Only in a spool file: how the writer and its copier talk.
struct SpoolNote {
  uint64_t magic;
  uint32_t exit_asked;     // The writer is about to end, and waits on `exit_answered`. Both are futexes.
  uint32_t exit_answered;  // The copier has done what it could.
  int32_t error;           // The errno of the latest attempt to copy.
  uint32_t published;      // A copy has been made, so if there is none now, somebody removed it.
  uint32_t file_mode;
  uint32_t earlier_runs_kept;
  char destination[1024];  // GPUTRACE_OUTPUT, absolute and without placeholders.
  uint64_t limit_bytes;
};
inline constexpr size_t kSpoolNoteOffset = 1024;
static_assert(sizeof(CopyHeader) <= kSpoolNoteOffset && kSpoolNoteOffset + sizeof(SpoolNote) <= kHeaderSize);

inline uint64_t hash_words(const void* start, size_t size, uint64_t state = 0) {
  for (size_t offset = 0; offset + 8 <= size; offset += 8) {
    uint64_t word = 0;
    memcpy(&word, static_cast<const char*>(start) + offset, sizeof word);
    state = mix(state, word);
  }
  return state;
}

inline uint64_t checksum_of(const CopyHeader& copy) { return hash_words(&copy, offsetof(CopyHeader, checksum)); }

// The value of a copied chunk's `owned`: the original's lowest bit, and above it a checksum. `chunk.used` must lie
// within the chunk.
inline uint32_t sealed_owner(const Chunk& chunk) {
  Chunk head = chunk;
  head.owned &= 1;
  return static_cast<uint32_t>(hash_words(&chunk + 1, chunk.used, hash_words(&head, sizeof head)) << 1 | head.owned);
}

}  // namespace gputrace::wire
