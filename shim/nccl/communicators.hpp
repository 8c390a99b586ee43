// Recorders that create and end communicators. Every member derives the same identity without communicating.
#pragma once

#include "shim/call/call.hpp"
#include "shim/nccl/communicator_records.hpp"

namespace gputrace::shim {

using wire::CommunicatorState;

// Null only if memory has run out. A handle whose creation the shim did not see gets a new entry.
Communicator* find_communicator(ncclComm_t handle);
// Null for a handle that is not known yet, or no longer.
Communicator* known_communicator(ncclComm_t handle);
// Asks NCCL for what the creating call did not say. The communicator must be ready for use.
void place_communicator(Communicator& communicator, ncclComm_t handle, const Entry& entry);
// Picks up handles that NCCL stored after the creating call returned.
void collect_handles();
bool awaits_handles();
void note_communicator_error(Communicator& communicator, int result);

// NCCL turned the call down before it did anything.
inline bool was_refused(const Call& call) {
  return call.result == nccl_result::kInvalidArgument || call.result == nccl_result::kInvalidUsage;
}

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
  Communicator* ended = nullptr;
  void enter(Call& call);
  void leave(Call& call) const;
};

// The handle stays valid: a revoked communicator can still be split, shrunk and destroyed.
struct Revoke {
  ncclComm_t handle;
  Communicator* communicator = nullptr;
  CommunicatorState state_before = {};
  void enter(Call& call);
  void leave(Call& call) const;
};

}  // namespace gputrace::shim
