// What `gputrace run` knows of how its command ended: whether it was killed, by whom, and why. It goes into a small
// trace of its own, as a preloaded launcher's does.
#pragma once

#include <mutex>
#include <string>

#include "tracer/writer/trace_file.hpp"

namespace gputrace {

// Several threads may use it at once.
class ChildRecord {
 public:
  ChildRecord(int child, std::string shim);

  // Makes the file only if the child has a trace, so that a command that never used a GPU leaves nothing behind.
  void note(wire::ChildAction action, int signal);
  // There are notes, but no file for them.
  bool is_unsaved();
  // Makes the file all the same: the child may be a shell or a launcher, whose descendants have the traces.
  void save();
  void finish();

 private:
  void create_file();

  int child_;
  std::string shim_;
  PathText pattern_;
  std::mutex mutex_;
  TraceFile file_{shim_};
  TraceWriter writer_;
  bool started_;
  bool has_notes_ = false;
};

}  // namespace gputrace
