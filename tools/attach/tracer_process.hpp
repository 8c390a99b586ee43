// A short-lived process that shares gputrace's memory and descriptors, for work that killing gputrace must not cut off
// halfway.
#pragma once

#include <functional>

namespace gputrace {

// The calling thread waits meanwhile, and gets what `work` throws. False if no process could be started.
// The process takes no signals, and dies with gputrace except inside an OutlivesGputrace.
bool run_in_tracer_process(const std::function<void()>& work);

// While one exists, the tracer process survives gputrace's death. Code in its scope must take no lock, and so must not
// allocate: the thread that holds the lock may have been killed. It does nothing outside a tracer process.
class OutlivesGputrace {
 public:
  OutlivesGputrace();
  OutlivesGputrace(const OutlivesGputrace&) = delete;
  OutlivesGputrace& operator=(const OutlivesGputrace&) = delete;
  ~OutlivesGputrace();
};

}  // namespace gputrace
