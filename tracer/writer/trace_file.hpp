// One process's trace file: mapped where it was asked for if that is safe, and otherwise spooled and copied there.
#pragma once

#include "tracer/copy/spool.hpp"

namespace gputrace {

class TraceFile {
 public:
  // `shim` is the path of libgputrace.so, or empty if this code is part of it. It must outlive this.
  explicit constexpr TraceFile(std::string_view shim = {}) : shim_(shim) {}

  // Puts a file under the writer, in place of its small one if it has one. False if there is to be no trace.
  bool create(TraceWriter& writer, Extent extent, const Settings& settings, std::string_view pattern);
  // After the ending has been written. Waits a second at most for a network file system.
  void finish(TraceWriter& writer, const Settings& settings);
  // For the user, if either of those met trouble.
  std::string_view complaint() const { return complaint_.view(); }

 private:
  bool create_spooled(TraceWriter& writer, Extent extent, const Settings& settings, const Mounts& mounts);
  void complain_of_copy(int error);

  std::string_view shim_;
  PathText destination_;
  std::optional<TraceFolder> folder_;
  Spool spool_;
  FixedText<1380> complaint_;
};

// Whether the process with this pid, a child of `parent`, has a trace. Touches no network file system.
bool child_has_trace(std::string_view pattern, const wire::Identity& parent, int pid);
// Whether a glance shows that another process of this run has one. Touches no network file system either.
bool run_has_trace(std::string_view pattern, const wire::Identity& own);

}  // namespace gputrace
