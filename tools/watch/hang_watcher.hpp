// Watches the job of `gputrace run` from a thread, and ends it if it hangs or stalls for longer than allowed.
#pragma once

#include <atomic>
#include <thread>

#include "tools/report/report.hpp"
#include "tools/watch/child_record.hpp"
#include "tools/watch/host_watcher.hpp"
#include "tools/watch/sighting_keeper.hpp"

namespace gputrace {

class HangWatcher {
 public:
  struct Settings {
    Choice choice;
    ProcessId child;
    double hang_timeout_seconds;  // For this and the next, zero never ends the job.
    double stall_timeout_seconds;
    bool announces;
    // Asked once, at a timeout: whether to print the report, which another `gputrace run` may be doing.
    std::function<bool()> should_report;
  };

  // How long a job has to end after a timeout, before it is killed.
  static constexpr std::chrono::seconds kGrace{10};

  HangWatcher(Settings settings, ChildRecord& record, SightingKeeper& sightings, HostWatcher& host);

  bool has_timeout() const { return settings_.hang_timeout_seconds > 0 || settings_.stall_timeout_seconds > 0; }
  bool has_ended_job() const { return ended_job_; }
  // Call once the child has ended.
  void finish();

 private:
  struct Timeout {
    wire::ChildAction action;
    std::string reason;
  };

  void watch(const std::stop_token& stop);
  std::optional<Timeout> due_timeout(const Report& report) const;
  std::optional<Timeout> timeout_elsewhere(const Selection& selection) const;
  void print_report(const Report& report);
  void end_job(const std::stop_token& stop);

  Settings settings_;
  ChildRecord& record_;
  SightingKeeper& sightings_;
  HostWatcher& host_;
  int64_t started_ns_ = clock_ns(CLOCK_REALTIME);
  std::string cause_;
  std::atomic<bool> ended_job_ = false;
  std::jthread thread_;
};

}  // namespace gputrace
