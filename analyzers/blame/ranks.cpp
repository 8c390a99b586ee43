// Decides which process is which rank of which world. Environment variables are only a claim, so communicators outweigh
// them.
#include <algorithm>

#include "analyzers/blame/steps.hpp"

namespace gputrace {
namespace {

// Wrapper scripts, loader workers and other helpers share a rank's variables. The rank is the one that did the most.
int claim_to_rank(const Process& process) {
  if (process.is_launcher) return 0;
  if (!process.members.empty()) return 6;
  if (process.forked_after_start) return 1;
  const Process* parent = process.parent;
  const bool serves_parent =
      parent != nullptr && !parent->is_launcher && parent->declared.rank == process.declared.rank;
  if (process.called_gpu) return serves_parent ? 4 : 5;
  return std::ranges::count(process.exceptions, Raised::kUncaught, &Exception::how) != 0 ? 3 : 2;
}

bool lived_together(const Process& one, const Process& other) {
  const auto ended_before = [](const Process& first, const Process& second) {
    return first.ended() && first.last_seen_ns < second.started_ns;
  };
  return !ended_before(one, other) && !ended_before(other, one);
}

bool spans_processes(const Communicator& communicator) {
  std::set<const Process*> owners;
  for (const Member* member : communicator.members) owners.insert(member->process);
  return communicator.size > 1 && owners.size() == communicator.members.size() &&
         communicator.members.front()->origin != Origin::kInitAll;
}

class Numbering {
 public:
  explicit Numbering(Job& job) : job_(job) {
    for (const auto& process : job.processes) writable_[process.get()] = process.get();
  }

  void run() {
    take_declared_ranks();
    merge_declared_worlds();
    // Go from the oldest communicator on: one that links two worlds is created after them, and may be larger than
    // either.
    for (const Communicator& communicator : job_.communicators) {
      const auto has_no_rank = [](const Member* member) { return !member->process->rank; };
      if (std::ranges::any_of(communicator.members, has_no_rank) && spans_processes(communicator) &&
          !lies_within_a_larger(communicator))
        number_by(communicator);
    }
    publish();
  }

 private:
  struct Group {
    int size;
    std::multimap<int, Process*> by_rank;
  };

  void take_declared_ranks() {
    using Slot = std::tuple<uint64_t, int, int>;
    const auto slot_of = [](const Process& process) {
      return Slot(process.declared.rendezvous, process.declared.world_size, process.declared.rank);
    };
    std::map<Slot, int> best_claims;
    // Workers that one task started, as mp.spawn does under srun, all inherit the task's number.
    std::map<std::tuple<Slot, uint64_t, int>, Processes> broods;
    for (const auto& process : job_.processes) {
      int& best = best_claims[slot_of(*process)];
      best = std::max(best, claim_to_rank(*process));
      if (!process->members.empty())
        broods[{slot_of(*process), process->pid_space, process->parent_pid}].push_back(process.get());
    }
    for (const auto& process : job_.processes) {
      if (process->declared.rank < 0 || process->is_launcher ||
          claim_to_rank(*process) != best_claims[slot_of(*process)])
        continue;
      const Processes& brood = broods[{slot_of(*process), process->pid_space, process->parent_pid}];
      if (brood.size() > 1 && lived_together(*brood.front(), *brood.back())) continue;
      process->rank = process->declared.rank;
      group_of_[process.get()] = groups_.size();
      groups_.push_back({std::max(process->declared.world_size, 0), {{process->declared.rank, process.get()}}});
    }
  }

  // Merges by the strongest sign of belonging together first. Two processes with the same rank are never merged.
  void merge_declared_worlds() {
    const auto counts_as_declared = [](const Member& member) {
      return member.rank == member.process->declared.rank && member.size == member.process->declared.world_size;
    };
    merge_by([&](const Process& process, auto&& add) {
      for (const Member& member : process.members) {
        if (counts_as_declared(member)) add(process.declared.rendezvous, member.identity);
      }
    });
    merge_by([](const Process& process, auto&& add) {
      add(process.declared.rendezvous, process.pid_space + process.parent_pid);
    });
    merge_by([](const Process& process, auto&& add) {
      add(process.declared.rendezvous, std::hash<std::string>()(process.declared.run));
    });
    merge_by([](const Process& process, auto&& add) { add(process.declared.rendezvous, 0); });
    merge_by([](const Process& process, auto&& add) {
      for (const Member& member : process.members) add(0, member.identity);
    });
    merge_by([](const Process&, auto&& add) { add(0, 0); });
  }

  template <class ListKeys>
  void merge_by(ListKeys list_keys) {
    std::map<std::tuple<int, uint64_t, uint64_t>, const Process*> first_with;
    for (const auto& process : job_.processes) {
      if (!process->rank) continue;
      list_keys(*process, [&](uint64_t one, uint64_t other) {
        const Process* first =
            first_with.try_emplace({process->declared.world_size, one, other}, process.get()).first->second;
        merge(group_of_[first], group_of_[process.get()]);
      });
    }
  }

