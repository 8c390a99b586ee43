#include <algorithm>
#include <csignal>

#include "analyzers/describe/ranks.hpp"
#include "analyzers/model/incidents.hpp"
#include "analyzers/rule.hpp"

namespace gputrace {
namespace {

// Ranks that died on their own account while the job went on. Lacking a clean exit is not enough: launchers and
// schedulers end the survivors too.
Processes find_dead(const Diagnosis& diagnosis, Processes& survivors) {
  std::set<const Process*> awaited;
  for (const Wait& wait : diagnosis.waits) {
    if (!diagnosis.accounted_for.contains(wait.waiters.front().member->process))
      awaited.insert(wait.absent.begin(), wait.absent.end());
  }
  Processes dead, doubtful;
  for (const auto& process : diagnosis.job.processes) {
    if (!process->rank) continue;
    // A transport error is the network's fault, not the rank's.
    const Event* call = process->incidents.empty() ? nullptr : process->incidents.front().call;
    const bool lost_network = call != nullptr && call->is_nccl() && call->result == nccl_result::kSystemError;
    if (!ended_by_itself(*process) || lost_network)
      survivors.push_back(process.get());
    else if (process->signal || process->exit_code.value_or(0) != 0 ||
             (process->exit_code && awaited.contains(process.get())))
      dead.push_back(process.get());
    else if (!process->exit_code)
      doubtful.push_back(process.get());
  }
  // A scheduler or a terminal asks all ranks to stop, and some are quicker than their launcher.
  const auto was_asked = [](const Process* process) {
    const int signal = process->signal.value_or(0);
    return signal == SIGTERM || signal == SIGINT || signal == SIGHUP;
  };
  const auto asked = std::count_if(dead.begin(), dead.end(), was_asked);
  if (asked > 1 && std::none_of(survivors.begin(), survivors.end(), [](const Process* process) {
        return process->state == State::kRunning || is_victim_of_wait(*process);
      })) {
    std::copy_if(dead.begin(), dead.end(), std::back_inserter(survivors), was_asked);
    std::erase_if(dead, was_asked);
  }
  // Killed, but nobody saw how. It died first if others outlived it, and it was not the one who waited for them.
  const bool outlived = std::any_of(survivors.begin(), survivors.end(),
                                    [](const Process* process) { return process->state != State::kUnknown; });
  const bool cause_is_known = !dead.empty();
  for (const Process* process : doubtful) {
    const bool was_waiting = std::any_of(process->unfinished.begin(), process->unfinished.end(),
                                         [](const Unfinished& operation) { return operation.awaited; });
    const bool others_ended_by_launcher = std::any_of(
        survivors.begin(), survivors.end(), [](const Process* other) { return other->signal_from_parent.has_value(); });
    if (outlived && !cause_is_known &&
        (awaited.contains(process) || (doubtful.size() == 1 && (!was_waiting || !others_ended_by_launcher))))
      dead.push_back(process);
    else
      survivors.push_back(process);
  }
  return dead;
}

void describe_death(Diagnosis& diagnosis, const Process& process, Finding& finding) {
  const Incident* incident = diagnosis.open_incident(process);
  const Event* last = last_call(process);
  const Failure* failure = incident == nullptr              ? nullptr
                           : incident->exception != nullptr ? incident->exception
                                                            : incident->thrown;
  finding.place = {&process, incident != nullptr && (failure != nullptr || incident->call != nullptr) ? incident->site()
                             : last != nullptr                                                        ? last->site
                                                                                                      : wire::Site{}};
  finding.category = Category::kCode;
  finding.fix = "fix that rank's own failure; the others' errors only follow from it";
  if (failure != nullptr) {
    finding.summary += fmt::format(" after {}", describe(*failure));
  } else if (incident != nullptr && incident->call != nullptr) {
    finding.summary +=
        fmt::format(" after {} returned {}", describe(process.trace, *incident->call), result_name(*incident->call));
  } else if (last != nullptr) {
    finding.evidence.push_back(fmt::format("its last call was {} at {}", describe(process.trace, *last),
                                           diagnosis.where(process, last->site)));
  }
  if (!process.trace.has(wire::kUsedGpu)) finding.evidence.emplace_back("it had not yet called CUDA");
  if (process.succeeded()) {
    finding.summary += " while the others still needed it";
    finding.fix =
        "make every rank run the same number of steps: give them equally many batches, or use "
        "DistributedDataParallel's join()";
  } else if (process.signal.value_or(SIGKILL) == SIGKILL && !process.exit_code) {
    finding.category = Category::kUnknown;
    finding.fix = fmt::format(
        "run `dmesg -T | grep -i 'killed process'` on {}: if the process is listed, RAM ran out, so ask for more or "
        "use fewer data loader workers; if not, look for a limit in the scheduler's log",
        process.host());
  }
}

void check(Diagnosis& diagnosis) {
  if (diagnosis.job.world_size < 2) return;
  Processes survivors;
  Processes dead = find_dead(diagnosis, survivors);
  // All ranks failing alike is no one rank's death.
  if (dead.empty() ||
      (survivors.empty() && dead.size() > 1 && static_cast<int>(dead.size()) == diagnosis.job.world_size))
    return;
  std::erase_if(dead, [&](const Process* process) {
    return diagnosis.accounted_for.contains(process) && diagnosis.open_incident(*process) == nullptr &&
           process->signal != SIGKILL;
  });
  if (dead.empty()) return;
  const auto time_of_death = [](const Process* process) {
    return process->incidents.empty() ? process->last_seen_ns : process->incidents.front().time_ns;
  };
  std::stable_sort(dead.begin(), dead.end(),
                   [&](const Process* a, const Process* b) { return time_of_death(a) < time_of_death(b); });

  const std::vector<const Wait*> waits = claim_waits_on(diagnosis, dead);
  Processes ended;
  for (const Process* survivor : survivors) {
    diagnosis.account_for(*survivor);
    if (survivor->signal_from_parent || is_victim_of_wait(*survivor)) ended.push_back(survivor);
  }
  const std::string victims = ended.empty() ? ""
                                            : fmt::format("{}, ended by the launcher or a timeout, {}", names_of(ended),
                                                          ended.size() == 1 ? "is a victim" : "are victims");
  for (const Process* process : dead) {
    // Another rule knows why it died; that finding is the whole story.
    Finding* cause = diagnosis.error_blaming(*process);
    if (cause == nullptr) continue;
    add_waits(diagnosis, waits, *cause);
    if (!victims.empty()) cause->evidence.push_back(victims);
    return;
  }
  const Process& first = *dead.front();
  if (first.succeeded() && waits.empty()) return;
  const auto failure_of = [](const Process& process) {
    return process.incidents.empty() || process.incidents.front().exception == nullptr
               ? ""
               : process.incidents.front().exception->type;
  };
  Finding finding{.confidence = proven_if(first.signal || first.exit_code)};
  Processes alike;
  for (const Process* process : dead) {
    if (ending_of(*process) == ending_of(first) && failure_of(*process) == failure_of(first)) alike.push_back(process);
  }
  finding.summary = fmt::format("{} on {} {}", name_of(first), first.host(), ending_of(first));
  describe_death(diagnosis, first, finding);
  if (alike.size() > 1)
    finding.evidence.push_back(
        fmt::format("{} ended in the same way", names_of(Processes(alike.begin() + 1, alike.end()))));
  for (const Process* process : alike) {
    finding.culprits.push_back(
        {process, process->members.empty() ? wire::kNoDevice : process->members.front().record.device});
    if (const Incident* incident = diagnosis.open_incident(*process)) diagnosis.claim(*incident);
  }
  const auto number = [](std::optional<int> value) { return value ? Fact::Value(int64_t{*value}) : Fact::Value(); };
  finding.data = {{"signal", number(first.signal)}, {"exit_code", number(first.exit_code)}};
  add_waits(diagnosis, waits, finding);
  if (!victims.empty()) finding.evidence.push_back(victims);
  diagnosis.report(finding);
}

}  // namespace

extern const Rule kDeadRank{
    .name = "dead-rank",
    .meaning =
        "A rank died or left while the others needed it. Their hangs, timeouts and deaths at the launcher's hands "
        "follow from that. If another rule explains why it died, that rule's finding takes this one's place.",
    .example =
        "The kernel's out-of-memory killer ends rank 5, and all others report an NCCL timeout ten minutes later.",
    .fix = "Look at that rank and its host alone.",
    .data = "signal, exit_code, waiting_ranks",
    .check = check};

}  // namespace gputrace
