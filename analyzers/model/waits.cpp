#include "analyzers/model/waits.hpp"

#include <algorithm>

#include "analyzers/model/incidents.hpp"

namespace gputrace {
namespace {

class WaitFinder {
 public:
  explicit WaitFinder(const Job& job) : job_(job) {}

  void check_collectives(const Communicator& communicator) {
    uint64_t fewest = UINT64_MAX;
    for (const Member* member : communicator.members) fewest = std::min(fewest, member->record.collectives);
    Wait wait{&communicator};
    for (const Member* member : communicator.members) {
      if (member->record.collectives == fewest) {
        wait.absent.push_back(member->process);
        continue;
      }
      // The root of a broadcast may get past it alone, and be stuck in a later one.
      for (auto operation = std::partition_point(member->collectives.begin(), member->collectives.end(),
                                                 [&](const Operation& o) { return o.sequence <= fewest; });
           operation != member->collectives.end() && !add_waiter(wait, *member, *operation);) {
        ++operation;
      }
    }
    conclude(std::move(wait));
  }

  void check_transfers(const Member& member) {
    for (const auto& [channel, operations] : member.transfers) {
      const Member* peer = member.communicator->member(channel.second);
      if (peer == nullptr || operations.empty()) continue;
      const auto opposite = peer->transfers.find(
          {channel.first == wire::Operation::kSend ? wire::Operation::kReceive : wire::Operation::kSend,
           member.record.rank});
      const bool has_any = opposite != peer->transfers.end() && !opposite->second.empty();
      if (!has_any && peer->process->lost_operations) continue;
      const uint64_t matched = has_any ? opposite->second.back().sequence : 0;
      Wait wait{member.communicator, nullptr, {}, {peer->process}};
      for (const Operation& operation : operations) {
        if (operation.sequence > matched && add_waiter(wait, member, operation)) break;
      }
      conclude(std::move(wait));
    }
  }

  void check_creation(const Communicator& communicator) {
    Wait wait{&communicator};
    std::set<const Process*> present;
    bool numbered_like_job = communicator.size == job_.world_size;
    for (const Member* member : communicator.members) {
      present.insert(member->process);
      numbered_like_job &= member->process->rank == member->record.rank;
      if (member->stuck_creating)
        add(wait, {member, member->record.site, true}, member->process->trace.time_ns(member->record.ticks));
    }
    if (wait.waiters.empty()) return;
    if (communicator.members.front()->record.origin == wire::Origin::kSplit && communicator.parent != nullptr) {
      // All members of the parent must call a split, whatever their colour.
      for (const Member* member : communicator.parent->members) {
        const std::vector<const Event*>& calls = member->process->trace.collectives;
        const bool is_creating = !calls.empty() && calls.back()->kind == Kind::kCreateCommunicator;
        if (!present.contains(member->process) && !is_creating) wait.absent.push_back(member->process);
      }
    } else if (numbered_like_job) {
      for (int rank = 0; rank < job_.world_size; ++rank) {
        const Process* process = job_.process_of_rank(rank);
        if (process != nullptr && !present.contains(process)) wait.absent.push_back(process);
      }
    }
    conclude(std::move(wait));
  }

  std::vector<Wait> waits;

 private:
  bool add_waiter(Wait& wait, const Member& member, const Operation& operation) {
    const Unfinished* unfinished = unfinished_of(member, operation);
    if (unfinished == nullptr || !unfinished->awaited) return false;
    if (wait.operation == nullptr) wait.operation = &operation;
    add(wait, {&member, operation.site, unfinished->blocks_host}, operation.called_ns);
    return true;
  }

  void add(Wait& wait, Wait::Waiter waiter, int64_t since_ns) {
    const Process& process = *waiter.member->process;
    if (process.succeeded()) return;
    wait.waiters.push_back(waiter);
    wait.timed_out |= is_victim_of_wait(process);
    wait.waited_ns = std::max(wait.waited_ns, time_waited(job_, process, since_ns));
  }

  void conclude(Wait wait) {
    if (wait.waiters.empty() || wait.absent.empty()) return;
    // When everything was killed at once, some rank is always a step behind.
    const bool outlived = std::any_of(wait.waiters.begin(), wait.waiters.end(), [](const Wait::Waiter& waiter) {
      return !waiter.member->process->ended() || waiter.member->process->signal_from_parent;
    });
    const bool gone = std::any_of(wait.absent.begin(), wait.absent.end(), [&](const Process* process) {
      return ended_by_itself(*process) && (outlived || process->exit_code);
    });
    if (wait.waited_ns >= kLongWait || wait.timed_out || gone) waits.push_back(std::move(wait));
  }

  const Job& job_;
};

}  // namespace

int64_t time_waited(const Job& job, const Process& process, int64_t since_ns) {
  if (process.state == State::kRunning && process.trace.read_on_own_host) return process.trace.read_ns - since_ns;
  const int64_t seen = process.ended_ns.value_or(process.last_seen_ns) - since_ns;
  // Another host's clock may differ from ours, so silence counts only if the whole job has been silent.
  return process.ended() ? seen : std::max(seen, process.trace.read_ns - job.last_seen_ns);
}

const Unfinished* unfinished_of(const Member& member, const Operation& operation) {
  return operation.unfinished != 0 ? &member.process->unfinished[operation.unfinished - 1] : nullptr;
}

bool ended_by_itself(const Process& process) {
  return process.ended() && !process.signal_from_parent && !is_victim_of_wait(process);
}

std::vector<Wait> find_waits(const Job& job) {
  WaitFinder finder(job);
  for (const Communicator& communicator : job.communicators) {
    finder.check_creation(communicator);
    finder.check_collectives(communicator);
    for (const Member* member : communicator.members) finder.check_transfers(*member);
  }
  return std::move(finder.waits);
}

}  // namespace gputrace
