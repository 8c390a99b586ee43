// Where a process's threads were at one moment, and the file beside its trace in which that outlives the job.
#pragma once

#include <sys/types.h>

#include "tools/attach/remote_python.hpp"
#include "tracer/values/occupation.hpp"

namespace gputrace {

struct SightedThread {
  int32_t id;  // As in the trace.
  bool is_main;
  int64_t still_ns;
  std::string name;
  std::vector<Frame> python;  // Innermost first.
  Occupation occupation = Occupation::kUnknown;
};

struct SightedProcess {
  int64_t taken_ns;
  int64_t idle_ns;
  bool is_stopped;
  std::vector<SightedThread> threads;         // The main thread first.
  std::optional<SightedException> exception;  // That the main thread was handling.
};

class SightingFile {
 public:
  // `trace_file` is the open trace at that path.
  SightingFile(const std::string& trace_path, int trace_file, uint64_t nonce);

  // The trace is only a spool file, and the sighting goes where its copy does.
  bool is_remote() const { return !destination_.empty(); }
  // Replaces the earlier one in one step. Leaves out the threads that do not fit. A failure leaves the earlier one.
  void save(const SightedProcess& sighting) const;
  // Empty if there is none, or it is damaged or another user's. Looks only beside the path: whoever reads a spool file
  // by its own name may do so because the network has stalled.
  std::optional<SightedProcess> load() const;
  void remove() const;

 private:
  int open_folder() const;
  int open_own_folder() const;

  std::string folder_;
  std::string destination_;
  uint64_t nonce_;
  uid_t owner_ = 0;
  mode_t mode_ = 0600;
};

}  // namespace gputrace
