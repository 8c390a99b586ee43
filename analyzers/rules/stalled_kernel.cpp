#include <algorithm>

#include "analyzers/rules/rule.hpp"
#include "analyzers/rules/shared/absentees.hpp"

namespace gputrace::rules::stalled_kernel {
namespace {

// A kernel that waits for its peers counts as an ordinary stalled kernel once all the peers have launched it.
bool is_behind_a_kernel(const Analysis& analysis, const Stall& stall) {
  if (stall.gathering == nullptr)
    return stall.waiter.process->provenance.is_traced || !stall.waiter.wait->batches.empty();
  const Gathering::Party& party = stall.gathering->parties.front();
  return party.kernel != nullptr && !party.process->kernel(party.kernel->kernel).meanings.has(Meaning::kIsNccl) &&
         !may_wait_for_untraced(analysis, stall);
}

// ncclCommAbort on one rank ends its peers' collectives, after which the peers seem to wait only for kernels. That is
// not a stall if the abort was caused by a missing rank.
bool was_released_by_a_peer(const Analysis& analysis, const Stall& stall) {
  const Process& process = *stall.waiter.process;
  const Wait& wait = *stall.waiter.wait;
  if (wait.is_open && !process.ended()) return false;
  const int64_t ended_ns = job_time(process, wait.since_ns + length_of(analysis.job, process, wait));
  const auto has_just_aborted = [&](const Member* peer) {
    return peer->process != &process && peer->state == MemberState::kAborted &&
           std::abs(job_time(*peer->process, peer->closed_ns) - ended_ns) < kLongWait;
  };
  const bool follows_an_abort = std::ranges::any_of(process.members, [&](const Member& member) {
    return std::ranges::any_of(member.communicator->members, has_just_aborted);
  });
  return follows_an_abort && std::ranges::any_of(analysis.waits.absentees(), [&](const Absentee& absentee) {
           return absentee.process != &process && absentee.is_certain && absentee.held_up_for_long;
         });
}

void list_kernels(const Analysis& analysis, const Stall& stall, Finding& finding) {
  constexpr size_t kMostRows = 8;
  const Process& process = *stall.waiter.process;
  std::vector<Facts> listed;
  if (stall.kernels.size() > 1) finding.table = {{"launched at", "kernel"}};
  for (const Work& work : stall.kernels) {
    const std::string place = analysis.where(process, work.site), name = describe(process, work);
    listed.push_back({{"kernel", name}, {"location", place}});
    if (stall.kernels.size() > 1 && listed.size() <= kMostRows) finding.table.push_back({place, name});
  }
  finding.data = {
      {"kernel", stall.kernels.empty() ? std::nullopt : std::optional(describe(process, stall.kernels.front()))},
      {"waited_seconds", stall.waiter.waited_ns / kSecond},
      {"suspects", listed}};
}

Finding describe_stall(const Analysis& analysis, const Stall& stall, bool timed_out) {
  const auto& [process, wait, waited_ns] = stall.waiter;
  const std::vector<Work>& kernels = stall.kernels;
  const std::string what = kernels.size() == 1 ? describe(*process, kernels.front()) : "work";
  Finding finding{.severity = timed_out ? Severity::kError : Severity::kWarning,
                  .confidence = Confidence::kProbable,
                  .category = kernels.empty() ? Category::kUnknown : Category::kCode,
                  .summary = fmt::format("{} on {} has not finished in {}", what, gpu_name(*process, wait->device),
                                         duration(waited_ns)),
                  .fix = "if it is not meant to take that long, check it for a loop or a wait that never ends",
                  .culprits = {{process, wait->device}},
                  .place = {process, kernels.empty() ? wait->site : kernels.front().site},
                  .merge_key = what,
                  .explains = {.standstills = {process}}};
  if (kernels.size() > 1) {
    finding.summary += fmt::format("; it is probably one of {} kernels, of which the first is {}", kernels.size(),
                                   describe(*process, kernels.front()));
    finding.fix =
        "run with CUDA_LAUNCH_BLOCKING=1 to single out the kernel; then check it for a loop or a wait that never ends";
  }
  if (!process->provenance.is_traced) {
    const Operation& operation = process->batches[wait->batches.front()].items.front().operation;
    finding.summary = fmt::format("{} has probably stopped: the other ranks are through {}, and it is not",
                                  gpu_name(*process, wait->device), describe(*process, operation));
    finding.fix =
        "look for Xids in `dmesg` on its host, and restart the job; if it stops at the same step again, "
        "look for a kernel that fails or never ends";
    finding.merge_key = "";
    finding.is_alike_anywhere = true;
  } else if (wait->grip != Grip::kWatched)
    finding.evidence.push_back(fmt::format("the host waits for it at {}", analysis.where(*process, wait->site)));
  list_kernels(analysis, stall, finding);
  return finding;
}

Stall with_graphs_opened(Stall stall) {
  const Process& process = *stall.waiter.process;
  for (const Work& work : std::exchange(stall.kernels, {})) {
    const auto graph = process.graphs.find(work.graph);
    if (graph == process.graphs.end()) {
      stall.kernels.push_back(work);
      continue;
    }
    for (const Call& launch : graph->second)
      stall.kernels.push_back({launch.as<Call::Launch>().kernel, launch.site, work.launched_ns, work.graph});
  }
  return stall;
}

Findings check(const Analysis& analysis) {
  // Of a process's waits, the one with the fewest kernels in doubt says most.
  std::map<const Process*, const Stall*> by_process;
  for (const Stall& stall : analysis.waits.stalls()) {
    if (!is_behind_a_kernel(analysis, stall) || was_released_by_a_peer(analysis, stall)) continue;
    const auto doubt = [](const Stall& one) { return std::pair(one.kernels.empty(), one.kernels.size()); };
    const Stall*& best = by_process[stall.waiter.process];
    if (best == nullptr || doubt(stall) < doubt(*best)) best = &stall;
  }
  if (by_process.empty()) return {};
  Processes stuck;
  std::vector<Waiter> waiters;
  for (const auto& [process, stall] : by_process) {
    stuck.push_back(process);
    waiters.push_back(stall->waiter);
  }
  const bool timed_out = analysis.timed_out(waiters) || analysis.timed_out(analysis.waits.waiting_for(stuck).waiters);
  Findings found;
  for (const Process* process : in_rank_order(stuck))
    found.push_back(describe_stall(analysis, with_graphs_opened(*by_process.at(process)), timed_out));
  return found;
}

}  // namespace

extern const Rule kRule{
    .name = "stalled-kernel",
    .meaning =
        "A thread has long waited for GPU work that is not a collective. The finding gives the kernels that were not "
        "seen to finish, and their lines. A kernel may be meant to run that long, so this is a warning after 5 s, and "
        "an error once a timeout has ended the job.",
    .example = "A kernel's loop never ends on some input, and the job stands at loss.item().",
    .fix = "Check the kernel's loops and barriers. CUDA_LAUNCH_BLOCKING=1 narrows several kernels to one.",
    .data = "kernel, waited_seconds, waiting_ranks, suspects: kernel, location",
    .depth = Depth::kStuckGpu,
    .means_hang = true,
    .reads_logs = true,
    .may_be_the_machines = true,
    .check = check};

}  // namespace gputrace::rules::stalled_kernel
