#include "analyzers/model/job.hpp"

#include <algorithm>
#include <set>
#include <unordered_map>

#include "analyzers/model/incidents.hpp"

namespace gputrace {
namespace {

// Equal pids on different hosts, or in different containers, are different processes.
auto process_key(const wire::Identity& identity, int pid) {
  return std::tuple(field_text(identity.host), field_text(identity.boot_id), identity.pid_namespace, pid);
}

// A launcher signals all its workers, also one that has just died by itself and is not yet reaped.
void apply_ending(const Process& parent, const std::vector<wire::ChildEvent>& events, Process& child) {
  std::optional<int64_t> first_sent_ns;
  std::set<int> sent;
  for (const wire::ChildEvent& event : events) {
    const int64_t time_ns = parent.trace.time_ns(event.ticks);
    if (event.action == wire::ChildAction::kDiedOfSignal) {
      child.state = State::kKilled;
      child.signal = event.signal;
      child.exit_code.reset();
      if (!child.ended_ns) child.ended_ns = time_ns;
    } else if (!child.ended_ns || time_ns < *child.ended_ns) {
      if (!first_sent_ns) child.signal_from_parent = event.signal, first_sent_ns = time_ns;
      sent.insert(event.signal);
    }
  }
  if (child.signal && first_sent_ns && !sent.contains(*child.signal) && child.last_seen_ns < *first_sent_ns)
    child.signal_from_parent.reset();
}

// Wrapper scripts, loader workers and other helpers share a rank's variables. The rank is the one that did the most.
int claim_to_rank(const Process& process) {
  if (process.is_launcher) return 0;
  if (!process.members.empty()) return 5;
  if (process.trace.has(wire::kForkedAfterInit)) return 1;
  if (process.trace.has(wire::kUsedGpu)) return 4;
  return process.trace.has(wire::kUncaughtFailure) ? 3 : 2;
}

// Ranks order by key, then by their rank in the parent. Needed only if the communicator was never used.
void number_split(std::vector<Member*>& members) {
  const auto parent_rank = [](const Member* member) {
    const auto parent = member->process->trace.find<wire::Communicator>(member->record.parent);
    return parent ? parent->rank : 0;
  };
  std::sort(members.begin(), members.end(), [&](const Member* a, const Member* b) {
    return std::pair(a->record.key, parent_rank(a)) < std::pair(b->record.key, parent_rank(b));
  });
  for (size_t rank = 0; rank < members.size(); ++rank) members[rank]->record.rank = static_cast<int>(rank);
}

}  // namespace

const Member* Communicator::member(int rank) const {
  const auto found = std::partition_point(members.begin(), members.end(),
                                          [&](const Member* member) { return member->record.rank < rank; });
  return found != members.end() && (*found)->record.rank == rank ? *found : nullptr;
}

Job::Job(std::vector<std::unique_ptr<Process>> all) : processes(std::move(all)) {
  std::sort(processes.begin(), processes.end(), [](const auto& a, const auto& b) {
    return std::pair(a->trace.header.clock.origin_ns, a->identity().pid) <
           std::pair(b->trace.header.clock.origin_ns, b->identity().pid);
  });
  link_families();
  join_communicators();
  assign_ranks();
  for (const auto& process : processes) {
    last_seen_ns = std::max(last_seen_ns, process->last_seen_ns);
    all_ended &= process->ended() || process->is_launcher;
    for (const wire::Device& device : process->devices) {
      if (process->used(device.ordinal)) used_gpus_.insert(field_text(device.uuid));
    }
  }
  std::stable_sort(processes.begin(), processes.end(),
                   [](const auto& a, const auto& b) { return a->rank.value_or(INT_MAX) < b->rank.value_or(INT_MAX); });
}

const Process* Job::process_of_rank(int rank) const {
  const auto found = by_rank_.find(rank);
  return found != by_rank_.end() ? found->second : nullptr;
}

void Job::link_families() {
  std::map<decltype(process_key({}, 0)), Process*> by_pid;
  for (const auto& process : processes) {
    Process*& known = by_pid[process_key(process->identity(), process->identity().pid)];
    // The same process again: it replaced its program, and did not die.
    if (known != nullptr && known->identity().process_start == process->identity().process_start && !known->exit_code) {
      known->state = State::kExited;
      known->exit_code = 0;
      known->rank.reset();
    }
    known = process.get();
  }
  const auto relative = [&](const Process& process, int pid) {
    const auto found = by_pid.find(process_key(process.identity(), pid));
    return found != by_pid.end() && found->second != &process ? found->second : nullptr;
  };
  for (const auto& process : processes) {
    std::map<int, std::vector<wire::ChildEvent>> events_by_pid;
    for (const auto& event : process->trace.all<wire::ChildEvent>()) events_by_pid[event.pid].push_back(event);
    for (const auto& [pid, events] : events_by_pid) {
      process->is_launcher |= !process->trace.has(wire::kUsedGpu);
      if (Process* child = relative(*process, pid)) apply_ending(*process, events, *child);
    }
    if (Process* parent = relative(*process, process->identity().parent_pid)) {
      process->parent = parent;
      parent->is_launcher |= parent->used_devices == 0 && parent->members.empty() &&
                             process->trace.has(wire::kUsedGpu) && !process->trace.has(wire::kForkedAfterInit);
    }
  }
  for (const auto& process : processes) find_incidents(*process);
  for (const auto& process : processes) {
    if (Process* parent = relative(*process, process->identity().parent_pid)) adopt_relayed_failures(*process, *parent);
  }
  for (const auto& process : processes) {
    // A launcher's own exception is news, unless it raised it while ending its workers.
    const bool ended_workers = process->is_launcher && !process->trace.all<wire::ChildEvent>().empty();
    for (Incident& incident : process->incidents) {
      incident.second_hand |=
          process->is_launcher && incident.call == nullptr && (incident.exception == nullptr || ended_workers);
    }
  }
}

void Job::join_communicators() {
  std::unordered_map<uint64_t, uint64_t> aliases;
  for (const auto& process : processes) {
    for (const Member& member : process->members) {
      if (member.record.alias != 0) aliases[member.record.alias] = member.record.identity;
    }
  }
  std::unordered_map<uint64_t, size_t> index_of;
  std::vector<std::vector<Member*>> groups;
  for (const auto& process : processes) {
    for (Member& member : process->members) {
      member.process = process.get();
      const auto alias = aliases.find(member.record.identity);
      const auto [entry, is_new] =
          index_of.emplace(alias != aliases.end() ? alias->second : member.record.identity, groups.size());
      if (is_new) groups.emplace_back();
      groups[entry->second].push_back(&member);
    }
  }
  for (std::vector<Member*>& members : groups) {
    Communicator& communicator = communicators.emplace_back();
    for (Member* member : members) {
      member->communicator = &communicator;
      communicator.size = std::max(communicator.size, member->record.size);
    }
    const auto unplaced = [](const Member* member) { return member->record.rank < 0; };
    if (std::any_of(members.begin(), members.end(), unplaced) &&
        (communicator.size == 0 || communicator.size == static_cast<int>(members.size())))
      number_split(members);
    std::stable_sort(members.begin(), members.end(),
                     [](const Member* a, const Member* b) { return a->record.rank < b->record.rank; });
    communicator.members.assign(members.begin(), members.end());
  }
  for (Communicator& communicator : communicators) {
    const Member& first = *communicator.members.front();
    const std::vector<Member>& own = first.process->members;
    const auto parent = std::partition_point(own.begin(), own.end(),
                                             [&](const Member& other) { return other.id < first.record.parent; });
    if (parent != own.end() && parent->id == first.record.parent) communicator.parent = parent->communicator;
  }
}

void Job::assign_ranks() {
  std::map<int, int> best_claims;
  for (const auto& process : processes) {
    if (process->rank) best_claims[*process->rank] = std::max(best_claims[*process->rank], claim_to_rank(*process));
  }
  for (const auto& process : processes) {
    if (!process->rank) continue;
    if (!process->is_launcher && claim_to_rank(*process) == best_claims[*process->rank]) {
      world_size = std::max(world_size, process->identity().world_size);
      continue;
    }
    process->rank.reset();
    for (Incident& incident : process->incidents)
      incident.second_hand |= !incident.relayed && !process->trace.has(wire::kUsedGpu);
  }
  // Without usable variables, the largest communicator with one member per process numbers the job.
  const Communicator* world = nullptr;
  std::set<int> ranks;
  for (const Communicator& communicator : communicators) {
    std::set<const Process*> owners;
    for (const Member* member : communicator.members) owners.insert(member->process);
    const bool spans_processes = owners.size() == communicator.members.size() &&
                                 communicator.members.front()->record.origin != wire::Origin::kInitAll;
    if (spans_processes && communicator.size > (world != nullptr ? world->size : 1)) world = &communicator;
  }
  if (world != nullptr && !std::all_of(world->members.begin(), world->members.end(), [&](const Member* member) {
        return member->process->rank && ranks.insert(*member->process->rank).second;
      })) {
    world_size = world->size;
    for (const auto& process : processes) {
      const auto own = std::find_if(process->members.begin(), process->members.end(),
                                    [&](const Member& member) { return member.communicator == world; });
      if (own != process->members.end())
        process->rank = own->record.rank;
      else if (process->rank && world->member(*process->rank) != nullptr)
        process->rank.reset();
    }
  }
  if (world != nullptr) world_size = std::max(world_size, world->size);
  for (const auto& process : processes) {
    if (!process->rank) continue;
    const Process*& holder = by_rank_[*process->rank];
    if (holder == nullptr || holder->members.empty() || !process->members.empty()) holder = process.get();
  }
}

}  // namespace gputrace
