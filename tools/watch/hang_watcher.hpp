// Watches the job of `gputrace run` from a thread, and ends it if it hangs for longer than allowed.
#pragma once

#include <atomic>
#include <condition_variable>
#include <thread>

#include "tools/report/selection.hpp"

namespace gputrace {

class HangWatcher {
 public:
  struct Settings {
    Choice choice;
    int child;
    double timeout_seconds;  // Zero never ends the job.
    bool announces;
  };

  // The caller must have SIGTERM blocked, and pass it on to the child.
  explicit HangWatcher(Settings settings);

  // Call once the child has ended. Returns whether the watcher ended it.
  bool finish();

 private:
  void watch(const std::stop_token& stop);
  void end_job(const std::stop_token& stop);

  Settings settings_;
  std::string cause_;
  std::atomic<bool> ended_job_ = false;
  std::jthread thread_;
};

}  // namespace gputrace
