// What a thread was doing when it was seen from outside.
#pragma once

#include <cstdint>

namespace gputrace {

// Values are part of the trace format: add at the end.
enum class Occupation : uint32_t {
  kUnknown,
  kBusy,
  kBlocked,  // On something that no other value names.
  kSleeping,
  kOnLock,  // Or a condition, a queue or another thread.
  kOnChild,
  kOnPipe,
  kOnSocket,
  kOnFile,
  kOnTerminal,
  kOnSignal,
  kOnDescriptors,  // In poll or select.
  kLast = kOnDescriptors,
};

}  // namespace gputrace
