// Tells a crash of `gputrace run`, which the job must survive, from a SIGSEGV or the like that was sent for the job.
#pragma once

#include <atomic>

#include "tools/run/signal_inbox.hpp"

namespace gputrace {

// The kernel runs no handler for a fault whose signal is blocked, so these signals cannot go through the SignalInbox.
class CrashNotice {
 public:
  // Sets `has_crashed` before the process dies of a fault. Make it after the SignalInbox and before any other thread.
  explicit CrashNotice(std::atomic<bool>& has_crashed);

  int descriptor() const { return reader_; }
  // The next such signal that another process has sent. Never waits.
  std::optional<Arrival> take() const;

 private:
  int reader_ = -1;
};

}  // namespace gputrace
