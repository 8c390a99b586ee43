#include <algorithm>

#include "analyzers/describe/ranks.hpp"
#include "analyzers/model/incidents.hpp"
#include "analyzers/rule.hpp"

namespace gputrace {
namespace {

struct Stall {
  const Communicator* communicator;
  std::vector<std::pair<const Member*, const Unfinished*>> stuck;
  int64_t waited_ns = 0;
  bool timed_out = false;
};

// The first collective that all have called, and that none has been seen to finish.
std::optional<Stall> find_stall(const Diagnosis& diagnosis, const Communicator& communicator) {
  uint64_t finished = 0;
  uint64_t called = UINT64_MAX;
  for (const Member* member : communicator.members) {
    if (member->process->succeeded() || diagnosis.accounted_for.contains(member->process)) return std::nullopt;
    called = std::min(called, member->record.collectives);
  }
  Stall stall{&communicator};
  for (const Member* member : communicator.members) {
    for (const Unfinished& entry : member->process->unfinished) {
      if (&member->process->members[entry.member] != member || !entry.awaited || entry.operation.sequence > called ||
          member->collective(entry.operation.sequence) == nullptr)
        continue;
      if (entry.operation.kind == wire::Operation::kSend || entry.operation.kind == wire::Operation::kReceive) continue;
      stall.stuck.emplace_back(member, &entry);
      stall.waited_ns =
          std::max(stall.waited_ns, time_waited(diagnosis.job, *member->process, member->collectives.back().called_ns));
      stall.timed_out |= is_victim_of_wait(*member->process);
      finished = std::max(finished, entry.operation.sequence - 1);
      break;
    }
  }
  // It cannot finish before the last rank has called it, so the wait counts from then.
  for (const Member* member : communicator.members) {
    const Operation* operation = member->collective(finished + 1);
    if (operation != nullptr && !stall.timed_out)
      stall.waited_ns = std::min(stall.waited_ns, time_waited(diagnosis.job, *member->process, operation->called_ns));
  }
  if (stall.stuck.empty() || (stall.waited_ns < kLongWait && !stall.timed_out)) return std::nullopt;
  return stall;
}

void report_stall(Diagnosis& diagnosis, const Stall& stall) {
  const auto& [first_member, first] = stall.stuck.front();
  const bool over = stall.timed_out || first_member->process->ended();
  std::map<std::string, std::vector<std::pair<const Member*, const Unfinished*>>> by_kernel;
  for (const auto& entry : stall.stuck)
    by_kernel[entry.second->kernel_ahead != 0 ? kernel_name(entry.first->process->trace, entry.second->kernel_ahead)
                                              : ""]
        .push_back(entry);
  // Unobserved is not unfinished. A kernel stands out only where fewer ranks have it than do not.
  auto odd = by_kernel.end();
  for (auto group = by_kernel.begin(); group != by_kernel.end(); ++group) {
    if (!group->first.empty() && (odd == by_kernel.end() || group->second.size() < odd->second.size())) odd = group;
  }
  const bool stands_out =
      odd != by_kernel.end() && (odd->second.size() * 2 < stall.communicator->members.size() ||
                                 (by_kernel.size() == 2 && by_kernel.contains("")) || stall.communicator->size == 1);

  Finding finding{.severity = over ? Severity::kError : Severity::kWarning,
                  .confidence = Confidence::kProbable,
                  .category = Category::kUnknown,
                  .place = {first_member->process, first->operation.site}};
  const std::string start = fmt::format("all ranks called {}, and it has not finished in {}",
                                        describe(first->operation), duration(stall.waited_ns));
  finding.evidence = {fmt::format("collective {} on {}; the ranks agree on it", first->operation.sequence,
                                  communicator_name(diagnosis, *stall.communicator))};
  const std::vector<std::string> settings = transport_settings(*first_member->process);
  if (stands_out) {
    const auto& [member, entry] = odd->second.front();
    for (const auto& [culprit, unused] : odd->second)
      finding.culprits.push_back({culprit->process, culprit->record.device});
    Members holders;
    for (const auto& [holder, unused] : odd->second) holders.push_back(holder);
    finding.summary =
        fmt::format("{}; on {} it is probably held up by the kernel {}", start, names_of(holders), odd->first);
    finding.category = Category::kCode;
    finding.place = {member->process, entry->kernel_site};
    finding.fix = "check that kernel for a loop or a wait that never ends";
  } else {
    finding.summary =
        fmt::format("{}; probably {}", start,
                    odd == by_kernel.end() ? "the transport is stuck" : "an earlier kernel or the transport is stuck");
    if (odd == by_kernel.end()) finding.category = Category::kNetwork;
    finding.evidence.push_back(
        odd == by_kernel.end()
            ? "no unfinished kernel is ahead of it on any rank"
            : fmt::format(
                  "the last kernel ahead of it is {}, launched at {}; whether that finished is unknown", odd->first,
                  diagnosis.where(*odd->second.front().first->process, odd->second.front().second->kernel_site)));
    finding.evidence.push_back(settings.empty() ? "no NCCL transport variable is set"
                                                : fmt::format("NCCL settings: {}", join(settings)));
    finding.fix =
        "run with NCCL_DEBUG=INFO to see the transport; try NCCL_P2P_DISABLE=1 within a node, and check "
        "NCCL_SOCKET_IFNAME and NCCL_IB_HCA between nodes";
  }
  finding.data = {{"sequence", first->operation.sequence},
                  {"kernel", odd != by_kernel.end() ? Fact::Value(odd->first) : Fact::Value()},
                  {"settings", settings}};
  const Processes members = processes_of(stall.communicator->members);
  for (const Process* process : members) diagnosis.account_for(*process);
  claim_waits_on(diagnosis, members);
  diagnosis.report(finding);
}

void check(Diagnosis& diagnosis) {
  std::vector<Stall> stalls;
  for (const Communicator& communicator : diagnosis.job.communicators) {
    // With a trace missing, the absent rank may simply not have called it.
    if (auto stall = communicator.complete() ? find_stall(diagnosis, communicator) : std::nullopt)
      stalls.push_back(std::move(*stall));
  }
  // One that is merely queued behind another stalled one comes after it, and then folds into it.
  const auto is_queued = [](const Stall& stall) {
    return std::any_of(stall.stuck.begin(), stall.stuck.end(),
                       [](const auto& entry) { return !entry.second->behind.empty(); });
  };
  std::stable_partition(stalls.begin(), stalls.end(), [&](const Stall& stall) { return !is_queued(stall); });
  for (const Stall& stall : stalls) {
    const Processes members = processes_of(stall.communicator->members);
    if (std::none_of(members.begin(), members.end(),
                     [&](const Process* process) { return diagnosis.accounted_for.contains(process); }))
      report_stall(diagnosis, stall);
    for (const Process* process : members) diagnosis.account_for(*process);
  }
}

}  // namespace

extern const Rule kStalledCollective{
    .name = "stalled-collective",
    .meaning =
        "All ranks called the same collective, and it does not finish. Either earlier work on one rank's stream never "
        "ends, or the transport is stuck. The category is `code` if a kernel stands out, `network` if no kernel is "
        "ahead on any rank, and otherwise `unknown`.",
    .example = "PCIe peer-to-peer is broken by an IOMMU setting, so the first all_reduce hangs on all ranks.",
    .fix = "Check the kernel that the finding names, or the transport with NCCL_DEBUG=INFO.",
    .data = "sequence, kernel, settings",
    .check = check};

}  // namespace gputrace
