// How each process ended: by its own failure, by a timeout after a real wait, by its launcher, or from outside.
#include <algorithm>
#include <csignal>

#include "analyzers/blame/incident_kinds.hpp"
#include "analyzers/blame/steps.hpp"
#include "analyzers/blame/time.hpp"

namespace gputrace {
namespace {

// The fate that follows from the evidence of the process and its parent alone.
Fate own_fate(const Process& process) {
  if (process.state == State::kRunning) return Fate::kRunning;
  // A dump shows that a rank gave up, and not how it ended.
  if (process.state == State::kUnknown)
    return process.gave_up_ns && !process.provenance.is_traced ? Fate::kGaveUp : Fate::kUnknown;
  if (process.own_failure() != nullptr && !process.succeeded()) return Fate::kFailed;
  if (process.gave_up_ns) return Fate::kGaveUp;
  if (process.incident_of(Incident::Kind::kLostPeer) != nullptr) return Fate::kLostPeer;
  if (process.signal_from_parent) return Fate::kStoppedByLauncher;
  if (process.succeeded()) return Fate::kSucceeded;
  if (was_asked_to_stop(process)) return Fate::kStoppedFromOutside;
  if (process.meanings.has(Meaning::kExitsOneWhenDismissed) && process.exit_code == 1) return Fate::kStoppedByLauncher;
  return process.signal || process.exit_code ? Fate::kFailed : Fate::kVanished;
}

// Leaves out launchers and helpers. A helper's failure matters only if it makes its rank fail too.
bool takes_part(const Process& process) {
  return !process.is_launcher &&
         (process.rank || !process.members.empty() || (process.called_gpu && !process.forked_after_start));
}

bool is_coupled(const Process& process) { return process.rank || !process.members.empty(); }

class Fates {
 public:
  explicit Fates(Job& job) : job_(job) {
    for (const auto& process : job.processes) {
      classify_incidents(job, *process);
      process->fate = own_fate(*process);
      if (takes_part(*process)) workers_.push_back(process.get());
    }
  }

  void decide() {
    find_stop();
    excuse_those_killed_afterwards();
    find_lone_signal();
    find_the_vanished_dead();
    excuse_broken_connections();
    for (const auto& process : job_.processes) {
      const bool was_killed_alone = process->signal == SIGKILL && !process->is_launcher && process->called_gpu;
      if (process->fate == Fate::kFailed && (takes_part(*process) || was_killed_alone) && process->incidents.empty())
        process->incidents.push_back({.time_ns = process->last_seen_ns});
    }
    excuse_bare_statuses();
    close_what_was_got_over();
    if (job_.stop == Stop::kFromOutside) excuse_fallout_of_stop();
  }

 private:
  template <class Predicate>
  bool any_worker(Predicate predicate) const {
    return std::ranges::any_of(workers_, [&](const Process* process) { return predicate(*process); });
  }
  size_t count(Fate fate) const { return std::ranges::count(workers_, fate, &Process::fate); }

  void find_stop() {
    // A launcher outlives each attempt of the job, so ignore its events from after this attempt's workers ended.
    int64_t over_ns = workers_.empty() ? INT64_MAX : 0;
    for (const Process* process : workers_)
      over_ns = std::max(over_ns, process->ended_ns ? job_time(*process, *process->ended_ns) + kSecond : INT64_MAX);
    for (const auto& process : job_.processes) {
      for (const ChildEvent& event : process->child_events) {
        if (job_time(*process, event.time_ns) > over_ns) continue;
        if (event.kind != ChildEvent::Kind::kSignalled && event.kind != ChildEvent::Kind::kDiedOfSignal)
          stopped_ns_ = std::min(stopped_ns_, job_time(*process, event.time_ns));
        if (event.kind == ChildEvent::Kind::kEndedForHang) job_.stop = Stop::kHangTimeout;
        if (event.kind == ChildEvent::Kind::kEndedForStall) job_.stop = Stop::kStallTimeout;
        const bool is_from_outside = event.kind == ChildEvent::Kind::kPassedSignalOn && job_.stop == Stop::kNone;
        if (is_from_outside) job_.stop = Stop::kFromOutside;
      }
      if (process->is_launcher && was_asked_to_stop(*process) && job_.stop == Stop::kNone)
        job_.stop = Stop::kFromOutside;
    }
  }

  bool was_dead_before_stop(const Process& process) const {
    return process.ended_ns && job_time(process, *process.ended_ns) + kSecond < stopped_ns_;
  }

