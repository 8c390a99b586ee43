// The records of communicators. A job may make millions, so those of long-closed ones are used again.
#pragma once

#include "shim/base/vendor.hpp"
#include "shim/recording/session.hpp"

namespace gputrace::shim {

struct Communicator {
  wire::Communicator* record;        // In the trace, if there was room.
  wire::CommunicatorCounts* counts;  // The record's tail.
  const ncclComm_t* out;             // Where NCCL will store the handle, until it has.
  Communicator* next_closed;
  wire::Id id;
  uint32_t resizes;
  bool is_among_first;  // The first communicators identify the process's job and rank, so they are never reused.
  bool placed;          // Its rank, size and device are known or have been asked for.
  std::atomic<bool> was_awaited;  // Some ncclCommGetAsyncError has returned ncclInProgress.
  std::atomic<bool> in_progress;  // The latest ncclCommGetAsyncError returned ncclInProgress.
};

// Null if memory has run out.
Communicator* add_communicator(const wire::Communicator& record, const ncclComm_t* out);
// Call this once NCCL is done with the communicator.
void close_communicator(Communicator& communicator);

// Counts a send to the peer, or a receive from it, and returns the new count. Zero if there is no room to count it.
uint64_t count_transfer(Communicator& communicator, wire::Operation operation, int peer);
void set_transfer_count(Communicator& communicator, wire::Operation operation, int peer, uint64_t count);

}  // namespace gputrace::shim
