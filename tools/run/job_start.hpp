// Starts the job of `gputrace run` with the signal mask, dispositions and timers that the wrapper was started with.
#pragma once

#include <string>
#include <vector>

#include "tools/watch/process_tree.hpp"
#include "tracer/inspect/small_file.hpp"

namespace gputrace {

// The job's process exists from the start, but runs its command only once the wrapper is ready for signals. Until then
// a signal acts on the wrapper as it would on a program that is just starting, so none is lost and none doubled.
class JobStart {
 public:
  // Call before any signal setting is changed, and before any thread is started.
  explicit JobStart(const std::vector<std::string>& command);

  ProcessId process() const { return process_; }
  // Lets the command run. Returns an errno if it cannot.
  int release();

 private:
  ProcessId process_{};
  std::optional<Descriptor> gate_;
  int error_ = 0;
};

// Opens /dev/null on any closed standard stream. Otherwise the wrapper's own files would take those descriptors, and
// receive its messages. The job still finds them closed.
void fill_closed_standard_streams();

}  // namespace gputrace
