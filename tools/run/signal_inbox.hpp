// Takes a process's signals as data, in place of their usual effects.
#pragma once

#include <cstdint>
#include <optional>

#include "tracer/inspect/small_file.hpp"

namespace gputrace {

struct Arrival {
  int signal = 0;
  int code = 0;    // As si_code has it.
  int sender = 0;  // Zero for the kernel, and for a process outside this PID namespace.
  uint32_t user = 0;
  uint64_t value = 0;  // What sigqueue() was given.
};

class SignalInbox {
 public:
  // Blocks all signals in this thread, and so in those that it starts later. Throws std::system_error.
  SignalInbox();

  int descriptor() const { return queue_.get(); }
  // Never waits.
  std::optional<Arrival> take();

 private:
  Descriptor queue_;
};

}  // namespace gputrace
