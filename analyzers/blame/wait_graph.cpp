// Builds the graph. wait_roots.cpp reads it.
#include "analyzers/blame/wait_graph.hpp"

#include <algorithm>

#include "analyzers/blame/time.hpp"

namespace gputrace {
namespace {

// Waits shorter than this are normal in a running job.
constexpr int64_t kPassingWait = kSecond;

int64_t progress_of_others(const Process& process, int thread) {
  int64_t latest_ns = 0;
  for (const auto& [other, time_ns] : process.progress_ns) {
    if (other != thread) latest_ns = std::max(latest_ns, time_ns);
  }
  return latest_ns;
}

// Whether the wait keeps the thread that uses the member from making its next call.
bool holds_up(const Process& process, const Wait& wait, const Member& member) {
  if (member.thread == wait.thread || member.thread == 0) return true;
  // With a thread for each GPU, a wait on one GPU does not block the thread of another.
  if (wait.device != kNoDevice && member.device != kNoDevice && wait.device != member.device) return false;
  const auto progress = process.progress_ns.find(member.thread);
  return progress == process.progress_ns.end() || progress->second < wait.since_ns + kPassingWait;
}

// The latest time at which any rank called a collective that this wait is behind, on the process's own clock.
int64_t last_arrival_ns(const Process& process, const Wait& wait) {
  int64_t latest_ns = 0;
  for (const size_t index : wait.batches) {
    const auto& [id, operation] = process.batches[index].items.front();
    const Member* member = process.member(id);
    if (member == nullptr || is_transfer(operation.kind)) continue;
    for (const Member* other : member->communicator->members) {
      if (const Operation* own = other->collective(operation.sequence))
        latest_ns = std::max(latest_ns, job_time(*other->process, own->called_ns) - process.clock_offset_ns);
    }
  }
  return latest_ns;
}

}  // namespace

WaitGraph::WaitGraph(const Job& job) : job_(job), gatherings_(std::make_unique<Gatherings>(job)) {
  for (const auto& process : job.processes) add_process(*process);
  for (const Entry& entry : gatherings_->entries) nodes_of_[&entry] = {graph_.add_node(), graph_.add_node()};
  while (certain_.size() < graph_.size()) certain_.add_node();
  for (const auto& process : job.processes) link_batches(*process);
  for (const Thread& thread : threads_) link_wait(thread);
  for (Entry& entry : gatherings_->entries) link_gathering(entry);
  admit_doubtful_links();

  assign_waiters();
  find_absentees();
  find_cycles();
  find_stalls();
}

WaitGraph::Node WaitGraph::start_of(const Process& process, const Batch& batch) const {
  return processes_.at(&process).first_batch + 2 * (&batch - process.batches.data());
}

void WaitGraph::add_process(const Process& process) {
  ProcessNodes& nodes = processes_[&process];
  nodes.absent = graph_.add_node();
  nodes.first_batch = graph_.size();
  for (size_t i = 0; i < 2 * process.batches.size(); ++i) graph_.add_node();
  if (is_gone(process) || is_stopped(process) || process.was_replaced) return;
  const bool lost_its_peers = process.gave_up_ns || process.incident_of(Incident::Kind::kLostPeer) != nullptr;
  for (const Wait& wait : process.waits) {
    if (wait.failed && !lost_its_peers) continue;
    nodes.threads.push_back(threads_.size());
    threads_.push_back(thread_of(process, wait));
  }
  choose_serious_waits(process);
}

WaitGraph::Thread WaitGraph::thread_of(const Process& process, const Wait& wait) {
  Thread thread{{&process, &wait, length_of(job_, process, wait)}, graph_.add_node()};
  std::vector<bool> needed(process.batches.size());
  for (const size_t index : wait.batches) needed[index] = true;
  for (size_t index = needed.size(); index-- > 0;) {
    const Batch& batch = process.batches[index];
    if (!needed[index]) continue;
    for (const size_t earlier : batch.behind) needed[earlier] = true;
    if (!gatherings_->of(batch).empty()) thread.batches.push_back(&batch);
  }
  std::ranges::reverse(thread.batches);
  // Other ranks saw this wait's collectives finish. The kernels queued behind them could not start until the last rank
  // had called them, so count the wait from then.
  if (thread.batches.empty() && !wait.kernels.empty())
    thread.waiter.waited_ns -= std::clamp(last_arrival_ns(process, wait) - wait.since_ns, int64_t{0},
                                          std::max<int64_t>(thread.waiter.waited_ns, 0));
  const auto is_of_transfers = [](const Batch* batch) { return is_transfer(batch->items.front().operation.kind); };
  thread.is_for_transfers = !thread.batches.empty() && std::ranges::all_of(thread.batches, is_of_transfers);
  // A thread that waits for a transfer holds nothing up while the process's other threads make progress.
  if (thread.is_for_transfers && wait.grip != Grip::kWatched) {
    const int64_t overlap_ns = progress_of_others(process, wait.thread) - wait.since_ns;
    thread.waiter.waited_ns -= std::max<int64_t>(overlap_ns, 0);
  }

  const bool lost_its_peers = process.gave_up_ns || process.incident_of(Incident::Kind::kLostPeer) != nullptr;
  const bool is_settled =
      process.fate != Fate::kRunning || lost_its_peers || length_of(job_, process, wait) >= kPassingWait;
  // A watchdog's poll counts as a real wait once the process has timed out or lost a peer during a collective.
  const bool is_strong =
      wait.grip != Grip::kWatched || (lost_its_peers && !thread.is_for_transfers && !thread.batches.empty());
  thread.holds_thread =
      is_strong && is_settled && (wait.kind != WaitKind::kInLibrary || thread.waiter.waited_ns >= kPassingWait);
  return thread;
}

void WaitGraph::choose_serious_waits(const Process& process) {
  const std::vector<size_t>& indices = processes_.at(&process).threads;
  const auto is_posted_transfer = [](const Thread& thread) {
    return thread.is_for_transfers && thread.waiter.wait->grip == Grip::kWatched;
  };
  const bool has_other = std::ranges::any_of(indices, [&](size_t index) { return threads_[index].holds_thread; });
  for (const size_t index : indices) {
    Thread& thread = threads_[index];
    const bool is_long = thread.waiter.waited_ns >= (job_.was_timed_out() ? kPassingWait : kLongWait);
    const bool is_for_ranks = !thread.batches.empty() || !gatherings_->of(*thread.waiter.wait).empty() ||
                              !thread.waiter.wait->maybe_batches.empty();
    if (is_posted_transfer(thread))
      thread.is_serious = process.gave_up_ns && !has_other;
    else
      thread.is_serious = is_long || (process.gave_up_ns && (is_for_ranks || !has_other));
    if (thread.is_serious) serious_.push_back(thread.waiter);
  }
}

void WaitGraph::link(Node from, Node to, Need need) {
  if (need != Need::kCertain) return doubtful_.push_back({from, to, need});
  graph_.add_edge(from, to);
  certain_.add_edge(from, to);
}

void WaitGraph::link_batches(const Process& process) {
  for (const Batch& batch : process.batches) {
    const Node start = start_of(process, batch), end = end_of(process, batch);
    const std::vector<Gatherings::Requirement>& requirements = gatherings_->of(batch);
    const bool has_met_partners =
        requirements.empty() && std::ranges::any_of(batch.items, [&](const Batch::Item& item) {
          const Member* member = process.member(item.member);
          return member != nullptr && member->communicator->size != 1 && !is_transfer(item.operation.kind);
        });
    // A batch that has met its partners has started, so all work ahead of it has finished.
    if (has_met_partners) continue;
    link(end, start);
    for (const size_t earlier : batch.behind) link(start, end_of(process, process.batches[earlier]));
    for (const auto& [entry, need] : requirements) link(end, nodes_of_.at(entry).started, need);
  }
}

void WaitGraph::link_wait(const Thread& thread) {
  const Process& process = *thread.waiter.process;
  const Wait& wait = *thread.waiter.wait;
  for (const size_t index : wait.batches) {
    const Batch& batch = process.batches[index];
    if (wait.kind != WaitKind::kNcclCall) {
      link(thread.node, end_of(process, batch));
      continue;
    }
    // A call that blocks while it connects needs only the other ranks' calls, not their streams. One that blocks on a
    // full queue needs the work ahead of it.
    for (const auto& [entry, need] : gatherings_->of(batch))
      link(thread.node, nodes_of_.at(entry).called, std::min(need, Need::kPossible));
    for (const size_t earlier : batch.behind)
      link(thread.node, end_of(process, process.batches[earlier]), Need::kPossible);
    link(start_of(process, batch), thread.node);
  }
  for (const size_t index : wait.maybe_batches) {
    const Batch& batch = process.batches[index];
    link(thread.node, end_of(process, batch), wait.is_likely_behind(batch) ? Need::kPossible : Need::kUnlikely);
  }
  for (const auto& [entry, need] : gatherings_->of(wait)) link(thread.node, nodes_of_.at(entry).called, need);
}

// The waits that keep the absent process from making its call. If there are none, the process is a root.
std::vector<WaitGraph::Node> WaitGraph::reasons_for(const Absence& absence) const {
  std::vector<Node> reasons;
  for (const size_t index : processes_.at(absence.process).threads) {
    const Thread& thread = threads_[index];
    const bool is_relevant =
        absence.member == nullptr || holds_up(*absence.process, *thread.waiter.wait, *absence.member);
    if (thread.holds_thread && is_relevant && !absence.came_too_late) reasons.push_back(thread.node);
  }
  return reasons;
}

// Of the candidates for the missing rank, returns those in the most suspicious state.
std::vector<Absence> WaitGraph::likeliest(const std::vector<Absence>& candidates) const {
  enum Suspicion { kFailed, kStuckOnItsGpu, kQuiet, kBusy, kLeft, kWaiting };
  const auto suspicion = [&](const Absence& absence) {
    const Process& process = *absence.process;
    if (is_gone(process) || is_stopped(process)) return process.succeeded() ? kLeft : kFailed;
    const std::vector<size_t>& indices = processes_.at(&process).threads;
    const auto is_for_own_gpu = [&](size_t index) {
      const Thread& thread = threads_[index];
      return thread.is_serious && thread.batches.empty() && gatherings_->of(*thread.waiter.wait).empty();
    };
    if (!reasons_for(absence).empty()) return std::ranges::all_of(indices, is_for_own_gpu) ? kStuckOnItsGpu : kWaiting;
    return process.ended() || lived_since(job_, process, process.last_progress_ns()) >= kPassingWait ? kQuiet : kBusy;
  };
  std::map<Suspicion, std::vector<Absence>> sorted;
  for (const Absence& candidate : candidates) sorted[suspicion(candidate)].push_back(candidate);
  return sorted.empty() ? std::vector<Absence>() : sorted.begin()->second;
}

void WaitGraph::link_gathering(Entry& entry) {
  Gathering& gathering = entry.gathering;
  const Node called = nodes_of_.at(&entry).called, started = nodes_of_.at(&entry).started;
  link(started, called);
  const bool members_are_known =
      gathering.kind == Gathering::Kind::kCollective || gathering.kind == Gathering::Kind::kTransfer;
  if (!members_are_known && !gathering.absent_are_certain) entry.absences = likeliest(entry.absences);
  const auto link_to = [&](Node reason, bool is_certain) {
    graph_.add_edge(called, reason);
    if (is_certain) certain_.add_edge(called, reason);
  };
  for (const Absence& absence : entry.absences) {
    gathering.absent.push_back(absence.process);
    const std::vector<Node> reasons = reasons_for(absence);
    if (reasons.empty()) link_to(processes_.at(absence.process).absent, gathering.absent_are_certain);
    for (const Node reason : reasons) link_to(reason, gathering.absent_are_certain);
  }
  for (const Process* process : entry.dropped_out) {
    // The GPU of a stopped process keeps running, but NCCL's proxy threads in that process do not.
    Need need = is_stopped(*process) ? Need::kPossible : Need::kCertain;
    // A process that exited with status 0 has probably done its part, and only did not wait to see it finish.
    if (process->succeeded()) need = Need::kUnlikely;
    link(started, processes_.at(process).absent, need);
  }
  if (!members_are_known) return;
  for (const Gathering::Party& party : gathering.parties) {
    if (!is_gone(*party.process)) link(started, start_of(*party.process, *party.batch));
  }
}

// For each node, whether it is held up by somebody's absence or by a cycle.
std::vector<bool> WaitGraph::leading_to_a_cause() const {
  std::vector<Node> causes;
  for (const auto& [entry, nodes] : nodes_of_) {
    if (!entry->absences.empty()) causes.push_back(nodes.called);
  }
  for (const auto& [process, nodes] : processes_) causes.push_back(nodes.absent);
  for (const std::vector<Node>& cycle : graph_.cycles()) causes.push_back(cycle.front());
  return graph_.leading_to(causes);
}

// Adds doubtful edges only for waits that no more certain edge explains.
void WaitGraph::admit_doubtful_links() {
  for (const Need level : {Need::kPossible, Need::kUnlikely}) {
    if (std::ranges::count(doubtful_, level, &Link::need) == 0) continue;
    const std::vector<bool> is_explained = leading_to_a_cause();
    std::vector<Node> pending;
    for (const Thread& thread : threads_) {
      const auto needs_others = [&](const Batch* batch) {
        return std::ranges::count(gatherings_->of(*batch), Need::kCertain, &Gatherings::Requirement::need) != 0;
      };
      const bool could_be_stalled =
          !thread.waiter.wait->kernels.empty() || std::ranges::any_of(thread.batches, needs_others);
      if (!is_explained[thread.node] && (level == Need::kPossible || !could_be_stalled)) pending.push_back(thread.node);
    }
    std::multimap<Node, Node> links;
    for (const Link& link : doubtful_) {
      if (link.need <= level) links.emplace(link.from, link.to);
    }
    std::vector<bool> seen(graph_.size());
    while (!pending.empty()) {
      const Node node = pending.back();
      pending.pop_back();
      if (seen[node] || is_explained[node]) continue;
      seen[node] = true;
      const auto [first, last] = links.equal_range(node);
      for (auto link = first; link != last; ++link) graph_.add_edge(node, link->second);
      pending.insert(pending.end(), graph_.successors(node).begin(), graph_.successors(node).end());
    }
  }
}

}  // namespace gputrace
