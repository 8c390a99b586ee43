// Follows the graph's waits to their roots.
#include <algorithm>
#include <span>

#include "analyzers/blame/time.hpp"
#include "analyzers/blame/wait_graph.hpp"

namespace gputrace {
namespace {

bool is_in_nccl(const Process& process, const Wait& wait) {
  if (wait.kind != WaitKind::kGpu) return wait.kind != WaitKind::kHost && wait.kind != WaitKind::kInLibrary;
  return std::ranges::any_of(
      wait.kernels, [&](const Work& work) { return process.kernel(work.kernel).meanings.has(Meaning::kIsNccl); });
}

// The wait's kernels that may be unfinished. A kernel queued ahead of a collective that another rank has finished must
// have finished too.
std::vector<Work> kernels_in_doubt(const Process& process, const Wait& wait, const Gatherings& gatherings) {
  int64_t settled_ns = 0;
  for (const size_t index : wait.batches) {
    const Batch& batch = process.batches[index];
    const Member* member = process.member(batch.items.front().member);
    if (gatherings.of(batch).empty() && member != nullptr && member->communicator->size != 1 &&
        !is_transfer(batch.items.front().operation.kind))
      settled_ns = std::max(settled_ns, batch.items.front().operation.called_ns);
  }
  std::vector<Work> kernels = wait.kernels;
  std::erase_if(kernels, [&](const Work& work) { return work.launched_ns < settled_ns; });
  // Only one launch of each kernel is listed, so if none is left, a later launch may be the one that is running.
  return kernels.empty() ? wait.kernels : kernels;
}

// Whether each party has a wait that may be behind it. If some have gone on to other waits, it has probably finished.
bool may_hold_up_all(const Gathering& gathering) {
  constexpr size_t kMostAsked = 64;
  const auto may_be_held_up = [](const Gathering::Party& party) {
    return std::ranges::any_of(party.process->waits, [](const Wait& wait) { return !wait.maybe_batches.empty(); });
  };
  const std::span parties(gathering.parties);
  return std::ranges::all_of(parties.first(std::min(parties.size(), kMostAsked)), may_be_held_up);
}

}  // namespace

std::vector<WaitGraph::Node> WaitGraph::serious_nodes() const {
  std::vector<Node> nodes;
  for (const Thread& thread : threads_) {
    if (thread.is_serious) nodes.push_back(thread.node);
  }
  return nodes;
}

// Assigns each wait to the first gathering that blocks it and has an absent member.
void WaitGraph::assign_waiters() {
  for (const Thread& thread : threads_) {
    const auto is_missed = [](const Gatherings::Requirement& requirement) {
      return !requirement.entry->absences.empty();
    };
    std::vector<Gatherings::Requirement> missed;
    for (const Batch* batch : thread.batches)
      std::ranges::copy_if(gatherings_->of(*batch), std::back_inserter(missed), is_missed);
    std::ranges::copy_if(gatherings_->of(*thread.waiter.wait), std::back_inserter(missed), is_missed);
    for (const size_t index : thread.waiter.wait->maybe_batches)
      std::ranges::copy_if(gatherings_->of(thread.waiter.process->batches[index]), std::back_inserter(missed),
                           is_missed);
    const auto first = std::ranges::min_element(missed, {}, &Gatherings::Requirement::need);
    const bool is_only_posted = thread.is_for_transfers && !thread.holds_thread && !thread.is_serious;
    if (first != missed.end() && !is_only_posted) first->entry->gathering.waiters.push_back(thread.waiter);
  }
}

void WaitGraph::find_absentees() {
  std::vector<Node> all;
  for (const Thread& thread : threads_) {
    if (thread.holds_thread || thread.is_serious || thread.waiter.wait->grip != Grip::kWatched)
      all.push_back(thread.node);
  }
  const std::vector<bool> is_awaited = graph_.reached_from(all);
  const std::vector<bool> is_long_awaited = graph_.reached_from(serious_nodes());
  const std::vector<bool> is_certain = certain_.reached_from(serious_.empty() ? all : serious_nodes());
  std::set<const Process*> late, named;
  for (const Entry& entry : gatherings_->entries) {
    if (!is_awaited[nodes_of_.at(&entry).called]) continue;
    for (const Absence& absence : entry.absences) {
      if (absence.came_too_late) late.insert(absence.process);
      if (entry.gathering.absent_are_certain || entry.absences.size() == 1) named.insert(absence.process);
    }
    named.insert(entry.dropped_out.begin(), entry.dropped_out.end());
  }

  // A rank whose watchdog sees it held up by another root may be blocked in an unrecorded call, and so be no true root.
  std::vector<Node> plain_roots;
  const auto has_watched_wait = [&](const ProcessNodes& nodes) {
    return std::ranges::any_of(
        nodes.threads, [&](size_t index) { return threads_[index].is_serious && !threads_[index].is_for_transfers; });
  };
  for (const auto& [process, nodes] : processes_) {
    if (is_awaited[nodes.absent] && !has_watched_wait(nodes)) plain_roots.push_back(nodes.absent);
  }
  const std::vector<bool> leads_to_plain_root = graph_.leading_to(plain_roots);
  for (const auto& process : job_.processes) {
    const ProcessNodes& nodes = processes_.at(process.get());
    const bool is_held_up_too = std::ranges::any_of(nodes.threads, [&](size_t index) {
      const Thread& thread = threads_[index];
      return thread.is_serious && !thread.is_for_transfers && thread.waiter.wait->grip == Grip::kWatched &&
             leads_to_plain_root[thread.node];
    });
    if (!is_awaited[nodes.absent] || is_held_up_too) continue;
    absentees_.push_back({process.get(), is_certain[nodes.absent], !named.contains(process.get()),
                          late.contains(process.get()), is_long_awaited[nodes.absent]});
  }
}

Cycle WaitGraph::cycle_of(const std::vector<Node>& nodes) const {
  const std::set<Node> inside(nodes.begin(), nodes.end());
  const auto is_inside = [&](const Gatherings::Requirement& requirement) {
    return inside.contains(nodes_of_.at(requirement.entry).called) ||
           inside.contains(nodes_of_.at(requirement.entry).started);
  };
  Cycle cycle{};
  std::map<const Entry*, size_t> side_of;
  // Each GPU of each process is put on the side of the first gathering in the cycle that blocks it.
  std::map<std::pair<const Process*, int>, size_t> side_of_gpu;
  const auto take_side = [&](const Process& process, const Member* member, const Batch* batch,
                             const std::vector<Gatherings::Requirement>& requirements) {
    const auto found = std::ranges::find_if(requirements, is_inside);
    if (found == requirements.end()) return;
    const Gathering& gathering = found->entry->gathering;
    const size_t side = side_of.emplace(found->entry, cycle.sides.size()).first->second;
    if (side == cycle.sides.size()) cycle.sides.push_back({&gathering});
    side_of_gpu[{&process, member != nullptr ? member->device : kNoDevice}] = side;
    cycle.sides[side].parties.push_back(*std::ranges::find_if(
        gathering.parties, [&](const Gathering::Party& one) { return one.process == &process && one.batch == batch; }));
  };
  for (const auto& process : job_.processes) {
    const ProcessNodes& own = processes_.at(process.get());
    const size_t before = side_of_gpu.size();
    const bool is_in_a_call = std::ranges::any_of(own.threads, [&](size_t index) {
      return inside.contains(threads_[index].node) && threads_[index].waiter.wait->kind == WaitKind::kNcclCall;
    });
    for (const Batch& batch : process->batches) {
      const Member* member = process->member(batch.items.front().member);
      if (member == nullptr) continue;
      const auto taken = side_of_gpu.find({process.get(), member->device});
      if (taken == side_of_gpu.end()) {
        if (inside.contains(end_of(*process, batch)) || (!batch.enqueued && is_in_a_call))
          take_side(*process, member, &batch, gatherings_->of(batch));
      } else if (Cycle::Side& side = cycle.sides[taken->second];
                 side.then == nullptr && inside.contains(start_of(*process, batch))) {
        for (const Gatherings::Requirement& requirement : gatherings_->of(batch)) {
          if (is_inside(requirement)) side.then = &requirement.entry->gathering;
        }
      }
    }
    for (const size_t index : own.threads) {
      if (side_of_gpu.size() == before && inside.contains(threads_[index].node))
        take_side(*process, nullptr, nullptr, gatherings_->of(*threads_[index].waiter.wait));
    }
  }
  return cycle;
}

// The traces of a live job are read one after another, so a cycle of short waits may never have existed. Short waits
// suffice only if the cycle follows from the order of calls that were all made, or if the job has ended.
void WaitGraph::find_cycles() {
  std::vector<Node> lasting;
  for (const Thread& thread : threads_) {
    if (thread.is_serious || thread.holds_thread || thread.waiter.waited_ns >= kSecond) lasting.push_back(thread.node);
  }
  const std::vector<bool> is_long_awaited = graph_.reached_from(serious_nodes());
  const std::vector<bool> is_awaited = graph_.reached_from(lasting);
  const bool is_frozen = job_.all_ended && std::ranges::none_of(job_.processes, [](const auto& process) {
                           return process->own_failure() != nullptr || process->fate == Fate::kLostPeer;
                         });
  std::set<Node> in_certain_cycle;
  for (const std::vector<Node>& nodes : certain_.cycles()) in_certain_cycle.insert(nodes.begin(), nodes.end());
  std::vector<Node> absent;
  for (const Absentee& absentee : absentees_) absent.push_back(processes_.at(absentee.process).absent);
  const std::vector<bool> leads_to_absentee = graph_.leading_to(absent);
  constexpr size_t kMostCycles = 16;
  for (const std::vector<Node>& nodes : graph_.cycles()) {
    if (!is_awaited[nodes.front()] || cycles_.size() == kMostCycles) continue;
    Cycle cycle = cycle_of(nodes);
    cycle.is_certain = std::ranges::any_of(nodes, [&](Node node) { return in_certain_cycle.contains(node); });
    const bool all_was_called =
        std::ranges::all_of(cycle.sides, [](const Cycle::Side& side) { return side.gathering->absent.empty(); });
    const bool counts = is_long_awaited[nodes.front()] || (cycle.is_certain && (is_frozen || all_was_called));
    // Drop an uncertain cycle if a rank that waits for nobody explains the same waits.
    const bool is_needless = !cycle.is_certain && leads_to_absentee[nodes.front()];
    if (counts && !is_needless && !cycle.sides.empty()) cycles_.push_back(std::move(cycle));
  }
}

void WaitGraph::find_stalls() {
  const std::vector<bool> is_explained = leading_to_a_cause();
  const std::vector<bool> is_long_awaited = graph_.reached_from(serious_nodes());
  for (const Thread& thread : threads_) {
    const Wait& wait = *thread.waiter.wait;
    const Process& process = *thread.waiter.process;
    // If a watchdog has stopped polling and its process has not timed out, the wait may no longer matter.
    const bool is_stale = wait.grip == Grip::kWatched && !wait.is_open && !process.gave_up_ns;
    if (is_explained[thread.node] || !is_long_awaited[thread.node] || is_stale) continue;
    if (!thread.is_serious) {
      // This thread holds others up, but has waited so briefly that its process must have been late for another reason.
      const bool is_new_root = std::ranges::count(absentees_, &process, &Absentee::process) == 0 &&
                               !std::ranges::any_of(processes_.at(&process).threads,
                                                    [&](size_t index) { return threads_[index].is_serious; });
      if (is_new_root && process.ended()) absentees_.push_back({&process, false, false, false, true});
      continue;
    }
    Stall stall{thread.waiter, nullptr, kernels_in_doubt(process, wait, *gatherings_)};
    std::vector<Gatherings::Requirement> requirements;
    for (const Batch* batch : thread.batches)
      std::ranges::copy(gatherings_->of(*batch), std::back_inserter(requirements));
    std::ranges::copy(gatherings_->of(wait), std::back_inserter(requirements));
    for (const size_t index : wait.maybe_batches) {
      for (const Gatherings::Requirement& one : gatherings_->of(process.batches[index])) {
        if (wait.kernels.empty() || (process.batches[index].has_lost_order && may_hold_up_all(one.entry->gathering)))
          requirements.push_back(one);
      }
    }
    // A small send finishes as soon as it starts, so the unfinished kernels are the likelier cause.
    if (!stall.kernels.empty())
      std::erase_if(requirements, [](const auto& one) { return one.need == Need::kUnlikely; });
    const auto first = std::ranges::min_element(requirements, {}, &Gatherings::Requirement::need);
    if (first != requirements.end()) stall.gathering = &first->entry->gathering;
    stalls_.push_back(std::move(stall));
  }
}

WaitGraph::Fallout WaitGraph::waiting_for(const Processes& processes) const {
  const std::set<const Process*> causes(processes.begin(), processes.end());
  std::vector<Node> seeds;
  for (const Process* process : causes) {
    const ProcessNodes& nodes = processes_.at(process);
    seeds.push_back(nodes.absent);
    for (const size_t index : nodes.threads) seeds.push_back(threads_[index].node);
    for (const Batch& batch : process->batches) seeds.push_back(start_of(*process, batch));
  }
  const std::vector<bool> leads_there = graph_.leading_to(seeds);
  Fallout fallout;
  for (const Thread& thread : threads_) {
    const bool is_only_posted =
        thread.is_for_transfers && thread.waiter.wait->grip == Grip::kWatched && !thread.is_serious;
    if (leads_there[thread.node] && !is_only_posted && !causes.contains(thread.waiter.process))
      fallout.waiters.push_back(thread.waiter);
  }
  for (const Entry& entry : gatherings_->entries) {
    const bool has_victim = std::ranges::any_of(entry.gathering.waiters,
                                                [&](const Waiter& waiter) { return !causes.contains(waiter.process); });
    if (has_victim && leads_there[nodes_of_.at(&entry).called]) fallout.gatherings.push_back(&entry.gathering);
  }
  std::ranges::stable_sort(fallout.gatherings, {}, [&](const Gathering* gathering) {
    const auto others =
        std::ranges::count_if(gathering->absent, [&](const Process* process) { return !causes.contains(process); });
    return std::tuple(others == std::ssize(gathering->absent), !gathering->absent_are_certain, others != 0);
  });
  return fallout;
}

int64_t WaitGraph::nccl_wait_ns(const Process& process) const {
  int64_t longest = 0;
  for (const size_t index : processes_.at(&process).threads) {
    const Thread& thread = threads_[index];
    const Wait& wait = *thread.waiter.wait;
    const bool is_only_posted = thread.is_for_transfers && wait.grip == Grip::kWatched;
    const bool needs_others = std::ranges::any_of(thread.batches, [&](const Batch* batch) {
      return std::ranges::any_of(gatherings_->of(*batch),
                                 [&](const auto& one) { return one.need != Need::kUnlikely || wait.kernels.empty(); });
    });
    const bool may_need_others = std::ranges::any_of(
        wait.maybe_batches, [&](size_t index) { return wait.is_likely_behind(process.batches[index]); });
    if (!is_only_posted && (needs_others || may_need_others || is_in_nccl(process, wait)))
      longest = std::max(longest, thread.waiter.waited_ns);
  }
  return longest;
}

int64_t WaitGraph::any_wait_ns(const Process& process) const {
  int64_t longest = 0;
  for (const size_t index : processes_.at(&process).threads) {
    const Thread& thread = threads_[index];
    if (thread.waiter.wait->grip != Grip::kWatched || !thread.is_for_transfers)
      longest = std::max(longest, thread.waiter.waited_ns);
  }
  return longest;
}

std::vector<const Gathering*> WaitGraph::missed_gatherings() const {
  std::vector<const Gathering*> missed;
  for (const Entry& entry : gatherings_->entries) {
    if (!entry.gathering.waiters.empty()) missed.push_back(&entry.gathering);
  }
  return missed;
}

}  // namespace gputrace
