// Following a job while it runs: what each rank is doing, and what is news.
#pragma once

#include "tools/report/report.hpp"
#include "tools/watch/screen.hpp"

namespace gputrace {

// The longest that a thread of a live process has waited in NCCL, whether or not it is known for whom.
int64_t hang_duration_ns(const Report& report);

// For how long a job that has begun its GPU work has made no progress of any kind.
int64_t stall_duration_ns(const Report& report);

// The first finding in one line, and where its culprits are now. For a job that is about to be ended.
std::string cause_of_hang(const Report& report);

// Keeps the readings of large traces to a small share of one core.
class ReadingPace {
 public:
  explicit ReadingPace(std::chrono::duration<double> interval) : interval_(interval) {}
  // Empty, with `problem` set, while there is no readable trace.
  std::unique_ptr<Report> read(const Choice& choice);
  std::chrono::duration<double> pause() const {
    return std::max(interval_, 10 * cost_) - std::min(took_, interval_ / 2);
  }

  std::string problem;

 private:
  std::chrono::duration<double> interval_;
  std::chrono::duration<double> cost_{};
  std::chrono::duration<double> took_{};
  SightingCache sightings_;
};

class Announcer {
 public:
  // A line for each error that is new, for a failure that is on its way, and for each long wait that began or ended. A
  // wait that has ended before, as one for a checkpoint does, is news again only once it has lasted twice as long as it
  // ever did.
  std::string news(const Report& report);

 private:
  std::set<std::string> errors_;
  std::set<std::string> announced_waits_;
  std::map<std::string, int64_t> open_waits_ns_;
  std::map<std::string, int64_t> longest_ended_ns_;
};

class RankTable {
 public:
  // Rates are since the call before.
  Rows rows(const Report& report);

 private:
  struct Line {
    int64_t found_ns = 0;
    std::optional<Frame> frame;
  };

  std::optional<Frame> current_line(const Report& report, const Process& process, int& looks_left);

  std::map<std::string, std::pair<int64_t, uint64_t>> launches_at_;
  std::map<std::string, Line> lines_of_quiet_;
};

}  // namespace gputrace
