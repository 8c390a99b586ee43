// The thread of `gputrace run` that looks at the job's quiet processes, and saves the latest sighting of each.
// It also tells the sampler of each traced process that it finds.
#pragma once

#include <atomic>
#include <chrono>
#include <list>
#include <mutex>
#include <thread>

#include "tools/watch/pause_sampler.hpp"

namespace gputrace {

class SightingKeeper {
 public:
  // Watches the child and its descendants.
  explicit SightingKeeper(ProcessId child);
  SightingKeeper(const SightingKeeper&) = delete;
  SightingKeeper& operator=(const SightingKeeper&) = delete;
  ~SightingKeeper();

  bool has_found_trace() const { return has_found_trace_; }
  // The job has been told to end. What it does next would hide where it was. Never blocks.
  void expect_shutdown();
  // Saves what is still held back for the sake of a network file system.
  void flush();
  // Call once the child has ended.
  void finish();

 private:
  using Clock = std::chrono::steady_clock;
  static constexpr Clock::time_point kNever = Clock::time_point::min();
  class Watched;

  // When to look again for something that is unlikely to have changed: the less often, the longer it has not.
  struct Backoff {
    bool is_due(Clock::duration longest_pause);

    Clock::time_point since = Clock::now();
    Clock::time_point next = since;
  };

  void keep(const std::stop_token& stop);
  void find_traced_processes(const ProcessTree& tree);
  void look_at_quiet_processes();

  ProcessId child_;
  std::atomic<Clock::time_point> signalled_ = kNever;
  std::atomic<bool> has_found_trace_ = false;
  std::mutex mutex_;
  Backoff search_;
  std::map<ProcessId, Backoff> untraced_;
  std::list<Watched> watched_;
  PauseSampler sampler_;
  std::jthread thread_;
};

}  // namespace gputrace
