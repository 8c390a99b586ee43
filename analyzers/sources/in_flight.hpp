// What a replay leaves over, and how that becomes the model's batches and waits.
#pragma once

#include "analyzers/sources/stream_order.hpp"

namespace gputrace {

// An operation that was given to NCCL.
struct Queued {
  const Event* event;
  Member* member;
  size_t stream;
  const Event* issued_by = nullptr;  // Its own call, or its group's end. Null while the group is open.
  std::shared_ptr<const Horizon> after;
  bool enqueued = false;
  bool released = false;  // Its communicator was aborted, and the process went on.

  uint64_t ticks() const { return issued_by != nullptr ? issued_by->begin : UINT64_MAX; }
};

struct OpenWait {
  Wait wait;
  Horizon horizon;                 // The work that it waits for,
  const Event* issuing = nullptr;  // or the NCCL call whose operations it is to put on their streams.
  bool order_is_unknown = false;   // It may wait for any work on its GPU.
  bool through_legacy = false;     // It is on the legacy stream, so it may wait for streams of unknown kind.
  int64_t held_up_until_ns = 0;    // The last time that a part of its work, which has finished since, was unfinished.
};

// `waits` are known to be open; their batches and kernels are filled in here.
void add_work_in_flight(const Trace& trace, const StreamOrder& order, const std::vector<Queued>& queue,
                        std::vector<OpenWait> waits, size_t most_batches, Process& process);

}  // namespace gputrace
