#include <algorithm>

#include "analyzers/describe/ranks.hpp"
#include "analyzers/describe/suspects.hpp"
#include "analyzers/model/incidents.hpp"
#include "analyzers/model/threads.hpp"
#include "analyzers/rule.hpp"
#include "analyzers/rules/missing_rank_stacks.hpp"

namespace gputrace {
namespace {

// The ranks at the end of the chain: waited for, and not waiting themselves.
Processes find_roots(const Diagnosis& diagnosis) {
  std::set<const Process*> waiting;
  for (const Wait& wait : diagnosis.waits) {
    for (const Wait::Waiter& waiter : wait.waiters) waiting.insert(waiter.member->process);
  }
  std::set<const Process*> roots;
  for (const Wait& wait : diagnosis.waits) {
    if (diagnosis.accounted_for.contains(wait.waiters.front().member->process)) continue;
    for (const Process* process : wait.absent) {
      // One that is stuck in a collective which all have called is the stalled-collective rule's business.
      const bool stuck_in_nccl =
          std::any_of(process->unfinished.begin(), process->unfinished.end(),
                      [](const Unfinished& operation) { return operation.awaited && operation.blocks_host; });
      if (!waiting.contains(process) && !stuck_in_nccl && !diagnosis.accounted_for.contains(process) &&
          !is_victim_of_wait(*process))
        roots.insert(process);
    }
  }
  Processes sorted(roots.begin(), roots.end());
  std::sort(sorted.begin(), sorted.end(), [](const Process* a, const Process* b) { return a->rank < b->rank; });
  return sorted;
}

void add_last_place(const Diagnosis& diagnosis, const Process& process, Finding& finding) {
  const Event* last = last_call(process);
  if (last == nullptr) return;
  const std::string place = diagnosis.where(process, last->site);
  finding.place = {&process, last->site};
  finding.evidence.push_back(
      last->returned() ? fmt::format("{} was last seen at {}, in {}; it has not called CUDA or NCCL since",
                                     name_of(process), place, describe(process.trace, *last))
                       : fmt::format("{} is inside {} at {}", name_of(process), describe(process.trace, *last), place));
  finding.data.emplace_back("last_seen_at", place);
  int64_t last_collective_ns = 0;
  for (const Member& member : process.members) {
    if (!member.collectives.empty())
      last_collective_ns = std::max(last_collective_ns, member.collectives.back().called_ns);
  }
  if (const std::string caught = caught_before(diagnosis, process, last_collective_ns, INT64_MAX); !caught.empty())
    finding.evidence.push_back(caught);
}

Finding blame(const Diagnosis& diagnosis, const Processes& roots) {
  Finding finding{.fix =
                      "find out what it does after that line (a branch that only it takes, slow data, a lock); every "
                      "rank must reach every collective"};
  if (const Process& root = *roots.front(); !main_thread(root.trace)) {
    finding.fix +=
        root.state == State::kRunning
            ? fmt::format("; `gputrace attach {}` on {} shows where it is now", root.identity().pid, root.host())
            : "; while a job hangs, `gputrace attach PID` shows where each rank is";
  }
  for (const Process* process : roots)
    finding.culprits.push_back(
        {process, process->members.empty() ? wire::kNoDevice : process->members.front().record.device});
  add_last_place(diagnosis, *roots.front(), finding);
  add_present_place(diagnosis, *roots.front(), finding);
  return finding;
}

void check_nccl_waits(Diagnosis& diagnosis) {
  const Processes roots = find_roots(diagnosis);
  if (roots.empty()) return;
  const std::vector<const Wait*> waits = claim_waits_on(diagnosis, roots);
  if (Finding* cause = diagnosis.error_blaming(*roots.front())) return add_waits(diagnosis, waits, *cause);
  Finding finding = blame(diagnosis, roots);
  // In a live job the rank may yet arrive.
  const bool over = std::any_of(waits.begin(), waits.end(), [](const Wait* wait) {
    return wait->timed_out || wait->waiters.front().member->process->ended();
  });
  const std::string what =
      waits.front()->operation != nullptr ? describe(*waits.front()->operation) : "the creation of a communicator";
  const bool alone = roots.size() == 1;
  finding.severity = over ? Severity::kError : Severity::kWarning;
  finding.confidence = proven_if(over);
  finding.summary = over
                        ? fmt::format("{} {} alive, but never joined {}", names_of(roots), alone ? "was" : "were", what)
                        : fmt::format("{} {} alive and {} not joined {}; {} probably stuck elsewhere", names_of(roots),
                                      alone ? "is" : "are", alone ? "has" : "have", what, alone ? "it is" : "they are");
  if (roots.front()->state == State::kUnknown)
    finding.summary = fmt::format("{} {} not joined {}, and {} probably stuck elsewhere or dead", names_of(roots),
                                  alone ? "has" : "have", what, alone ? "is" : "are");
  add_waits(diagnosis, waits, finding);
  diagnosis.report(finding);
}

// Gloo and the rendezvous store are out of the shim's sight. A rank that timed out there is still only a victim.
void check_other_timeouts(Diagnosis& diagnosis) {
  Processes victims, others;
  for (const auto& process : diagnosis.job.processes) {
    if (!process->rank || diagnosis.accounted_for.contains(process.get())) continue;
    const bool waits_in_nccl = std::any_of(process->unfinished.begin(), process->unfinished.end(),
                                           [](const Unfinished& operation) { return operation.awaited; });
    if (waits_in_nccl) return;
    const Incident* incident = diagnosis.open_incident(*process);
    if (incident != nullptr && is_victim_of_wait(*process))
      victims.push_back(process.get());
    else if (incident == nullptr)
      others.push_back(process.get());
  }
  if (victims.empty()) return;
  const Process& victim = **std::min_element(victims.begin(), victims.end(), [](const Process* a, const Process* b) {
    return a->incidents.front().time_ns < b->incidents.front().time_ns;
  });
  const Incident& incident = victim.incidents.front();
  Finding finding = others.size() == 1
                        ? blame(diagnosis, others)
                        : Finding{.fix = "look at what the other ranks were doing; every rank must reach this call",
                                  .place = {&victim, incident.site()}};
  finding.confidence = Confidence::kProbable;
  finding.summary = fmt::format(
      "{} gave up waiting at {}, probably for {}", names_of(victims), diagnosis.where(victim, incident.site()),
      others.empty() ? "a rank that left no trace" : (others.size() == 1 ? "" : "one of ") + names_of(others));
  finding.evidence.insert(finding.evidence.begin(),
                          fmt::format("the wait was outside NCCL: {}", first_line(incident.message(), 160)));
  finding.data.emplace_back("waiting_ranks", ranks_of(victims));
  for (const Process* process : victims) diagnosis.account_for(*process);
  diagnosis.report(finding);
}

void check(Diagnosis& diagnosis) {
  check_nccl_waits(diagnosis);
  check_other_timeouts(diagnosis);
  check_waiting_stacks(diagnosis);
}

}  // namespace

extern const Rule kMissingRank{
    .name = "missing-rank",
    .meaning =
        "The others wait for a rank that is alive, but somewhere else. Waits are followed across communicators to the "
        "rank at their root. In a live job this is a warning after 5 s, since the rank may yet arrive; it is an error "
        "once the wait has ended in a timeout or a kill.",
    .example = "Rank 0 alone runs a long validation or hangs in its data loader, while the others wait in all_reduce.",
    .fix = "Look at what that rank does after the line where it was last seen.",
    .data = "last_seen_at, waiting_ranks",
    .check = check};

}  // namespace gputrace
