#include "analyzers/blame/incident_kinds.hpp"

#include <algorithm>
#include <csignal>

#include "analyzers/blame/time.hpp"

namespace gputrace {
namespace {

// What terminals and schedulers send. Slurm's users choose the last three to be warned of a time limit or a requeue.
bool is_request_to_stop(int signal) {
  return signal == SIGTERM || signal == SIGINT || signal == SIGHUP || signal == SIGQUIT || signal == SIGUSR1 ||
         signal == SIGUSR2 || signal == SIGXCPU;
}

// Whether some rank had not even called an operation that the process has in flight.
bool misses_a_peer(const Process& process) {
  return std::ranges::any_of(process.batches, [&](const Batch& batch) {
    const auto& [id, operation] = batch.items.front();
    const Member* member = process.member(id);
    const auto is_behind = [sequence = operation.sequence](const Member* other) {
      return other->collective_count < sequence;
    };
    return member != nullptr && !is_transfer(operation.kind) &&
           std::ranges::any_of(member->communicator->members, is_behind);
  });
}

// Whether a wait ended in a timeout that no message reports. The sign is that, after a real wait, a watchdog aborts the
// communicator or the process.
bool gave_up_on(const Job& job, const Process& process, const Wait& wait, const Incident& incident) {
  // PyTorch's watchdog polls for the start of a collective before it polls for its end.
  const bool is_for_ranks =
      waits_for_other_ranks(process, wait) || (wait.grip == Grip::kWatched && !process.batches.empty());
  if (wait.failed || !is_for_ranks) return false;
  const int64_t length_ns = length_of(job, process, wait);
  // PyTorch also calls ncclCommAbort on every exit, so an abort means a timeout only after a wait of some length.
  const bool waited_in_vain =
      length_ns >= kLongWait || (length_ns >= kSecond / 4 && (misses_a_peer(process) || wait.kind != WaitKind::kGpu));
  if (wait.abandoned && wait.seen_ns <= incident.time_ns && waited_in_vain &&
      (wait.grip != Grip::kWatched || incident.failure() != nullptr))
    return true;

  const Exception* failure = incident.failure();
  const bool is_silent = failure == nullptr || failure->how == Raised::kAbort || failure->means(Meaning::kTimedOut);
  if (!is_silent || process.signal.value_or(SIGABRT) != SIGABRT) return false;
  if (failure == nullptr)
    return length_ns >= kLongWait && (wait.grip != Grip::kWatched || wait.abandoned || process.signal);
  // If only a watchdog polls, the program's own threads are not blocked, and their failures are not timeouts.
  const bool is_by_program = failure->thread == process.pid || process.progress_ns.contains(failure->thread);
  if (wait.grip == Grip::kWatched) return !is_by_program && (failure->thread == wait.thread || length_ns >= kLongWait);
  return length_ns >= (failure->thread == wait.thread ? kSecond / 2 : kLongWait);
}

// DeepEP's kernels, among others, trap when their peers have not come for a long time.
bool trapped_after_waiting(const Process& process, const Incident& incident) {
  if (!incident.call_returned(cuda_result::kLaunchFailure) && !incident.call_returned(cuda_result::kAssert) &&
      !incident.call_returned(cuda_result::kIllegalInstruction))
    return false;
  return std::ranges::any_of(process.waits, [&](const Wait& wait) {
    return wait.failed && wait.seen_ns - wait.since_ns >= kLongWait &&
           std::ranges::any_of(wait.kernels, [&](const Work& work) {
             return process.kernel(work.kernel).meanings.has(Meaning::kWaitsForPeers);
           });
  });
}

Incident::Kind kind_of(const Job& job, const Process& process, const Incident& incident) {
  // NCCL calls every bad InfiniBand completion a remote error, and some releases call a peer's end a system error.
  if (incident.nccl_cause == Meaning::kPeerClosed || incident.nccl_cause == Meaning::kConnectionRefused)
    return Incident::Kind::kLostPeer;
  if (incident.nccl_cause == Meaning::kLocalProtection) return Incident::Kind::kOwn;
  if (incident.printed_cuda_result() != 0) return Incident::Kind::kOwn;
  if (incident.nccl_returned(nccl_result::kRemoteError)) return Incident::Kind::kLostPeer;
  if (incident.nccl_returned(nccl_result::kTimeout) || trapped_after_waiting(process, incident))
    return Incident::Kind::kTimeout;
  if (incident.nccl_returned(nccl_result::kSystemError) || (incident.call != nullptr && !incident.call->is_nccl()))
    return Incident::Kind::kOwn;
  // A log has NCCL's message but not its result code. Bad InfiniBand completions count as a lost peer.
  if (incident.call == nullptr && !process.provenance.is_traced && incident.nccl_cause) {
    const bool is_remote =
        incident.nccl_cause >= Meaning::kRetriesExceeded && incident.nccl_cause <= Meaning::kBadCompletion;
    return is_remote ? Incident::Kind::kLostPeer : Incident::Kind::kOwn;
  }
  if (incident.means(Meaning::kBetweenRanks) && incident.means(Meaning::kTimedOut)) return Incident::Kind::kTimeout;
  if (std::ranges::any_of(process.waits, [&](const Wait& wait) { return gave_up_on(job, process, wait, incident); }))
    return Incident::Kind::kTimeout;
  if (incident.means(Meaning::kBetweenRanks) && incident.means(Meaning::kConnectionLost))
    return Incident::Kind::kLostPeer;
  return Incident::Kind::kOwn;
}

}  // namespace

bool was_asked_to_stop(const Process& process) {
  const bool raised_interruption = std::ranges::any_of(process.exceptions, [](const Exception& exception) {
    return exception.how == Raised::kUncaught && exception.means(Meaning::kInterrupted);
  });
  // Shells and signal handlers exit with 128 plus the signal.
  const int signal = process.signal.value_or(std::max(process.exit_code.value_or(0), 0) - 128);
  return process.ended() && (raised_interruption || is_request_to_stop(signal));
}

bool waits_for_other_ranks(const Process& process, const Wait& wait) {
  return wait.kind != WaitKind::kGpu || !wait.batches.empty() || !wait.maybe_batches.empty() ||
         std::ranges::any_of(wait.kernels, [&](const Work& work) {
           return process.kernel(work.kernel).meanings.has(Meaning::kWaitsForPeers);
         });
}

void classify_incidents(const Job& job, Process& process) {
  for (auto incident = process.incidents.rbegin(); incident != process.incidents.rend(); ++incident) {
    if (incident->kind != Incident::Kind::kOwn) continue;
    incident->kind = kind_of(job, process, *incident);
    const bool is_dismissal =
        process.meanings.has(Meaning::kExitsOneWhenDismissed) && process.exit_code == 1 && !incident->relayed;
    const bool follows_a_signal =
        process.signalled_ns && incident->time_ns > *process.signalled_ns && incident->exception == nullptr;
    const bool follows_giving_up = process.gave_up_ns.has_value();
    const bool is_only_a_stop = incident->is_only_an_ending() && was_asked_to_stop(process);
    if (incident->kind == Incident::Kind::kOwn &&
        (is_dismissal || follows_a_signal || follows_giving_up || is_only_a_stop))
      incident->kind = Incident::Kind::kSecondHand;
    if (incident->kind != Incident::Kind::kTimeout || process.gave_up_ns) continue;
    process.gave_up_ns = incident->time_ns;
    // A watchdog may spend a minute on its dumps before it ends the process, so date the timeout by the end of the
    // wait.
    for (const Wait& wait : process.waits) {
      const bool ended_earlier = !wait.is_open && wait.seen_ns - wait.since_ns >= kSecond;
      if (ended_earlier) process.gave_up_ns = std::min(*process.gave_up_ns, wait.seen_ns);
    }
  }
}

}  // namespace gputrace
