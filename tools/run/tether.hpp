// Extends to the job a SIGSTOP or SIGKILL of `gputrace run`, which cannot catch these to pass them on. The witnesses do
// that instead, and get what they need from this object, which lies in memory shared with them.
#pragma once

#include <atomic>
#include <chrono>
#include <optional>

#include "tools/watch/process_tree.hpp"

namespace gputrace {

class Tether {
 public:
  // Call in the wrapper, before the witnesses are forked. It lasts as long as the process. Throws std::system_error.
  static Tether& create();

  // These are for the wrapper.
  void tie(ProcessId job, int group_witness);
  void note_wrapper_runs() { ++turn_; }
  void note_wrapper_stops_with_job() { turn_of_job_stop_ = turn_.load(); }
  // Whether a witness has stopped the job since this was last asked.
  bool take_stop_by_witness() { return stopped_by_witness_.exchange(false); }
  std::atomic<bool>& crash_flag() { return wrapper_has_crashed_; }

  // For one witness, about every kLookPeriod. Stops the job if the wrapper alone was stopped, and continues the wrapper
  // if the job alone was continued.
  void keep_in_step();
  // For a witness whose wrapper has gone.
  void end_job() const;

  static constexpr std::chrono::milliseconds kLookPeriod{100};

 private:
  using Clock = std::chrono::steady_clock;
  struct Disagreement {
    uint64_t turn;
    Clock::time_point since;
  };

  Tether() = default;
  void settle_disagreement(uint64_t turn);

  ProcessId wrapper_{};
  ProcessId job_{};
  int group_witness_ = 0;
  std::atomic<bool> is_tied_ = false;
  // Counts the iterations of the wrapper's loop, so that a witness can tell one stop of the wrapper from the next.
  std::atomic<uint64_t> turn_ = 1;
  std::atomic<uint64_t> turn_of_job_stop_ = 0;
  std::atomic<bool> stopped_by_witness_ = false;
  std::atomic<bool> wrapper_has_crashed_ = false;
  std::optional<Disagreement> disagreement_;
};

// By a signal or by a debugger.
bool is_stopped(int pid);

}  // namespace gputrace
