// What one process is doing now, in the form of a trace, so that every command can use it.
#pragma once

#include "tools/attach/occupation.hpp"
#include "tools/attach/remote_python.hpp"
#include "tracer/inspect/gpu_inventory.hpp"

namespace gputrace {

class Snapshot {
 public:
  // Captures every thread. `nvml` is asked which GPUs the process holds.
  Snapshot(Target target, const Nvml& nvml);

  const Target& target() const { return target_; }
  // Why no stack could be read; empty if some could.
  std::string failure() const { return threads_.empty() ? problem_ : ""; }
  // Notes, without any pause, which threads have moved since the capture.
  void look_for_progress();

  void add_to(Trace& trace) const;
  // For a process that has no trace of its own.
  Trace as_trace(const std::string& run_id) const;

 private:
  struct Thread {
    int id;
    std::string name;
    uint64_t python_state;
    std::vector<Frame> python;
    std::vector<uint64_t> native;
    uint64_t fingerprint;
    int64_t captured_ns;
    int64_t still_ns;
    bool moved;
    Occupation occupation;
  };
  struct Gpu {
    int smi_index;
    uint64_t bytes;
    std::string uuid;
  };

  void capture_threads();
  void find_gpus(const Nvml& nvml);
  uint64_t fingerprint_of(const Thread& thread) const;

  Target target_;
  RemoteMemory memory_;
  AddressSpace space_;
  RemotePython python_;
  std::string executable_;
  std::string directory_;
  std::vector<Thread> threads_;
  std::vector<Gpu> gpus_;
  std::optional<SightedException> exception_;  // The exception that the main thread was handling.
  int64_t longest_pause_ns_ = 0;
  std::string problem_;
};

}  // namespace gputrace
