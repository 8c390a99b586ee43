// For the threads with which `gputrace run` watches its job.
#pragma once

#include <condition_variable>
#include <thread>

namespace gputrace {

// False if it was told to stop.
inline bool sleep_for(const std::stop_token& stop, std::chrono::duration<double> time) {
  std::mutex mutex;
  std::unique_lock lock(mutex);
  std::condition_variable_any().wait_for(lock, stop, std::chrono::ceil<std::chrono::milliseconds>(time),
                                         [] { return false; });
  return !stop.stop_requested();
}

}  // namespace gputrace
