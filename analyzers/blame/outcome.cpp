#include "analyzers/blame/outcome.hpp"

#include <algorithm>

#include "analyzers/blame/time.hpp"
#include "analyzers/describe/ranks.hpp"
#include "analyzers/knowledge/launchers.hpp"

namespace gputrace {
namespace {

constexpr int64_t kLongSilence = 25 * kSecond;

// The processes that decide the job's outcome. Helpers are left out, since they may start and end at any time.
Processes workers_of(const Job& job) {
  Processes workers, others;
  for (const auto& process : job.processes) {
    const bool does_the_work = process->rank || (process->called_gpu && !process->forked_after_start);
    if (!process->was_replaced) (does_the_work && !process->is_launcher ? workers : others).push_back(process.get());
  }
  return workers.empty() ? others : workers;
}

bool has_fate(const Processes& processes, Fate fate) {
  return std::ranges::count(processes, fate, &Process::fate) != 0;
}

bool lacks_ranks(const Job& job) { return !std::ranges::all_of(job.worlds, &World::complete); }

// A worker counts as finished if it succeeded, or if a driver program ended it and then exited with status 0.
bool was_dismissed(const Process* worker) {
  if (worker->fate != Fate::kStoppedByLauncher) return worker->fate == Fate::kSucceeded;
  const Process* parent = worker->parent;
  return worker->meanings.has(Meaning::kExitsOneWhenDismissed) ||
         (parent != nullptr && parent->succeeded() && !parent->program.empty());
}

// One gap for all the processes that share a blind spot; the first one's text stands for all.
void add_blind_spots(const Job& job, std::vector<Gap>& gaps) {
  std::vector<std::pair<const BlindSpot*, Processes>> groups;
  for (const auto& process : job.processes) {
    for (const BlindSpot& spot : process->provenance.blind_spots) {
      const auto same = std::ranges::find_if(groups, [&](const auto& group) {
        return group.first->kind == spot.kind && group.first->is_decisive == spot.is_decisive;
      });
      (same != groups.end() ? *same : groups.emplace_back(&spot, Processes())).second.push_back(process.get());
    }
  }
  for (const auto& [spot, processes] : groups) {
    gaps.push_back(
        {spot->kind, ranks_of(processes),
         job.processes.size() == 1 ? spot->message : fmt::format("{}: {}", names_of(processes), spot->message),
         spot->is_decisive});
  }
}

void add_missing_ranks(const Job& job, std::vector<Gap>& gaps) {
  std::string reasons = "on another host's disk, not run under the shim, or stopped before calling CUDA";
  if (const std::string_view recipe = recipe_for_job(job); !recipe.empty())
    reasons += fmt::format(". If it was not run under the shim: {}", recipe);
  for (const World& world : job.worlds) {
    std::vector<int> absent;
    for (int rank = 0; rank < world.size; ++rank) {
      if (world.process_of(rank) == nullptr) absent.push_back(rank);
    }
    const bool is_a_guess = !world.by_rank.empty() && world.by_rank.begin()->second->provenance.is_world_size_a_guess;
    if (absent.empty() || (is_a_guess && !job.has_traces())) continue;
    const std::string of_world = job.worlds.size() > 1 ? fmt::format(" of world {}", &world - job.worlds.data()) : "";
    const std::string ranks = fmt::format("{} {}{}", absent.size() == 1 ? "rank" : "ranks", ranges(absent), of_world);
    gaps.push_back({"missing-ranks", absent,
                    job.has_traces() ? fmt::format("no trace of {}: {}", ranks, reasons)
                                     : fmt::format("no dump or line of a log is from {}", ranks),
                    true});
  }
  const auto reaches_further = [](const Communicator& communicator) {
    const Member& first = *communicator.members.front();
    return static_cast<int>(communicator.members.size()) < communicator.size && first.origin == Origin::kUniqueId &&
           first.created_ns != 0;
  };
  const auto partial = std::ranges::find_if(job.communicators, reaches_further);
  const bool shows_all_members =
      std::ranges::all_of(job.processes, [](const auto& process) { return process->provenance.shows_all_members; });
  if (lacks_ranks(job) || !shows_all_members || partial == job.communicators.end()) return;
  gaps.push_back({"missing-ranks",
                  {},
                  fmt::format("no trace of {} of a {}-rank communicator: {}",
                              counted(partial->size - partial->members.size(), "member"), partial->size, reasons),
                  true});
}

// Only polls show when a vanished process died. Without them, its open wait may have lasted anything from a moment to
// the whole time until the trace was read.
bool may_have_hung(const Process& process) {
  const auto is_polled = [](const Wait& wait) { return wait.grip != Grip::kBlocked && wait.is_open; };
  // A wait in Gloo or the store leaves no call.
  const bool may_be_silent = process.rank && !process.members.empty() &&
                             process.provenance.read_ns - process.last_progress_ns() >= kLongSilence;
  // Another host's clock may be ahead, and make a long wait look short.
  const auto may_be_long = [&](const Wait& wait) {
    return wait.is_open &&
           (!process.provenance.read_on_own_host || process.provenance.read_ns - wait.since_ns >= kLongWait);
  };
  const auto is_blocked = [](const Wait& wait) { return wait.grip == Grip::kBlocked && wait.is_open; };
  if (process.fate == Fate::kUnknown) return std::ranges::any_of(process.waits, is_blocked);
  return process.fate == Fate::kVanished && std::ranges::none_of(process.waits, is_polled) &&
         (may_be_silent || std::ranges::any_of(process.waits, may_be_long));
}

void add_unknown_endings(const Job& job, std::vector<Gap>& gaps) {
  Processes unknown;
  for (const auto& process : job.processes) {
    if (process->provenance.is_traced && !process->is_launcher && process->state != State::kRunning &&
        !process->exit_code && !process->signal && !process->signal_from_parent)
      unknown.push_back(process.get());
  }
  if (unknown.empty()) return;
  const bool hides_a_wait =
      std::ranges::any_of(unknown, [](const Process* process) { return may_have_hung(*process); });
  const bool is_under_run = std::ranges::any_of(job.processes, [](const auto& process) {
    return std::ranges::count(process->child_events, ChildEvent::Kind::kPassedSignalOn, &ChildEvent::kind) != 0;
  });
  std::string message = unknown.size() == 1 ? "it " : "each ";
  if (!unknown.front()->ended())
    message +=
        "ran on another host and recorded no exit, so it may be running or killed; `gputrace pack` there would tell";
  else if (is_under_run || job.was_timed_out())
    message += "ended without recording an exit, as when a signal ends its parent too";
  else
    message += "ended without recording an exit, as a killed process does; `gputrace run` would record the signal";
  if (hides_a_wait) message += "; whether it had hung before is unknown";
  gaps.push_back({"unknown-ending", ranks_of(unknown),
                  job.processes.size() == 1 ? message : fmt::format("{}: {}", names_of(unknown), message),
                  hides_a_wait});
}

// Adds a gap if all ranks have long been silent. They may wait in Gloo or the store, or all be saving a checkpoint;
// without their stacks these look the same.
void add_silence(const Job& job, std::vector<Gap>& gaps) {
  Processes silent;
  int64_t shortest_ns = INT64_MAX;
  for (const Process* process : workers_of(job)) {
    if (!process->rank || process->members.empty() || process->succeeded()) continue;
    if (process->sighting) return;
    silent.push_back(process);
    const int64_t progress_ns = process->last_progress_ns();
    const int64_t outlasted_ns = process->ended() ? 0 : job.last_seen_ns - job_time(*process, progress_ns);
    shortest_ns = std::min(shortest_ns, std::max(lived_since(job, *process, progress_ns), outlasted_ns));
  }
  const bool all_run = std::ranges::count(silent, Fate::kRunning, &Process::fate) == std::ssize(silent);
  if (silent.size() < 2 || all_run || shortest_ns < kLongSilence) return;
  gaps.push_back({"unexplained-wait", ranks_of(silent),
                  fmt::format("{} made no call in their last {}, and may have waited in Gloo or the store; `gputrace "
                              "run` would record where they were",
                              names_of(silent), duration(shortest_ns)),
                  true});
}

// "; rank 0 gave up waiting (job.log:12)", or nothing if no log says so.
std::string first_sign_of_failure(const Job& job) {
  for (const Fate fate : {Fate::kFailed, Fate::kGaveUp, Fate::kLostPeer}) {
    for (const auto& process : job.processes) {
      const std::vector<Citation>& citations = process->provenance.citations;
      if (process->fate != fate || citations.empty() || citations.front().line == 0) continue;
      return fmt::format("; {} {} ({}:{}), and may be a victim", name_of(*process),
                         fate == Fate::kFailed   ? ending_of(*process)
                         : fate == Fate::kGaveUp ? "gave up waiting"
                                                 : "lost its connection",
                         citations.front().file, citations.front().line);
    }
  }
  return "";
}

// Adds a gap if the job plainly waited, failed or hung and no rule says why, so that the report is not clean.
void add_unexplained(const Job& job, const WaitGraph& waits, const Findings& findings, Ending ending,
                     std::vector<Gap>& gaps) {
  if (!findings.empty() && findings.front().severity != Severity::kNote) return;
  Processes waiting;
  for (const Waiter& waiter : waits.serious_waits()) waiting.push_back(waiter.process);
  if (!waiting.empty()) {
    gaps.push_back({"unexplained-wait", ranks_of(waiting),
                    fmt::format("{} waited for {}, and the evidence does not show for what", names_of(waiting),
                                duration(waits.serious_waits().front().waited_ns)),
                    true});
  } else if (ending == Ending::kFailed || ending == Ending::kHung) {
    gaps.push_back({"unexplained-ending",
                    {},
                    fmt::format("the job {}, and the evidence does not show why{}",
                                ending == Ending::kHung ? "hung" : "failed", first_sign_of_failure(job)),
                    true});
  } else if (ending != Ending::kSucceeded && job.has_traces()) {
    add_silence(job, gaps);
  }
}

}  // namespace

Ending ending_of(const Job& job, const WaitGraph& waits, bool is_stuck_for_good) {
  const Processes workers = workers_of(job);
  if (workers.empty()) return Ending::kUnknown;
  const bool hangs = is_stuck_for_good && !waits.serious_waits().empty();
  if (job.was_timed_out()) return Ending::kHung;
  if (has_fate(workers, Fate::kRunning)) return hangs ? Ending::kHung : Ending::kRunning;
  const bool has_failed = std::ranges::any_of(job.processes, [](const auto& process) {
    return process->ended() && !process->succeeded() && process->own_failure() != nullptr;
  });
  if (has_failed || has_fate(workers, Fate::kFailed)) return Ending::kFailed;
  if (hangs || has_fate(workers, Fate::kGaveUp)) return Ending::kHung;
  if (has_fate(workers, Fate::kLostPeer)) return Ending::kFailed;
  if (has_fate(workers, Fate::kUnknown) && (job.has_traces() || job.stop == Stop::kNone)) return Ending::kUnknown;
  if (job.stop == Stop::kFromOutside || has_fate(workers, Fate::kStoppedFromOutside)) return Ending::kInterrupted;
  if (std::ranges::all_of(workers, was_dismissed) && waits.serious_waits().empty())
    return lacks_ranks(job) ? Ending::kUnknown : Ending::kSucceeded;
  // A launcher also stops its workers when a rank on another host has failed.
  return has_fate(workers, Fate::kStoppedByLauncher) && !lacks_ranks(job) ? Ending::kInterrupted : Ending::kUnknown;
}

std::vector<Gap> find_gaps(const Job& job, const WaitGraph& waits, const Findings& findings, Ending ending) {
  std::vector<Gap> gaps;
  add_missing_ranks(job, gaps);
  add_blind_spots(job, gaps);
  add_unknown_endings(job, gaps);
  add_unexplained(job, waits, findings, ending, gaps);
  if (!findings.empty() && findings.front().evidence_lacking) gaps.push_back(*findings.front().evidence_lacking);
  return gaps;
}

int64_t standstill_ns(const Job& job) {
  std::optional<int64_t> shortest;
  bool has_begun = false;
  for (const auto& process : job.processes) {
    if (process->is_launcher || !process->called_gpu) continue;
    has_begun |= process->used_devices != 0 || !process->members.empty();
    if (process->ended()) continue;
    const int64_t progress_ns = std::max(process->last_progress_ns(), process->started_ns);
    int64_t still_ns = lived_since(job, *process, progress_ns);
    // Without a look from outside, a process on this host may be busy on its CPU.
    if (process->sighting || process->state == State::kRunning)
      still_ns = std::min(still_ns, process->sighting ? process->sighting->idle_ns : 0);
    shortest = std::min(shortest.value_or(INT64_MAX), still_ns);
  }
  return has_begun ? std::max<int64_t>(shortest.value_or(0), 0) : 0;
}

}  // namespace gputrace