  // Processes killed after the first failure are victims: a scheduler ends the other tasks once one has failed, and
  // Lightning's first rank kills itself when a child has failed.
  void excuse_those_killed_afterwards() {
    std::optional<int64_t> first_ns;
    std::set<const Process*> parents_of_failed, launchers_that_stop;
    for (const Process* process : workers_) {
      if (process->signal_from_parent) launchers_that_stop.insert(process->parent);
      if (process->fate == Fate::kFailed || process->fate == Fate::kGaveUp) parents_of_failed.insert(process->parent);
      const Incident* failure = process->own_failure();
      const auto time_ns =
          failure != nullptr && process->ended() ? std::optional(failure->time_ns) : process->gave_up_ns;
      if (time_ns) first_ns = std::min(first_ns.value_or(INT64_MAX), job_time(*process, *time_ns));
    }
    for (Process* process : workers_) {
      const bool was_killed =
          process->signal == SIGKILL && process->own_failure() == nullptr && process->fate == Fate::kFailed;
      if (!was_killed) continue;
      const bool came_later = first_ns && process->ended_ns && job_time(*process, *process->ended_ns) > *first_ns;
      if (parents_of_failed.contains(process))
        process->fate = Fate::kStoppedByLauncher;
      else if ((job_.was_timed_out() && !was_dead_before_stop(*process)) ||
               (came_later && !launchers_that_stop.contains(process->parent)))
        process->fate = Fate::kStoppedFromOutside;
    }
  }

  // A signal such as SIGTERM that reached only one rank, while the others went on, counts as that rank's failure.
  void find_lone_signal() {
    const size_t asked = count(Fate::kStoppedFromOutside);
    if (asked == 0 || job_.stop != Stop::kNone ||
        any_worker([](const Process& one) { return one.fate == Fate::kFailed; }))
      return;
    std::optional<int64_t> first_timeout_ns;
    for (const Process* process : workers_) {
      if (process->gave_up_ns)
        first_timeout_ns = std::min(first_timeout_ns.value_or(INT64_MAX), job_time(*process, *process->gave_up_ns));
    }
    const bool others_waited = any_worker([&](const Process& other) {
      return other.fate == Fate::kRunning && std::ranges::any_of(other.waits, [&](const Wait& wait) {
               return length_of(job_, other, wait) >= kLongWait && waits_for_other_ranks(other, wait);
             });
    });
    // Ctrl-C reaches all ranks, but Python acts on it only in those that are not blocked in a call.
    const bool was_ctrl_c = any_worker([](const Process& one) {
      return one.fate == Fate::kStoppedFromOutside && (one.signal == SIGINT || one.exit_code == 128 + SIGINT);
    });
    const bool launcher_reacted = asked == 1 && count(Fate::kStoppedByLauncher) != 0 && !was_ctrl_c;
    bool any_died = false;
    for (Process* process : workers_) {
      if (process->fate != Fate::kStoppedFromOutside || !is_coupled(*process)) continue;
      const bool preceded_timeout = first_timeout_ns && failed_by(*process) + kSecond < *first_timeout_ns;
      if (first_timeout_ns ? !preceded_timeout : !others_waited && !launcher_reacted) continue;
      process->fate = Fate::kFailed;
      process->incidents.insert(process->incidents.begin(), {.time_ns = process->last_seen_ns});
      any_died = true;
    }
    if (!any_died && !first_timeout_ns) job_.stop = Stop::kFromOutside;
  }

  // A process that vanished without a recorded status died first if others outlived it and nothing else had gone wrong.
  void find_the_vanished_dead() {
    if (count(Fate::kVanished) == 0) return;
    const bool has_other_cause =
        job_.stop != Stop::kNone || any_worker([](const Process& one) {
          const Incident* failure = one.own_failure();
          const bool only_lost_network = failure != nullptr && failure->nccl_returned(nccl_result::kSystemError);
          return one.gave_up_ns || (one.fate == Fate::kFailed && (!only_lost_network || one.signal_from_parent));
        });
    const bool lost_network = any_worker([](const Process& one) { return one.own_failure() != nullptr; });
    const bool was_outlived = any_worker([](const Process& one) {
      return is_coupled(one) &&
             (one.fate == Fate::kRunning || one.fate == Fate::kStoppedByLauncher || one.fate == Fate::kLostPeer);
    });
    int64_t latest_ns = 0, first_failure_ns = INT64_MAX;
    for (const Process* process : workers_) {
      latest_ns = std::max(latest_ns, job_time(*process, process->last_seen_ns));
      const Incident* failure = process->own_failure();
      if (failure != nullptr && !failure->nccl_returned(nccl_result::kSystemError))
        first_failure_ns = std::min(first_failure_ns, failed_by(*process));
    }
    const bool is_alone = count(Fate::kVanished) == 1;
    for (Process* process : workers_) {
      if (process->fate != Fate::kVanished || !is_coupled(*process)) continue;
      // A watchdog polls for as long as its process lives, so the end of its polls dates the death.
      const bool was_polling = std::ranges::any_of(
          process->waits, [](const Wait& wait) { return wait.grip != Grip::kBlocked && wait.is_open; });
      const bool follows_a_failure = first_failure_ns < job_time(*process, process->last_seen_ns) + kPollsAreFreshFor;
      const bool fell_silent =
          was_polling && !follows_a_failure && latest_ns - job_time(*process, process->last_seen_ns) >= kLongWait;
      const bool went_first =
          was_outlived && !has_other_cause && (!lost_network || (is_alone && count(Fate::kRunning) != 0));
      if (fell_silent || went_first) process->fate = Fate::kFailed;
    }
  }

