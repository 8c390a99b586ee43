// The calling thread's return addresses, without those in the shim.
#pragma once

#include <cstddef>
#include <cstdint>

namespace gputrace::shim {

struct RawStack {
  static constexpr size_t kDeepest = 64;

  size_t depth = 0;
  uint64_t addresses[kDeepest];
  uint64_t slots[kDeepest];  // Where each return address lies on the stack.
};

// Loads the unwinder. Until then stacks are empty. Uses the dynamic loader, so call it outside any Note.
void prepare_unwinder();
void unwind(RawStack& stack);

}  // namespace gputrace::shim
