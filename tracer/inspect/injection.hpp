// What `gputrace attach --inject` and the shim that it loads tell each other, in the shim's variable
// gputrace_injection.
#pragma once

#include <cstdint>

namespace gputrace {

struct Injection {
  // The values are unusual because, for a moment during the load, the variable's address shows other bytes of the file.
  enum State : uint32_t { kLoading, kIdle = 0x67747200, kStarting, kRecording, kFailed };

  State state;
  // These are written by the tool. The shim restores the job's calls when told to stop, or when the beat ceases.
  uint32_t stop;
  uint32_t heartbeat;
  char run_id[96];
  char cupti[1024];  // As GPUTRACE_CUPTI would be.
};

}  // namespace gputrace
