// Passes on to the job the signals that it would have received without the wrapper, but did not receive directly.
//
// The job stays in the wrapper's process group, so that terminals, pipelines and schedulers treat it as usual. It
// therefore receives directly whatever is sent to the group or to every process. The relay holds each of the wrapper's
// signals for a moment, and passes it on only if no Witness received it too.
#pragma once

#include <array>
#include <deque>

#include "tools/run/crash_notice.hpp"
#include "tools/run/witness.hpp"

namespace gputrace {

class SignalRelay {
 public:
  using Clock = std::chrono::steady_clock;
  // How far apart the copies of one signal may be, when it is sent to one process after another.
  static constexpr std::chrono::milliseconds kHold{100};

  // From here on, no signal has its usual effect on the wrapper.
  SignalRelay(ProcessId job, Witness& in_group, Witness& apart, Tether& tether);

  // Waits for a signal, or for a held one to come due, and for `patience` at most if that is given.
  void wait(std::optional<Clock::duration> patience = std::nullopt);
  // Passes on what is due. Returns the signals that have come since the last call, whatever becomes of them.
  std::vector<Arrival> advance();
  bool holds_signals() const { return !held_.empty(); }
  // Call as soon as the job has been waited for, since its pid may then pass to another process.
  void note_job_has_ended() { job_has_ended_ = true; }
  // Settles what is still held, and ends the witnesses.
  void finish();

 private:
  struct Copy {
    bool has_waited_enough(Clock::time_point now) const;

    Arrival arrival;
    Clock::time_point taken = Clock::now();
    bool is_due = false;
    bool is_paired = false;
  };
  struct Held : Copy {
    bool reached_group = false;
    bool reached_all = false;
  };
  // A witness, and the signals it received that may still match one of the wrapper's.
  struct Testimony {
    bool pair_with(const Arrival& arrival);

    Witness& witness;
    std::deque<Copy> copies;
  };

  std::vector<Arrival> take_arrivals();
  bool is_wrappers_own(const Arrival& arrival) const;
  void hold(const Arrival& arrival);
  void pair_copies();
  void settle(const Held& held);
  void send_to_job(const Arrival& arrival) const;
  std::array<Testimony*, 2> testimonies() { return {&in_group_, &apart_}; }

  ProcessId job_;
  Tether& tether_;
  SignalInbox inbox_;
  CrashNotice crash_notice_;
  Testimony in_group_;
  Testimony apart_;
  std::deque<Held> held_;
  bool job_has_ended_ = false;
};

bool asks_to_suspend(int signal);

}  // namespace gputrace
