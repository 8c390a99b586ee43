// Where a process's threads were at one moment, and the file beside its trace in which that outlives the job.
#pragma once

#include "tools/attach/remote_python.hpp"
#include "tools/watch/side_file.hpp"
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

// Leaves out the threads that do not fit.
void save_sighting(const SideFile& file, const SightedProcess& sighting);
// Nothing if there is none, or it is damaged.
std::optional<SightedProcess> load_sighting(const SideFile& file);

}  // namespace gputrace
