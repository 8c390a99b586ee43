// Looks at a traced process again and again, with no signal, no pause and no thread inside it.
#pragma once

#include <memory>

#include "tools/attach/remote_python.hpp"
#include "tools/attach/thread_origin.hpp"
#include "tools/watch/call_activity.hpp"
#include "tools/watch/idle_meter.hpp"
#include "tools/watch/saved_sighting.hpp"

namespace gputrace {

class ProcessObserver {
 public:
  // Null unless the process may be read, and is recording its use of a GPU.
  static std::unique_ptr<ProcessObserver> open(ProcessId id);
  ProcessObserver(ProcessId id, std::string trace_path);

  ProcessId id() const { return id_; }
  const std::string& trace_path() const { return trace_path_; }
  const CallActivity& calls() const { return calls_; }
  // False once the process is dying, or has replaced its program.
  bool is_present() const;

  // Whether it has made a call, other than a poll, since the time before. If so, earlier looks are forgotten.
  bool check_for_calls();
  // Reads its threads, and adds those whose CPU time is no sign of progress. Follows a check that found no call.
  void look(IdleMeter::Excused& excused);
  // What the latest look found. `excused` should also cover any traced descendants.
  SightedProcess sighting(const ProcessTree& tree, const IdleMeter::Excused& excused);

 private:
  struct Thread {
    SightedThread sighted{};
    bool is_helper = false;  // The driver's, NCCL's or a watchdog's.
    bool is_waiting = false;
    uint64_t fingerprint = 0;
    int64_t cpu_ns = 0;
    int64_t looked_ns = 0;
  };

  void find_new_threads();
  Thread meet_thread(int id, const std::vector<MappedFile>& files) const;
  void look_at(int id, Thread& thread, uint64_t python_state);
  bool is_waiting(const Thread& thread, uint64_t python_state) const;
  uint64_t fingerprint_of(int id, uint64_t python_state) const;
  std::vector<Frame> python_stack(uint64_t python_state) const;

  ProcessId id_;
  std::string trace_path_;
  RemoteMemory memory_;
  CallActivity calls_;
  // These read symbol tables, so they wait for the first look.
  std::optional<RemotePython> python_;
  std::optional<ThreadOrigins> origins_;
  std::map<int, Thread> threads_;  // By their ids in our PID namespace.
  std::optional<SightedException> exception_;
  int runnable_threads_ = 0;
  IdleMeter idle_;
  bool was_held_ = false;  // By a debugger, at the last sighting.
};

}  // namespace gputrace