  static bool is_taken(const Group& group, int rank, const Process& newcomer) {
    const auto [first, last] = group.by_rank.equal_range(rank);
    return std::any_of(first, last, [&](const auto& entry) {
      return !entry.second->members.empty() && !newcomer.members.empty() && lived_together(*entry.second, newcomer);
    });
  }

  void merge(size_t into, size_t from) {
    if (into == from) return;
    if (groups_[into].by_rank.size() < groups_[from].by_rank.size()) std::swap(into, from);
    for (const auto& [rank, process] : groups_[from].by_rank) {
      if (is_taken(groups_[into], rank, *process)) return;
    }
    for (const auto& [rank, process] : groups_[from].by_rank) group_of_[process] = into;
    groups_[into].by_rank.merge(groups_[from].by_rank);
  }

  // A subgroup's communicator may be created before its world's. A communicator that links to another program does not
  // count as the larger one.
  static bool lies_within_a_larger(const Communicator& communicator) {
    return std::ranges::any_of(communicator.members.front()->process->members, [&](const Member& other) {
      const Communicator& larger = *other.communicator;
      const auto is_in_larger = [&](const Member* member) {
        return std::ranges::count(member->process->members, &larger, &Member::communicator) != 0;
      };
      const bool is_one_program = larger.members.front()->process->program == larger.members.back()->process->program;
      return larger.size > communicator.size && is_one_program &&
             std::ranges::all_of(communicator.members, is_in_larger);
    });
  }

  // Gives each process without a rank its rank in this communicator, if that agrees with the ranks already known.
  void number_by(const Communicator& communicator) {
    std::optional<size_t> group;
    for (const Member* member : communicator.members) {
      if (!member->process->rank) continue;
      const size_t own = group_of_[member->process];
      const bool fits = member->process->rank == member->rank && group.value_or(own) == own &&
                        (groups_[own].size == communicator.size || groups_[own].size == 0);
      if (!fits) return;
      group = own;
    }
    if (!group) group = group_awaiting(communicator);
    groups_[*group].size = communicator.size;
    for (const Member* member : communicator.members) {
      Process& process = *writable_.at(member->process);
      if (process.rank || member->rank < 0 || is_taken(groups_[*group], member->rank, process)) continue;
      take_from_helpers(groups_[*group], member->rank);
      process.rank = member->rank;
      group_of_[&process] = *group;
      groups_[*group].by_rank.emplace(member->rank, &process);
    }
  }

  // A world in which no rank has joined a communicator yet is probably the one that this communicator is for.
  size_t group_awaiting(const Communicator& communicator) {
    const auto found = std::ranges::find_if(groups_, [&](const Group& group) {
      const auto has_joined_nothing = [](const auto& entry) { return entry.second->members.empty(); };
      return !group.by_rank.empty() && (group.size == communicator.size || group.size == 0) &&
             std::ranges::all_of(group.by_rank, has_joined_nothing);
    });
    if (found != groups_.end()) return found - groups_.begin();
    groups_.emplace_back();
    return groups_.size() - 1;
  }

  static void take_from_helpers(Group& group, int rank) {
    const auto [first, last] = group.by_rank.equal_range(rank);
    for (auto entry = first; entry != last;) {
      if (entry->second->members.empty()) entry->second->rank.reset();
      entry = entry->second->rank ? std::next(entry) : group.by_rank.erase(entry);
    }
  }

  void publish() {
    std::map<size_t, int> world_of_group;
    for (const auto& process : job_.processes) {
      if (!process->rank) continue;
      const auto [known, is_new] = world_of_group.emplace(group_of_[process.get()], job_.worlds.size());
      if (is_new) job_.worlds.push_back({groups_[known->first].size});
      process->world = known->second;
      World& world = job_.worlds[process->world];
      const Process*& holder = world.by_rank[*process->rank];
      if (holder == nullptr || holder->members.empty() || !process->members.empty()) holder = process.get();
      // A launcher that sets the rank need not set the world size.
      for (const Member& member : process->members) {
        if (groups_[known->first].size == 0 && member.rank == process->rank && member.origin != Origin::kInitAll)
          world.size = std::max(world.size, member.size);
      }
    }
    for (const auto& process : job_.processes) process->among_worlds = job_.worlds.size() > 1;
  }

  Job& job_;
  std::map<const Process*, Process*> writable_;
  std::vector<Group> groups_;
  std::map<const Process*, size_t> group_of_;
};

}  // namespace

void assign_ranks(Job& job) { Numbering(job).run(); }

}  // namespace gputrace
