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
  bool is_among_first;            // These say which job and rank the process is, so they stay.
  bool placed;                    // Its rank, size and device are known or have been asked for.
  std::atomic<bool> was_awaited;  // Some poll has found it in progress.
  std::atomic<bool> in_progress;  // The latest did.
};

// Null if memory has run out.
Communicator* add_communicator(const wire::Communicator& record, const ncclComm_t* out);
// Once NCCL is done with it.
void close_communicator(Communicator& communicator);

// Of the sends to one peer, or the receives from it. Zero if there is no room to count them.
uint64_t count_transfer(Communicator& communicator, wire::Operation operation, int peer);
void set_transfer_count(Communicator& communicator, wire::Operation operation, int peer, uint64_t count);

}  // namespace gputrace::shim
