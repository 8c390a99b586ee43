// Ends `gputrace run` with its job's status, and lets a signal cut the last report short.
#pragma once

#include <chrono>
#include <csignal>
#include <thread>

namespace gputrace {

bool asks_to_end(int signal);

// Stops or ends this process, whatever its mask and dispositions are.
void take_default_action(int signal);

// Dies of the signal that ended the job, if one did. Otherwise returns the exit status to give.
int leave_like(int wait_status);

// While this object lives, a terminating signal such as SIGTERM ends this process with the job's status, and Ctrl-Z
// suspends it.
class Interruptible {
 public:
  // The terminal's signals act at once, and others after `grace`: a launcher signals all ranks once one has failed, and
  // the report is then wanted most. The signals must be blocked in all threads.
  Interruptible(int wait_status, std::chrono::seconds grace);

 private:
  std::jthread thread_;
};

}  // namespace gputrace
