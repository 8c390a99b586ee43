#include "analyzers/describe/ranks.hpp"

#include <algorithm>

#include "tracer/format/agreement.hpp"

namespace gputrace {

Processes processes_of(const Members& members) {
  Processes processes;
  for (const Member* member : members) processes.push_back(member->process);
  return processes;
}

std::string names_of(const Members& members) {
  const Members& all = members.front()->communicator->members;
  if (all.size() == 1 || all.front()->process != all.back()->process) return names_of(processes_of(members));
  std::vector<int> ordinals;
  for (const Member* member : members) ordinals.push_back(member->record.device);
  return fmt::format("cuda:{}", ranges(ordinals));
}

std::string communicator_name(const Diagnosis& diagnosis, const Communicator& communicator) {
  const Member& first = *communicator.members.front();
  return fmt::format("the {}communicator created at {}",
                     communicator.size > 0 ? fmt::format("{}-rank ", communicator.size) : "",
                     diagnosis.where(*first.process, first.record.site));
}

std::vector<std::string> rank_cells(const Members& members) {
  std::set<std::string> hosts;
  std::vector<int> ordinals;
  for (const Member* member : members) {
    hosts.emplace(member->process->host());
    ordinals.push_back(member->record.device);
  }
  std::vector<int> ranks = ranks_of(processes_of(members));
  for (const Member* member : members) {
    if (!member->process->rank) ranks.push_back(member->record.rank);
  }
  return {ranges(ranks), hosts.size() <= 2 ? join({hosts.begin(), hosts.end()}) : counted(hosts.size(), "host"),
          members.size() == 1 ? gpu_name(*members.front()->process, ordinals.front())
                              : fmt::format("cuda:{}", ranges(ordinals))};
}

Processes waiters_of(const Wait& wait) {
  Processes processes;
  for (const Wait::Waiter& waiter : wait.waiters) processes.push_back(waiter.member->process);
  return processes;
}

std::string describe(const Diagnosis& diagnosis, const Wait& wait) {
  const Wait::Waiter& first = wait.waiters.front();
  const std::string_view verb = first.member->process->ended() ? "waited"
                                : wait.waiters.size() == 1     ? "has waited"
                                                               : "have waited";
  const std::string start = fmt::format("{} {} {}at {} for {}", names_of(waiters_of(wait)), verb,
                                        wait.waited_ns >= kSecond ? duration(wait.waited_ns) + " " : "",
                                        diagnosis.where(*first.member->process, first.site), names_of(wait.absent));
  const std::string communicator = communicator_name(diagnosis, *wait.communicator);
  if (wait.operation == nullptr) return fmt::format("{} to join {}", start, communicator);
  if (wire::is_transfer(wait.operation->kind))
    return fmt::format("{} to match {} on {}", start, describe(*wait.operation), communicator);
  return fmt::format("{} to join {}, collective {} on {}", start, describe(*wait.operation), wait.operation->sequence,
                     communicator);
}

const Event* last_call(const Process& process) {
  const Event* last = nullptr;
  for (const auto* events : {&process.trace.calls, &process.trace.collectives}) {
    for (const Event* call : *events) {
      // Watchdogs go on polling, wherever the program is.
      if (call->kind == Kind::kPollEvent || call->kind == Kind::kPollStream || call->has(wire::kInsideNccl) ||
          (call->site.python == 0 && call->site.native == 0))
        continue;
      if (last == nullptr ||
          std::pair(call->site.python != 0, call->begin) > std::pair(last->site.python != 0, last->begin))
        last = call;
    }
  }
  return last;
}

std::vector<const Wait*> claim_waits_on(Diagnosis& diagnosis, const Processes& causes) {
  std::set<const Process*> reached(causes.begin(), causes.end());
  std::set<const Wait*> seen;
  std::vector<const Wait*> claimed;
  for (bool grew = true; std::exchange(grew, false);) {
    for (const Wait& wait : diagnosis.waits) {
      if (seen.contains(&wait) || std::none_of(wait.absent.begin(), wait.absent.end(),
                                               [&](const Process* process) { return reached.contains(process); }))
        continue;
      grew = seen.insert(&wait).second;
      claimed.push_back(&wait);
      for (const Process* waiter : waiters_of(wait)) {
        reached.insert(waiter);
        diagnosis.account_for(*waiter);
      }
    }
  }
  return claimed;
}

void add_waits(const Diagnosis& diagnosis, const std::vector<const Wait*>& waits, Finding& finding) {
  constexpr size_t kMostShown = 4;
  Processes all, further;
  for (size_t i = 0; i < waits.size(); ++i) {
    const Processes waiters = waiters_of(*waits[i]);
    all.insert(all.end(), waiters.begin(), waiters.end());
    if (i < kMostShown)
      finding.evidence.push_back(describe(diagnosis, *waits[i]));
    else
      further.insert(further.end(), waiters.begin(), waiters.end());
  }
  if (!further.empty())
    finding.evidence.push_back(
        fmt::format("{} hold up {} in turn", counted(waits.size() - kMostShown, "more wait"), names_of(further)));
  finding.data.emplace_back("waiting_ranks", ranks_of(all));
}

std::vector<std::string> transport_settings(const Process& process) {
  std::set<std::string> settings;
  for (const auto& entry : process.trace.all<wire::Variable>()) {
    if (entry.tail.starts_with("NCCL_")) settings.emplace(first_line(entry.tail, 80));
  }
  return {settings.begin(), settings.end()};
}

}  // namespace gputrace
