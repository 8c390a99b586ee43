#include "analyzers/rules/shared/absentees.hpp"

#include "analyzers/rules/shared/memory_kills.hpp"

#include <algorithm>

namespace gputrace {

Processes departed_absentees(const Analysis& analysis) {
  // Ignore waiters that were told to stop: they may be slow to exit, which says nothing about who ended first.
  int64_t waited_until_ns = 0, first_timeout_ns = INT64_MAX;
  for (const auto& [process, wait, waited_ns] : analysis.waits.serious_waits()) {
    if (process->gave_up_ns) first_timeout_ns = std::min(first_timeout_ns, job_time(*process, *process->gave_up_ns));
    if (process->fate == Fate::kRunning || process->gave_up_ns)
      waited_until_ns = std::max(waited_until_ns, job_time(*process, wait->since_ns + waited_ns));
  }
  const bool was_missed_at_once =
      analysis.job.stop == Stop::kNone && std::ranges::any_of(analysis.job.processes, [](const auto& process) {
        return !process->is_launcher &&
               (process->fate == Fate::kRunning || process->incident_of(Incident::Kind::kLostPeer) != nullptr);
      });
  const bool lost_a_peer =
      std::ranges::any_of(analysis.job.processes, [](const auto& process) { return process->fate == Fate::kLostPeer; });
  std::set<const Process*> launchers_with_reason;
  for (const auto& process : analysis.job.processes) {
    if (process->fate == Fate::kLostPeer && !process->signal_from_parent) launchers_with_reason.insert(process->parent);
  }
  Processes departed;
  for (const Absentee& absentee : analysis.waits.absentees()) {
    const Process& process = *absentee.process;
    if (!process.ended() || absentee.came_too_late || process.was_replaced) continue;
    const bool left_early = process.fate == Fate::kSucceeded &&
                            (absentee.held_up_for_long || (was_missed_at_once && (absentee.is_certain || lost_a_peer)));
    const bool was_stopped =
        process.fate == Fate::kStoppedFromOutside ||
        (process.fate == Fate::kStoppedByLauncher && !launchers_with_reason.contains(process.parent));
    const bool was_stopped_early = was_stopped && absentee.held_up_for_long && !analysis.job.was_timed_out() &&
                                   failed_by(process) + kLongWait < std::min(waited_until_ns, first_timeout_ns) &&
                                   (analysis.job.stop == Stop::kNone || first_timeout_ns != INT64_MAX);
    if (left_early || was_stopped_early) departed.push_back(&process);
  }
  return departed;
}

Culprit as_culprit(const Process& process) {
  return {&process, process.members.empty() ? kNoDevice : process.members.front().device};
}

bool may_wait_for_untraced(const Analysis& analysis, const Stall& stall) {
  if (stall.gathering == nullptr) return false;
  const Gathering& gathering = *stall.gathering;
  if (!gathering.untraced.empty()) return true;
  if (gathering.communicator != nullptr && gathering.communicator->size == 0 && !analysis.job.has_traces()) return true;
  if (gathering.communicator != nullptr)
    return gathering.kind == Gathering::Kind::kCreation && !gathering.communicator->complete();
  return !std::ranges::all_of(analysis.job.worlds, &World::complete);
}

std::string describe(const Departure& departure) {
  switch (departure.ground) {
    case Departure::Ground::kNone:
      return "no majority decides this, and the ranks' earlier steps do not tell them apart, so nobody is accused";
    case Departure::Ground::kCaughtError:
      return departure.is_certain ? "" : "the side that caught an error is taken to have left the other";
    case Departure::Ground::kInHandler:
    case Departure::Ground::kSkippedSteps:
    case Departure::Ground::kRankCondition:
      return "";
    case Departure::Ground::kLongerLoop:
      return "no majority decides this, so the side that goes on is named; the other may as well have stopped early";
    case Departure::Ground::kEarlierError:
      return "no majority decides this, but only the side accused had caught an error earlier, and may have left out a "
             "step";
    case Departure::Ground::kBrokenHabit:
      return "no majority decides this, but the side accused did otherwise at this point in its earlier steps";
    default:
      return departure.is_certain ? "" : "the minority is accused, but other ranks or earlier steps may speak for it";
  }
}

std::string advice_on_kill(const Job& job, const Process& process) {
  if (was_spared_by_memory_killer(job, process))
    return fmt::format(
        "the kernel's counter on {} shows that it was not killed for memory; look for who sent the signal: a user, the "
        "scheduler, or a script around the job",
        process.host);
  return fmt::format(
      "run `dmesg -T | grep -i 'killed process'` on {}: if the process is listed, RAM ran out, so ask for more or "
      "use fewer data loader workers; if not, look for a limit in the scheduler's log",
      process.host);
}

}  // namespace gputrace