  // NCCL reports the death of a peer as an error of the transport.
  void excuse_broken_connections() {
    const auto lost_network = [](const Process& process) {
      return process.own_failure() != nullptr && process.own_failure()->nccl_returned(nccl_result::kSystemError);
    };
    std::map<const Communicator*, int64_t> first_deaths;
    for (const Process* process : workers_) {
      const bool left =
          process->fate == Fate::kFailed || process->fate == Fate::kGaveUp || process->fate == Fate::kSucceeded;
      if (!left || lost_network(*process)) continue;
      const int64_t time_ns = job_time(*process, process->gave_up_ns.value_or(process->last_seen_ns));
      for (const Member& member : process->members) {
        int64_t& first_ns = first_deaths.try_emplace(member.communicator, time_ns).first->second;
        first_ns = std::min(first_ns, process->own_failure() != nullptr ? failed_by(*process) : time_ns);
      }
    }
    for (Process* process : workers_) {
      if (!lost_network(*process)) continue;
      Incident& incident = process->incidents[process->own_failure() - process->incidents.data()];
      const bool follows_a_death = std::ranges::any_of(process->members, [&](const Member& member) {
        const auto death = first_deaths.find(member.communicator);
        return death != first_deaths.end() && death->second < job_time(*process, incident.time_ns) + kSecond / 2;
      });
      if (!follows_a_death) continue;
      incident.kind = Incident::Kind::kLostPeer;
      process->fate = own_fate(*process);
    }
  }

  // In a log, a worker that exits with 1 or aborts has almost always printed why. Without such a message it may be a
  // victim, unless other ranks report that they timed out or lost a peer.
  void excuse_bare_statuses() {
    const bool was_missed =
        any_worker([](const Process& one) { return one.gave_up_ns || one.fate == Fate::kLostPeer; });
    for (Process* process : workers_) {
      const bool is_bare = process->signal == SIGABRT || (process->exit_code && !was_missed);
      if (process->provenance.is_traced || !is_bare || process->met_memory_killer) continue;
      for (Incident& incident : process->incidents) {
        if (incident.kind == Incident::Kind::kOwn && incident.is_only_an_ending())
          incident.kind = Incident::Kind::kSecondHand;
      }
    }
  }

  // The survivor's member in a communicator that replaces that of `old` and excludes the dead process, or null.
  static const Member* successor_of(const Member& old, const Process& dead) {
    const auto found = std::ranges::find_if(old.process->members, [&](const Member& later) {
      const int64_t delay_ns = job_time(*old.process, later.began_ns) - job_time(dead, dead.last_seen_ns);
      const bool follows = delay_ns > (later.began_ns >= old.closed_ns ? -kSecond : 0);
      const bool replaces = (later.origin == Origin::kShrink && later.parent == old.id) ||
                            (old.closed_ns != 0 && later.id > old.id && follows);
      return replaces && std::ranges::count(dead.members, later.communicator, &Member::communicator) == 0;
    });
    return found != old.process->members.end() ? &*found : nullptr;
  }

  // The job has recovered from a process's death if the survivors went on to work on a new communicator.
  void close_what_was_got_over() {
    constexpr size_t kMostReplaced = 256;
    size_t examined = 0;
    for (Process* process : workers_) {
      if (!process->ended() || process->succeeded() || process->fate == Fate::kStoppedByLauncher ||
          ++examined > kMostReplaced)
        continue;
      bool has_success = false;
      for (const Member& own : process->members) {
        for (const Member* other : own.communicator->members) {
          const Member* successor = other->process != process ? successor_of(*other, *process) : nullptr;
          has_success |= successor != nullptr && successor->collective_count + successor->transfer_count != 0;
        }
      }
      if (!has_success) continue;
      process->was_replaced = true;
      for (Incident& incident : process->incidents) incident.severity = Severity::kNote;
    }
  }

  // When a job is stopped, its ranks end one after another, so the later ones report lost peers. Those are not
  // failures.
  void excuse_fallout_of_stop() {
    if (any_worker([](const Process& one) { return one.own_failure() != nullptr || one.gave_up_ns; })) return;
    int64_t first_ns = stopped_ns_, last_ns = 0;
    for (const Process* process : workers_) {
      if (process->fate == Fate::kStoppedFromOutside) first_ns = std::min(first_ns, failed_by(*process));
      last_ns = std::max(last_ns, failed_by(*process));
    }
    for (Process* process : workers_) {
      const Incident* loss = process->incident_of(Incident::Kind::kLostPeer);
      const int64_t loss_ns = loss != nullptr ? job_time(*process, loss->time_ns) : last_ns;
      if (loss_ns < first_ns && loss_ns + kLongWait < last_ns) continue;
      for (Incident& incident : process->incidents) {
        if (incident.kind == Incident::Kind::kLostPeer) incident.kind = Incident::Kind::kSecondHand;
      }
      if (process->fate == Fate::kLostPeer) process->fate = Fate::kStoppedFromOutside;
    }
  }

  Job& job_;
  std::vector<Process*> workers_;
  int64_t stopped_ns_ = INT64_MAX;  // When `gputrace run` first ended the job, or passed a signal on to it.
};

}  // namespace

void decide_fates(Job& job) { Fates(job).decide(); }

}  // namespace gputrace
