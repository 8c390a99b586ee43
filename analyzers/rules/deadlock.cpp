#include <algorithm>

#include "analyzers/describe/ranks.hpp"
#include "analyzers/rule.hpp"
#include "tracer/format/agreement.hpp"

namespace gputrace {
namespace {

// Returns a cycle's nodes in order, or nothing.
template <class Node>
std::vector<Node> find_cycle(const std::map<Node, std::vector<Node>>& edges) {
  std::set<Node> done;
  for (const auto& [start, unused] : edges) {
    std::vector<Node> path{start};
    std::map<Node, size_t> next_edge{{start, 0}};
    while (!path.empty()) {
      const auto out = edges.find(path.back());
      size_t& next = next_edge[path.back()];
      if (done.contains(path.back()) || out == edges.end() || next == out->second.size()) {
        done.insert(path.back());
        next_edge.erase(path.back());
        path.pop_back();
        continue;
      }
      const Node target = out->second[next++];
      if (!next_edge.emplace(target, 0).second) return {std::find(path.begin(), path.end(), target), path.end()};
      path.push_back(target);
    }
  }
  return {};
}

void conclude(Diagnosis& diagnosis, const Processes& stuck, Finding finding) {
  for (const Process* process : stuck) diagnosis.account_for(*process);
  claim_waits_on(diagnosis, stuck);
  finding.data.emplace_back("ranks", ranks_of(stuck));
  diagnosis.report(std::move(finding));
}

// The side of the cycle that is fewest in number, if one is, has the odd order.
void blame_smallest(std::vector<Processes> sides, Finding& finding) {
  std::sort(sides.begin(), sides.end(), [](const Processes& a, const Processes& b) { return a.size() < b.size(); });
  if (sides.size() < 2 || sides[0].size() == sides[1].size()) return;
  for (const Process* process : sides[0]) finding.culprits.push_back({process});
}

// Each waits for a call that another cannot make, because that one is waiting too.
void check_hosts(Diagnosis& diagnosis) {
  std::map<const Process*, std::vector<const Wait*>> waits_of;
  for (const Wait& wait : diagnosis.waits) {
    for (const Process* process : waiters_of(wait)) {
      if (!diagnosis.accounted_for.contains(process)) waits_of[process].push_back(&wait);
    }
  }
  std::map<const Wait*, std::vector<const Wait*>> edges;
  for (const Wait& wait : diagnosis.waits) {
    std::set<const Wait*> targets;
    for (const Process* process : wait.absent) {
      if (const auto own = waits_of.find(process); own != waits_of.end())
        targets.insert(own->second.begin(), own->second.end());
    }
    edges[&wait].assign(targets.begin(), targets.end());
  }
  const std::vector<const Wait*> cycle = find_cycle(edges);
  if (cycle.empty()) return;
  Processes stuck;
  std::vector<Processes> sides;
  bool certain = true;
  Finding finding{.fix =
                      "make all ranks call collectives on their groups in one order; post sends and receives that "
                      "cross in one group (batch_isend_irecv)"};
  for (const Wait* wait : cycle) {
    sides.push_back(waiters_of(*wait));
    stuck.insert(stuck.end(), sides.back().begin(), sides.back().end());
    // A host that is not blocked may still go on to make the missing call.
    certain &= wait->timed_out || wait->waiters.front().blocks_host || wait->waiters.front().member->process->ended();
    if (finding.evidence.size() < 6) finding.evidence.push_back(describe(diagnosis, *wait));
  }
  finding.severity = certain ? Severity::kError : Severity::kWarning;
  finding.confidence = proven_if(certain);
  finding.summary = fmt::format("{} {}wait for each other in a cycle", names_of(stuck), certain ? "" : "probably ");
  blame_smallest(sides, finding);
  const Wait& smallest = **std::min_element(
      cycle.begin(), cycle.end(), [](const Wait* a, const Wait* b) { return a->waiters.size() < b->waiters.size(); });
  finding.place = {smallest.waiters.front().member->process, smallest.waiters.front().site};
  conclude(diagnosis, stuck, finding);
}

// One operation of the whole job: a collective, or a send together with its receive.
using Shared = std::tuple<const Communicator*, int, int, uint64_t>;

Shared shared_of(const Member& member, const Operation& operation) {
  if (!wire::is_transfer(operation.kind)) return {member.communicator, -1, -1, operation.sequence};
  const bool sends = operation.kind == wire::Operation::kSend;
  return {member.communicator, sends ? member.record.rank : operation.root, sends ? operation.root : member.record.rank,
          operation.sequence};
}

// All calls were made, but the streams hold them in orders that contradict each other.
void check_streams(Diagnosis& diagnosis) {
  struct Order {
    const Unfinished* first;
    const Unfinished* second;
    Processes processes;
  };
  std::map<std::pair<Shared, Shared>, Order> orders;
  std::map<Shared, std::vector<Shared>> edges;
  for (const auto& process : diagnosis.job.processes) {
    if (diagnosis.accounted_for.contains(process.get()) || process->succeeded()) continue;
    for (const Unfinished& later : process->unfinished) {
      for (const size_t index : later.behind) {
        const Unfinished& earlier = process->unfinished[index];
        if (!earlier.awaited ||
            (time_waited(diagnosis.job, *process, later.operation.called_ns) < kSecond && process->incidents.empty()))
          continue;
        // A small send finishes without its receiver, so it holds nothing up.
        constexpr uint64_t kBufferedBytes = 256 << 10;
        if (earlier.operation.kind == wire::Operation::kSend &&
            earlier.operation.count * wire::type_size(earlier.operation.type) <= kBufferedBytes)
          continue;
        const std::pair key(shared_of(process->members[later.member], later.operation),
                            shared_of(process->members[earlier.member], earlier.operation));
        const auto [order, is_new] = orders.try_emplace(key, Order{&earlier, &later});
        order->second.processes.push_back(process.get());
        if (is_new) edges[key.first].push_back(key.second);
      }
    }
  }
  const std::vector<Shared> cycle = find_cycle(edges);
  if (cycle.empty()) return;
  Finding finding{.fix =
                      "make all ranks use their communicators in one order; put sends and receives that cross in one "
                      "group (batch_isend_irecv)"};
  Processes stuck;
  std::vector<Processes> sides;
  size_t fewest = SIZE_MAX;
  for (size_t i = 0; i < cycle.size(); ++i) {
    const Order& order = orders.at({cycle[i], cycle[(i + 1) % cycle.size()]});
    const Process& process = *order.processes.front();
    const auto name = [&](const Unfinished& entry) {
      return fmt::format("{} at {} (on {})", describe(entry.operation), diagnosis.where(process, entry.operation.site),
                         communicator_name(diagnosis, *process.members[entry.member].communicator));
    };
    stuck.insert(stuck.end(), order.processes.begin(), order.processes.end());
    if (order.first->member == order.second->member && !wire::is_transfer(order.first->operation.kind)) continue;
    sides.push_back(order.processes);
    if (finding.evidence.size() < 6)
      finding.evidence.push_back(
          fmt::format("{} queued {} before {}", names_of(order.processes), name(*order.first), name(*order.second)));
    if (order.processes.size() < std::exchange(fewest, std::min(fewest, order.processes.size())))
      finding.place = {&process, order.first->operation.site};
  }
  finding.summary =
      fmt::format("{} queued the same operations in opposite orders, so each waits for the other", names_of(stuck));
  blame_smallest(sides, finding);
  conclude(diagnosis, stuck, finding);
}

void check(Diagnosis& diagnosis) {
  check_hosts(diagnosis);
  check_streams(diagnosis);
}

}  // namespace

extern const Rule kDeadlock{.name = "deadlock",
                            .meaning =
                                "Ranks wait for each other in a cycle, across communicators, streams, or sends and "
                                "receives. If fewer ranks take one order than the other, they are the culprits.",
                            .example = "Rank 0 reduces on group A and then on group B; rank 1 on B and then on A.",
                            .fix = "Use one order on all ranks, and group sends and receives that cross.",
                            .data = "ranks",
                            .check = check};

}  // namespace gputrace
