// The GPUs of a job: their streams, and what NCCL's kernels wait for.
#pragma once

#include <deque>
#include <set>

#include "tests/accuracy/model/history.hpp"

namespace accuracy {

inline constexpr int kRemoteError = 6;

class Gpus {
 public:
  Gpus(const Plan& plan, History& history);

  // Numbers a launch or a communication, and orders it behind earlier work. `enqueue` then lets it run.
  int add_task(int worker, const Step& step, const Step* replay, Time now);
  void enqueue(int worker, int task, Time now);
  // Offers this worker's ends of the connections that the step needs. True once the other ends are there too.
  bool connect(int worker, const Step& step);
  void await(int worker, int group);
  // What a wait for the compute stream waits for.
  const std::vector<int>& compute_tail(int worker) { return gpus_[worker].streams[kComputeStream].tail; }

  // Starts and ends what it can. True if anything happened.
  bool advance(int worker, Time now);
  // When the worker's next running task ends; zero if none is known to.
  Time next_end(int worker) const;

 private:
  struct Stream {
    std::deque<int> queue;
    std::vector<int> tail;      // What its next task comes after.
    std::deque<int> unawaited;  // Asynchronous communications.
  };
  struct Gpu {
    std::map<int, Stream> streams;
    std::map<std::string, int> kernel_runs;
    std::map<int, int> communications;  // By group.
  };
  // The sizes of the sends and receives that have started, between two ranks in one direction.
  struct Channel {
    bool has_sender = false;
    bool has_receiver = false;
    std::vector<uint64_t> sends;
    std::vector<uint64_t> receives;
  };
  struct Fabric {
    std::set<int> connected;
    std::map<int, std::vector<Message>> collectives;  // That each worker has started.
    std::map<std::pair<int, int>, Channel> channels;
  };

  Channel& channel_of(int worker, int group, const Message& message);
  const Sabotage* sabotage_of(int worker, const Step& step);
  void start(int worker, Task& task, Time now);
  bool can_end(int worker, const Task& task);
  bool collective_can_end(const Task& task);
  bool transfer_can_end(int worker, const Task& task, size_t index);

  const Plan& plan_;
  History& history_;
  std::vector<Gpu> gpus_;
  std::vector<Fabric> fabrics_;  // By group.
};

}  // namespace accuracy
