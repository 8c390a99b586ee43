// Links processes to their parents. A killed rank and its victims stop at the same moment, and only their parent's
// trace shows which was which.
#include <algorithm>

#include "analyzers/blame/steps.hpp"

namespace gputrace {
namespace {

// A launcher signals all its workers, also one that has just died by itself and is not yet reaped.
void apply_events(const std::vector<ChildEvent>& events, Process& child) {
  std::set<int> sent;
  for (const ChildEvent& event : events) {
    if (event.kind == ChildEvent::Kind::kDiedOfSignal) {
      child.state = State::kKilled;
      child.signal = event.signal;
      child.exit_code.reset();
      if (!child.ended_ns) child.ended_ns = event.time_ns;
    } else if (event.kind == ChildEvent::Kind::kSignalled && (!child.ended_ns || event.time_ns < *child.ended_ns)) {
      if (sent.empty()) {
        child.signal_from_parent = event.signal;
        child.signalled_ns = event.time_ns;
      }
      sent.insert(event.signal);
    }
  }
  const bool was_already_dead =
      child.signal && child.signalled_ns && !sent.contains(*child.signal) && child.last_seen_ns < *child.signalled_ns;
  if (!was_already_dead) return;
  child.signal_from_parent.reset();
  child.signalled_ns.reset();
}

void apply_own_signal(const std::vector<ChildEvent>& events, Process& process) {
  if (process.state != State::kKilled || process.signal) return;
  process.signal = events.back().signal;
  process.ended_ns = events.back().time_ns;
}

class Families {
 public:
  explicit Families(const Job& job) {
    for (const auto& process : job.processes) {
      std::vector<Process*>& holders = by_pid_[{process->pid_space, process->pid}];
      // The same process has called exec, so its earlier trace did not end in a death.
      if (!holders.empty() && holders.back()->incarnation == process->incarnation && !holders.back()->exit_code) {
        holders.back()->state = State::kExited;
        holders.back()->exit_code = 0;
        holders.back()->declared.rank = -1;
      }
      holders.push_back(process.get());
    }
  }

  // The latest process with that pid in the pid namespace of `process`, unless that is `process` itself.
  Process* relative(const Process& process, int pid) const {
    const auto found = by_pid_.find({process.pid_space, pid});
    return found != by_pid_.end() && found->second.back() != &process ? found->second.back() : nullptr;
  }

 private:
  std::map<std::pair<uint64_t, int>, std::vector<Process*>> by_pid_;
};

}  // namespace

void link_families(Job& job) {
  const Families families(job);
  for (const auto& process : job.processes) {
    process->is_launcher |= process->is_wrapper;
    std::map<int, std::vector<ChildEvent>> events_by_pid;
    for (const ChildEvent& event : process->child_events) events_by_pid[event.pid].push_back(event);
    for (const auto& [pid, events] : events_by_pid) {
      if (pid == process->pid) {
        apply_own_signal(events, *process);
        continue;
      }
      process->is_launcher |= !process->called_gpu;
      if (Process* child = families.relative(*process, pid)) apply_events(events, *child);
    }
    if (Process* parent = families.relative(*process, process->parent_pid)) {
      process->parent = parent;
      const bool parent_does_no_work = parent->used_devices == 0 && parent->members.empty();
      parent->is_launcher |= parent_does_no_work && process->called_gpu && !process->forked_after_start;
    }
  }
}

}  // namespace gputrace
