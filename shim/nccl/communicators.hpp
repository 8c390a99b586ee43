// Recorders that create and end communicators. Every member derives the same identity without communicating.
#pragma once

#include "shim/core/call.hpp"

namespace gputrace::shim {

using wire::CommunicatorState;

struct Communicator {
  wire::Communicator* record;  // In the trace, if there was room.
  const ncclComm_t* out;       // Where NCCL will store the handle, until it has.
  wire::Id id;
  uint32_t splits;
  uint32_t resizes;
  bool placed;  // Its rank, size and device are known or have been asked for.
};

// Null only if memory has run out. A handle that was made unseen gets an entry of its own.
Communicator* find_communicator(ncclComm_t handle);
// Asks NCCL for what the creating call did not say. The communicator must be ready for use.
void place_communicator(Communicator& communicator, ncclComm_t handle, const Entry& entry);
// Picks up handles that NCCL stored after the creating call returned.
void collect_handles();
void note_communicator_error(Communicator& communicator, int result);

struct Creation {
  Communicator* created = nullptr;
  void leave(Call& call) const;
};

struct InitRank {
  ncclComm_t* out;
  int size;
  const ncclUniqueId* id;
  int rank;
  Creation creation = {};
  void enter(Call& call);
  void leave(Call& call) const { creation.leave(call); }
};

struct InitAll {
  ncclComm_t* out;
  int count;
  const int* devices;
  Creation creations[wire::kMaxDevices] = {};
  void enter(Call& call);
  void leave(Call& call) const;
};

struct Split {
  ncclComm_t parent;
  int colour;
  int key;
  ncclComm_t* out;
  Creation creation = {};
  void enter(Call& call);
  void leave(Call& call) const { creation.leave(call); }
};

struct Shrink {
  ncclComm_t parent;
  const int* excluded;
  int count;
  ncclComm_t* out;
  Creation creation = {};
  void enter(Call& call);
  void leave(Call& call) const { creation.leave(call); }
};

struct Grow {
  ncclComm_t parent;
  int size;
  const ncclUniqueId* id;
  int rank;
  ncclComm_t* out;
  Creation creation = {};
  void enter(Call& call);
  void leave(Call& call) const { creation.leave(call); }
};

struct EndCommunicator {
  ncclComm_t handle;
  CommunicatorState state;  // kReady leaves it as it is.
  void enter(Call& call) const;
};

struct AsyncError {
  ncclComm_t handle;
  const ncclResult_t* out;
  bool wanted(int result) const;
  void leave(Call& call) const;
};

}  // namespace gputrace::shim
