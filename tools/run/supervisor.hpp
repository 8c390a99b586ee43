// The main thread of `gputrace run` while the job lives. It relays signals, notes those that explain the job's end, and
// stops when the job does, so that a shell sees the job's state in the wrapper's.
#pragma once

#include <set>

#include "tools/run/signal_relay.hpp"
#include "tools/watch/child_record.hpp"
#include "tools/watch/sighting_keeper.hpp"

namespace gputrace {

class Supervisor {
 public:
  struct Parts {
    SignalRelay& relay;
    Tether& tether;
    ChildRecord& record;
    SightingKeeper& sightings;
  };

  Supervisor(int job, bool has_timeout, Parts parts) : job_(job), has_timeout_(has_timeout), parts_(parts) {}

  // Returns the job's wait status.
  int await_end();

 private:
  void take_signals();
  void take_job_changes();
  void stop_with_job();
  void note_fatal_signal(int signal);
  bool comes_late_from_outside(int signal);

  int job_;
  bool has_timeout_;
  Parts parts_;
  std::set<int> signals_from_outside_;
  bool was_asked_to_suspend_ = false;
  std::optional<int> stop_signal_;
  std::optional<int> end_status_;
};

}  // namespace gputrace
