// Definitions that are made from outside a process, by `gputrace attach` or by watching it.
#pragma once

#include "tracer/format/definitions.hpp"
#include "tracer/values/occupation.hpp"

namespace gputrace::wire {

// Tail: why stacks are missing or incomplete, if they are.
struct Snapshot : Typed<Type::kSnapshot> {
  int64_t longest_pause_ns;  // Of any one thread.
  uint32_t traced;           // Otherwise the snapshot is all there is of this process.
  uint32_t reserved;
};

// Tail: the thread's name.
struct ThreadStack : Typed<Type::kThreadStack, 24> {
  Site site;
  int64_t still_ns;  // How long it was watched without making progress; zero if it made some, or was not watched.
  int32_t thread;
  uint32_t is_main;
  Occupation occupation;
  uint32_t reserved;
};

// The trace's ThreadStacks were read from outside, without a pause.
struct Sighting : Typed<Type::kSighting, 16> {
  int64_t taken_ns;  // By the writer's wall clock.
  // For how long, by then, the process and its descendants had used next to no CPU; zero if busy or unknown. Threads
  // that wait in CUDA or NCCL do not count, nor do those of the driver, of NCCL and of watchdogs.
  int64_t idle_ns;
  uint32_t is_stopped;  // By a signal or a debugger.
  uint32_t reserved;
};

// A GPU on which NVML lists the process. Tail: its UUID.
struct HeldGpu : Typed<Type::kHeldGpu> {
  uint64_t bytes;
  int32_t smi_index;
  uint32_t reserved;
};

// Written by a shim that was injected: calls before it, and between injections, are missing.
struct LateStart : Typed<Type::kLateStart> {};

static_assert(sizeof(Snapshot) == 16 && sizeof(ThreadStack) == 32 && sizeof(Sighting) == 24 && sizeof(HeldGpu) == 16);

}  // namespace gputrace::wire
