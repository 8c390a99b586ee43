// Who waits for whom.
#pragma once

#include "analyzers/model/job.hpp"

namespace gputrace {

// Some members have made a call that others have not, and are known to be waiting on it.
struct Wait {
  struct Waiter {
    const Member* member;
    wire::Site site;
    bool blocks_host;
  };

  const Communicator* communicator;
  const Operation* operation;  // A waiter's; null if they wait for the communicator's creation.
  std::vector<Waiter> waiters;
  std::vector<const Process*> absent;
  int64_t waited_ns = 0;
  bool timed_out = false;
};

// How long the process is known to have waited since then.
int64_t time_waited(const Job& job, const Process& process, int64_t since_ns);

// A wait that short may be an accident of when the traces were read, or the job stopped.
inline constexpr int64_t kLongWait = 5 * kSecond;

// Only waits that are long, or that ended in a timeout, or whose absentee is gone.
std::vector<Wait> find_waits(const Job& job);

const Unfinished* unfinished_of(const Member& member, const Operation& operation);

// It ended by itself, and not because it waited or was told to.
bool ended_by_itself(const Process& process);

}  // namespace gputrace
