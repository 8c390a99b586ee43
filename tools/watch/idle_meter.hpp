// Tells for how long a process and its descendants have done next to no work.
#pragma once

#include <optional>

#include "tools/watch/process_tree.hpp"

namespace gputrace {

// What /proc says of one thread.
struct ThreadUsage {
  static std::optional<ThreadUsage> read(int pid, int thread);

  int64_t cpu_ns;
  bool is_runnable;
};

// The CPU time that still counts as none: more than a loop needs that polls with sleeps, and less than a busy thread
// gets on an overloaded host.
constexpr int64_t idle_allowance_ns(int64_t elapsed_ns) { return elapsed_ns / 20; }

class IdleMeter {
 public:
  // By pid, the threads whose CPU time is no sign of progress.
  using Excused = std::map<int, std::vector<int>>;

  // Zero if they are busy, and the first time. `runnable_threads` are those not excused that want a CPU just now.
  int64_t measure(const std::vector<ProcessId>& family, const Excused& excused, int runnable_threads);

 private:
  int64_t work_since_last_time(const std::vector<ProcessId>& family, const Excused& excused);

  std::map<ProcessId, int64_t> process_work_ns_;
  std::map<int, int64_t> excused_cpu_ns_;
  int64_t measured_ns_ = 0;
  int64_t idle_since_ns_ = 0;
  int64_t credit_ns_ = 0;  // Idle time earns the right to a short burst, such as a monitoring thread's.
};

}  // namespace gputrace
