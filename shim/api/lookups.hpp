// Hands out wrappers to programs that look entry points up instead of importing them.
#pragma once

#include "shim/base/entry.hpp"

namespace gputrace::shim {

inline constexpr int kUnstatedVersion = -1;

const Api* api_named(const char* symbol);
// The wrapper that forwards to `real`, or `real` itself if all of this call's wrappers are taken.
void* bind(const Api& api, void* real);

// cuGetProcAddress and the runtime's calls like it.
struct ResolveEntry {
  const char* name;
  void** out;
  int version;
  uint64_t flags;
  void* resolver = nullptr;  // Set if this is the driver's own.

  void always(int result) const;
};

}  // namespace gputrace::shim
