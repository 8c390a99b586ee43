// The job's side of a trace that is bound for a network file system: a file on node-local storage, and a process of
// its own that copies it (copier.hpp).
#pragma once

#include "tracer/copy/format.hpp"
#include "tracer/inspect/mounts.hpp"
#include "tracer/writer/trace_folder.hpp"

namespace gputrace {

class Spool {
 public:
  // Backs the writer's trace with a local file, or enlarges its small file. Returns an errno.
  int create(TraceWriter& writer, Extent extent, const Settings& settings, std::string_view destination,
             const Mounts& mounts);
  // `shim` is the path of libgputrace.so, or empty if this code is part of it. Returns an errno.
  int start_copier(std::string_view shim);
  // Gives the copier a moment to deliver the ending. Returns the errno with which it failed, if it did.
  int wait_for_copier(const TraceWriter& writer) const;

  // Empty until there is a file.
  const PathText& path() const { return path_; }

 private:
  PathText path_;
  bool has_copier_ = false;
};

// Whether the process with this pid, a child of `parent`, has a spool file.
bool spool_holds_child(const Mounts& mounts, const wire::Identity& parent, int pid);
bool spool_holds_run(const Mounts& mounts, const wire::Identity& own);

// For the words of a SpoolNote. The wait may end early.
void wait_while_zero(uint32_t& word, int64_t timeout_ns);
void set_and_wake(uint32_t& word);

}  // namespace gputrace
