// Recorders for collectives, sends, receives and groups.
#pragma once

#include "shim/cuda/streams.hpp"
#include "shim/nccl/communicators.hpp"

namespace gputrace::shim {

using wire::Operation;
inline constexpr int kNoRoot = -1;

// Gives the operation its sequence number on the communicator.
void assign_sequence(Communicator& communicator, wire::Collective& operation);

// NCCL makes the communicator's device current, so the default stream is that device's.
inline int16_t device_of_nccl_stream(const Communicator& communicator, uint64_t stream) {
  return stream <= wire::kPerThreadStream ? communicator.record->device : device_of_handle(stream);
}

struct Collective {
  Operation operation;
  const void* input;
  const void* output;
  size_t count;
  ncclDataType_t type;
  ncclComm_t handle;
  Word stream;
  int root = kNoRoot;
  ncclRedOp_t reduction = ncclSum;

  Communicator* communicator = nullptr;
  uint64_t digest_before = 0;
  void enter(Call& call);
  void leave(Call& call) const;
};

struct GroupStart {
  static void enter(Call& call);
};

struct GroupEnd {
  bool discards = false;
  static void enter(Call& call);
  void leave(Call& call) const;
};

}  // namespace gputrace::shim
