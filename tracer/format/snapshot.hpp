// Definitions that `gputrace attach` makes from outside a process.
#pragma once

#include "tracer/format/definitions.hpp"

namespace gputrace::wire {

// Tail: why stacks are missing or incomplete, if they are.
struct Snapshot : Typed<Type::kSnapshot> {
  int64_t longest_pause_ns;  // Of any one thread.
  uint32_t traced;           // Otherwise the snapshot is all there is of this process.
  uint32_t reserved;
};

// Tail: the thread's name.
struct ThreadStack : Typed<Type::kThreadStack> {
  Site site;
  int64_t still_ns;  // How long it was watched without making progress; zero if it made some, or was not watched.
  int32_t thread;
  uint32_t is_main;
};

// A GPU on which NVML lists the process. Tail: its UUID.
struct HeldGpu : Typed<Type::kHeldGpu> {
  uint64_t bytes;
  int32_t smi_index;
  uint32_t reserved;
};

// Written by a shim that was injected: calls before it, and between injections, are missing.
struct LateStart : Typed<Type::kLateStart> {};

static_assert(sizeof(Snapshot) == 16 && sizeof(ThreadStack) == 24 && sizeof(HeldGpu) == 16);

}  // namespace gputrace::wire
