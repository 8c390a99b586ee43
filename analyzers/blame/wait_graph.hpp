// Who waits for whom. The unit is a thread: its wait leads through the work on its streams to what other processes
// have not called or cannot start, on to their waits, and so to a root.
#pragma once

#include <memory>

#include "analyzers/blame/digraph.hpp"
#include "analyzers/blame/gatherings.hpp"

namespace gputrace {

// A root: others wait for it, and it waits for nobody.
struct Absentee {
  const Process* process;
  bool is_certain;  // The others cannot go on without it. If false, it is only the likeliest reason for their wait.
  bool is_one_of_several = false;  // It is one of several candidates, any of which may be the reason.
  bool came_too_late = false;
  bool held_up_for_long = false;  // At least one wait for it is among serious_waits().
};

// A root: waits that lead back to themselves.
struct Cycle {
  // The processes of the cycle that are stuck at one gathering.
  struct Side {
    const Gathering* gathering;
    std::vector<Gathering::Party> parties;
    const Gathering* then = nullptr;  // A gathering that they have queued behind it, and that the others need first.
  };

  std::vector<Side> sides;
  bool is_certain;
};

// A root: a serious wait for which nobody is missing.
struct Stall {
  Waiter waiter;
  // The first gathering that blocks the waiter although all ranks have called it. Null if only work on the waiter's own
  // GPU blocks it.
  const Gathering* gathering = nullptr;
  std::vector<Work> kernels;  // The wait's kernels that may still be unfinished.
};

class WaitGraph {
 public:
  explicit WaitGraph(const Job& job);

  // The waits that have lasted long, or that ended in a timeout. A pending receive does not count while the host goes
  // on working.
  const std::vector<Waiter>& serious_waits() const { return serious_; }
  const std::vector<Absentee>& absentees() const { return absentees_; }
  const std::vector<Cycle>& cycles() const { return cycles_; }
  const std::vector<Stall>& stalls() const { return stalls_; }

  // All that waits for these processes, directly or through others, however briefly.
  struct Fallout {
    std::vector<Waiter> waiters;
    std::vector<const Gathering*> gatherings;  // Those with an absent member, the nearest to the processes first.
  };
  Fallout waiting_for(const Processes& processes) const;

  // The longest wait of a thread of the process for other ranks through NCCL, of any kind.
  int64_t nccl_wait_ns(const Process& process) const;
  // The longest wait of one of its threads for anything.
  int64_t any_wait_ns(const Process& process) const;
  // The gatherings that have an absent member and that some thread waits for.
  std::vector<const Gathering*> missed_gatherings() const;

 private:
  using Node = Digraph::Node;
  using Entry = Gatherings::Entry;

  struct Thread {
    Waiter waiter;
    Node node;
    std::vector<const Batch*>
        batches;  // The process's batches that the thread waits for and that other ranks must join, oldest first.
    bool is_for_transfers;
    bool holds_thread;  // The wait can explain why the process is absent from another gathering.
    bool is_serious = false;
  };
  struct ProcessNodes {
    Node absent;
    Node first_batch;  // Each batch has two nodes: its start and its end.
    std::vector<size_t> threads;
  };
  struct GatheringNodes {
    Node called;   // All members have called the operation.
    Node started;  // The operation has also reached the head of each member's stream.
  };
  struct Link {
    Node from;
    Node to;
    Need need;
  };

  void add_process(const Process& process);
  Thread thread_of(const Process& process, const Wait& wait);
  void choose_serious_waits(const Process& process);
  void link_batches(const Process& process);
  void link_wait(const Thread& thread);
  void link_gathering(Entry& entry);
  std::vector<Node> reasons_for(const Absence& absence) const;
  std::vector<Absence> likeliest(const std::vector<Absence>& candidates) const;
  void link(Node from, Node to, Need need = Need::kCertain);
  void admit_doubtful_links();
  std::vector<bool> leading_to_a_cause() const;

  void assign_waiters();
  void find_absentees();
  void find_cycles();
  void find_stalls();
  Cycle cycle_of(const std::vector<Node>& nodes) const;

  Node start_of(const Process& process, const Batch& batch) const;
  Node end_of(const Process& process, const Batch& batch) const { return start_of(process, batch) + 1; }
  std::vector<Node> serious_nodes() const;

  const Job& job_;
  std::unique_ptr<Gatherings> gatherings_;
  Digraph graph_;
  Digraph certain_;  // The same nodes, with only the edges that admit no doubt.
  std::vector<Link> doubtful_;
  std::vector<Thread> threads_;
  std::unordered_map<const Process*, ProcessNodes> processes_;
  std::unordered_map<const Entry*, GatheringNodes> nodes_of_;

  std::vector<Waiter> serious_;
  std::vector<Absentee> absentees_;
  std::vector<Cycle> cycles_;
  std::vector<Stall> stalls_;
};

}  // namespace gputrace
