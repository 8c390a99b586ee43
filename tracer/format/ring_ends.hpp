// Definitions that allow a reader to read only the ends of the rings.
#pragma once

#include "tracer/format/definitions.hpp"

namespace gputrace::wire {

// One thread's place in one ring. A thread that is blocked or idle may own a chunk far behind the ring's newest.
struct ChunkOwner {
  uint32_t is_taken;
  uint32_t chunk;     // Its index plus one; zero for none.
  uint32_t previous;  // Likewise the one that the thread had before.
  uint32_t reserved;
  uint64_t records;  // In all chunks that this slot's threads have left, as are the launches.
  uint64_t launches;
};

// Tail: kOwnersOfEachRing slots for the collective ring, and then as many for the call ring.
struct ChunkOwners : Typed<Type::kChunkOwners> {};
inline constexpr size_t kOwnersOfEachRing = 64;

// Whether a stream synchronises with the legacy stream. The event of its creation is soon overwritten.
struct StreamKind : Typed<Type::kStreamKind> {
  uint64_t stream;
  int32_t device;
  uint32_t is_blocking;
};

}  // namespace gputrace::wire
