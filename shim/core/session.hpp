// This process's trace.
//
// Rules for all code in the shim:
//  - Use only glibc 2.28. No malloc, no exceptions, no signal handlers, no descriptor kept open.
//  - Never initialise CUDA, create a context, synchronise, or touch the last error or errno.
//  - Never call into the dynamic loader while holding a lock.
//  - Never touch a file system that may be remote; TraceFile knows how.
//  - Make system calls that can cancel a thread only under a Note or a NoCancellation.
//  - State must be valid when all zeroes: hooks run before constructors.
//  - If something fails, stop recording and let the job go on.
#pragma once

#include <optional>
#include <span>
#include <utility>

#include "shim/core/containers.hpp"
#include "shim/core/lock.hpp"
#include "tracer/format/failures.hpp"
#include "tracer/writer/trace_writer.hpp"

namespace gputrace::shim {

enum class Phase : uint8_t {
  kIdle,
  kNotes,      // Only notes so far, in memory or in a small file.
  kRecording,  // The process has called CUDA or NCCL.
  kOff,
};

struct Session {
  std::atomic<Phase> phase;
  std::atomic<bool> cuda_ready;      // CUDA is initialised and its devices are recorded.
  std::atomic<bool> mask_unsettled;  // A mask change awaits the next use of a GPU.
  TraceWriter writer;
};

extern constinit Session session;

inline bool recording() { return session.phase.load(std::memory_order_acquire) == Phase::kRecording; }

// Creates the full trace if there is none yet. False if this process is not to be recorded.
bool start_recording();

// Permission to write outside a wrapped call. Until recording starts, the file may be swapped under the trace.
class Note {
 public:
  Note();
  explicit operator bool() const { return open_; }
  // Makes sure that there is a file.
  void persist() const;
  void write_failure(wire::Failure failure, std::span<const wire::Value> values, std::string_view type,
                     std::string_view message, std::string_view cell = {}) const;

 private:
  std::optional<NoCancellation> no_cancellation_;
  Restore<int> errno_;
  Restore<bool> in_note_;
  std::optional<Holding> holding_;
  bool open_ = false;
};

// Prints the process's one line on stderr, if it has not yet, and never raises SIGPIPE.
void complain(std::string_view message);

// Defines each text once.
wire::Id text_id(std::string_view text);

// Records the environment variables that bear on diagnosis, and the rank, where they have changed.
void note_environment();

bool child_has_trace(int pid);
void note_ending(wire::Ending ending, int exit_code);
// False in the child of a vfork or a raw clone, which must leave the parent's trace alone.
bool is_traced_process();
void initialise_process();
bool was_forked_after_init();

// State that refers to the trace, which a forked child must start afresh.
struct WipedAfterFork {
  void* start;
  size_t size;
};

// The linker makes the list, and there is no constructor: either would touch these pages in every process.
#define PER_TRACE(Type, name) \
  constinit Type name{};      \
  [[gnu::used, gnu::section("per_trace")]] constinit static WipedAfterFork name##_wiper { &(name), sizeof(name) }

}  // namespace gputrace::shim
