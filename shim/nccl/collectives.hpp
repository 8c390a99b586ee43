// Recorders for collectives, sends, receives and groups.
#pragma once

#include "shim/nccl/communicators.hpp"

namespace gputrace::shim {

using wire::Operation;
inline constexpr int kNoRoot = -1;

// Gives an operation that runs its place in the communicator's order.
void assign_sequence(Communicator& communicator, wire::Collective& operation);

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
