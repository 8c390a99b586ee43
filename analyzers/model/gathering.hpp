// Something that several processes must do together, and that at least one of them has begun.
#pragma once

#include "analyzers/model/process.hpp"

namespace gputrace {

struct Waiter {
  const Process* process;
  const Wait* wait;
  int64_t waited_ns;
};

struct Gathering {
  enum class Kind {
    kCollective,
    kTransfer,
    kCreation,
    kMeeting,
    kTeardown,
    // For the kinds below, the evidence does not say who takes part.
    kHost,        // Gloo or the store.
    kPeerKernel,  // A kernel that spins until its counterparts on other GPUs have started.
    kUnseen,      // Something in NCCL that the evidence does not show.
  };
  // One process's part in it.
  struct Party {
    const Process* process;
    const Member* member = nullptr;
    const Operation* operation = nullptr;
    const Batch* batch = nullptr;
    const Work* kernel = nullptr;
    Site site;
  };

  Kind kind;
  const Communicator* communicator = nullptr;
  std::vector<Party> parties;  // Those who have begun it, and were not seen to finish.
  Processes absent;            // Those who have not begun it. If its members are unknown, those who may be members.
  bool absent_are_certain = true;
  std::vector<int> untraced;    // Members of the communicator of whom there is no evidence, by their rank in it.
  std::vector<Waiter> waiters;  // The threads whose waits are held up by this first.
};

}  // namespace gputrace
