// The thread of `gputrace run` that finds out which lines a job is at while it makes no call. It reads Python stacks
// through /proc, with no signal and no pause, and only while the trace shows that the job is between calls.
#pragma once

#include <list>
#include <mutex>
#include <string>
#include <thread>

#include "tools/watch/process_tree.hpp"

namespace gputrace {

class PauseSampler {
 public:
  PauseSampler();
  PauseSampler(const PauseSampler&) = delete;
  PauseSampler& operator=(const PauseSampler&) = delete;
  ~PauseSampler();

  void add(ProcessId id, const std::string& trace_path, uint64_t nonce);
  // Saves what has been seen. Call it once the job has ended.
  void finish();

 private:
  class Sampled;

  void sample(const std::stop_token& stop);
  void take_samples();

  std::mutex mutex_;
  std::list<Sampled> arrivals_;  // Guarded by the mutex, which is never held for long.
  std::list<Sampled> sampled_;
  std::jthread thread_;
};

}  // namespace gputrace
