// The stacks of a call.
#pragma once

#include "shim/stacks/native_stack.hpp"
#include "shim/stacks/python_stack.hpp"

namespace gputrace::shim {

inline wire::Site capture_site(const Entry& entry, uint64_t variant) {
  const wire::Id frames = load_acquire(python.layout) != nullptr ? python_stack() : 0;
  return {cached_native_stack(entry, variant, frames != 0), frames};
}

inline wire::Site exact_site() { return {exact_native_stack(), python_stack()}; }

}  // namespace gputrace::shim
