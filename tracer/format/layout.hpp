// The trace file's header and regions. docs/contributing/trace-format.md describes the whole format.
#pragma once

#include <cstddef>
#include <cstdint>

#include "tracer/values/memory_kind.hpp"

namespace gputrace::wire {

inline constexpr char kMagic[8] = {'G', 'P', 'U', 'T', 'R', 'A', 'C', 'E'};
inline constexpr uint32_t kVersion = 1;
inline constexpr uint32_t kHeaderSize = 4096;
inline constexpr uint64_t kLargestFile = 4ULL << 30;
inline constexpr int kMaxDevices = 64;
inline constexpr int kNoDevice = -1;

// A definition's offset in its region, in units of 8 bytes. Zero means none.
using Id = uint32_t;

// A definition that found its region full is in the collective ring instead, with a number from this range.
inline constexpr Id kFirstLateId = 1 << 30;
constexpr bool is_late(Id id) { return id / kFirstLateId == 1; }

constexpr size_t align8(size_t size) { return (size + 7) & ~size_t{7}; }

struct Region {
  uint64_t offset;
  uint64_t size;
};

enum RingIndex { kFailureRing, kCollectiveRing, kCallRing, kRingCount };

struct alignas(64) Ring {
  Region region;
  uint32_t chunk_size;
  uint32_t chunk_count;
  uint64_t tickets;  // Ticket t names chunk t % chunk_count.
  uint64_t overwritten_records;
  uint64_t overwritten_launches;
  uint64_t overwritten_until;  // No record that was overwritten began after this tick. Zero in older traces.
};

// Chunks go free -> owned by one thread -> free (still readable) -> owned again, which erases them.
struct Chunk {
  uint64_t generation;  // The owner's ticket plus one; zero while it is being erased.
  uint32_t owned;
  uint32_t used;  // Bytes of committed records after this header.
  uint32_t records;
  uint16_t launches;
  uint16_t serial;  // Counts its thread's chunks in this ring, so that a missing one shows. Zero in older traces.
};

// Wraps to 2, so that the serial 1 always marks a thread's first chunk.
constexpr uint16_t serial_after(uint16_t serial) { return serial == UINT16_MAX ? 2 : serial + 1; }

enum class Ending : uint32_t { kNone, kExited, kAborted };

// What could not be recorded, each with a counter in the header.
enum Drop {
  kDropDefinition,
  kDropStack,
  kDropAllocation,
  kDropEvent,
  kDropHandle,
  kDropCaptured,
  kDropFirstFailure,
  kDropCommunicator,
  kDropKinds
};

enum HeaderFlags : uint32_t {
  kLockedWhileLive = 1,         // The writer holds flock() on the file for as long as it lives.
  kUsedGpu = 2,                 // It called CUDA or NCCL.
  kForkedAfterInit = 4,         // A child forked from a process that had initialised CUDA.
  kUnknownPython = 8,           // An interpreter is present, but its frames cannot be read.
  kUncaughtFailure = 16,        // Also set in the failure ring; here it spares retention from reading that.
  kSkippedExceptions = 32,      // Handled exceptions came too fast to record them all.
  kUnlistedGpus = 64,           // CUDA or NVML counted more than kMaxDevices.
  kOnlyProbed = 128,            // So far its calls only asked questions.
  kRemovedOthers = 256,         // To make room, it removed traces of its run's ended processes.
  kShrunk = 512,                // There was no room for a trace as large as GPUTRACE_BUFFER.
  kReusedCommunicators = 1024,  // Records of long-closed communicators now describe newer ones.
  kNvmlSwitchedOff = 2048,
  kCountsCaughtExceptions = 4096,
  kIsWrapper = 8192,     // It is `gputrace run` itself.
  kIsShortened = 16384,  // Set by a reader: only the ends of its rings were read.
  // Not every stream's kind was recorded, so a StreamKind may describe an earlier stream with the same handle.
  kLacksStreamKinds = 32768,
};

struct Identity {
  char run_id[96];
  char host[72];
  char boot_id[40];
  uint64_t pid_namespace;
  uint64_t process_start;  // In the kernel's clock ticks since boot.
  uint64_t nonce;
  uint64_t rendezvous;          // Hash of the rendezvous address and world size; zero if unknown.
  uint64_t first_communicator;  // Joins processes that share no run id.
  int64_t run_started_ns;
  int32_t pid;
  int32_t parent_pid;
  int32_t rank;  // This and the next two are -1 if unknown.
  int32_t local_rank;
  int32_t world_size;
  int32_t attempt;
};

// Wall time in ns = origin_ns + (ticks - origin_ticks) * ns_per_tick.
struct Clock {
  uint64_t origin_ticks;
  int64_t origin_ns;
  double ns_per_tick;
  int64_t last_seen_ns;
};

struct Header {
  char magic[8];
  uint32_t version;
  uint32_t flags;
  uint64_t file_size;
  Identity identity;
  Clock clock;
  Ending ending;
  int32_t exit_code;
  Region definitions;
  Region allocations;
  uint32_t definitions_used;
  uint32_t allocation_slots_used;
  uint64_t dropped[8];
  Ring rings[kRingCount];
  // Only in a pack: when it was made, the tick from which no call is missing, and the Liveness of the writer.
  int64_t packed_ns;
  uint64_t packed_complete_since;
  uint32_t packed_liveness;
  uint32_t packed_on_own_host;
  uint64_t job_array;  // Equal for all tasks of a scheduler's job array; otherwise zero.
  // The ChunkOwners. Zero in older traces and in packs; kTooManyOwners once that has been too small.
  Id chunk_owners;
};
inline constexpr Id kTooManyOwners = UINT32_MAX;
static_assert(sizeof(Header) == 704 && sizeof(Chunk) == 24 && kDropKinds <= 8);

constexpr bool ended_well(const Header& header) {
  return header.ending == Ending::kExited && header.exit_code == 0 && (header.flags & kUncaughtFailure) == 0;
}

// Otherwise the file is a small one, which ends inside the definitions.
constexpr bool did_gpu_work(const Header& header) { return (header.flags & (kUsedGpu | kOnlyProbed)) == kUsedGpu; }

using gputrace::is_owned_device_memory;
using gputrace::Memory;

// Where a call was made. Each is the innermost frame of a stack.
struct Site {
  Id native;
  Id python;
};

// One slot of the table of live allocations.
struct Allocation {
  uint64_t address;  // Zero in a free slot; written last.
  uint64_t size;
  uint64_t ticks;
  uint64_t granted;  // One bit for each device that was given access.
  Site site;
  int16_t device;
  Memory kind;
  uint8_t reserved[5];
};
static_assert(sizeof(Allocation) == 48);

}  // namespace gputrace::wire
