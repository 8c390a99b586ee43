// Following a job while it runs: what each rank is doing, and what is news.
#pragma once

#include "tools/report/report.hpp"

namespace gputrace {

// How long a running process has been waiting on NCCL; zero if it is not.
int64_t current_wait_ns(const Job& job, const Process& process);

// The longest wait of a running process, if a finding says why the job is stuck; otherwise zero.
int64_t hang_duration_ns(const Report& report);

// The first finding in one line, and where its culprits are now. For a job that is about to be ended.
std::string cause_of_hang(const Report& report);

// Keeps the readings of large traces to a small share of one core.
class ReadingPace {
 public:
  explicit ReadingPace(std::chrono::duration<double> interval) : interval_(interval) {}
  // Empty, with `problem` set, while there is no readable trace.
  std::unique_ptr<Report> read(const Choice& choice);
  std::chrono::duration<double> pause() const { return std::max(interval_, 10 * cost_); }

  std::string problem;

 private:
  std::chrono::duration<double> interval_;
  std::chrono::duration<double> cost_{};
};

class Announcer {
 public:
  // A line for each error that is new, and for each long wait that began or ended.
  std::string news(const Report& report);

 private:
  std::set<std::string> errors_;
  std::set<std::string> waits_;
};

class RankTable {
 public:
  // Rates are since the call before.
  std::string render(const Report& report);

 private:
  std::map<std::string, std::pair<int64_t, uint64_t>> launches_at_;
};

}  // namespace gputrace
