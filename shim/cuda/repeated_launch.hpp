// The hot path: a launch of a kernel that has run before. It writes the same event as Launch, and hands over to that
// whenever anything is out of the ordinary.
#pragma once

#include "shim/cuda/launch.hpp"

namespace gputrace::shim {

class RepeatedLaunch {
 public:
  // Returns null, having recorded nothing, if the launch must take the general path.
  static wire::Event* enter(const Entry& entry, Launch& launch, Level outer);
  static void leave(const Entry& entry, Launch& launch, wire::Event& event, int result, Level outer);
};

}  // namespace gputrace::shim
