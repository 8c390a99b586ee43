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

#include "shim/base/containers.hpp"
#include "shim/base/lock.hpp"
#include "tracer/format/failures.hpp"
#include "tracer/writer/trace_writer.hpp"

namespace gputrace::shim {

enum class Phase : uint8_t {
  kIdle,
  kNotes,      // Only notes so far, in memory or in a small file.
  kProbing,    // The same, and calls that only ask questions, of which first failures are kept.
  kCramped,    // It has begun its GPU work, but only the small file found room.
  kRecording,  // It has begun its GPU work.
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

inline bool has_called_cuda() {
  const Phase phase = session.phase.load(std::memory_order_acquire);
  return phase == Phase::kProbing || phase == Phase::kCramped || phase == Phase::kRecording;
}

// Gives the thread its id, and arranges for its chunks to be released when it ends.
void introduce_thread();

// Hold a Note to write to the trace outside a wrapped call. Until recording starts, another thread may replace the
// trace's file; without a Note, only adding definitions is safe then.
class Note {
 public:
  Note();
  explicit operator bool() const { return open_; }
  // Makes sure that there is a file.
  void persist() const;
  // At the first wrapped call. Each name ends with a NUL.
  void begin_probing(std::string_view api_names) const;
  // Creates the file for a rank, and for the first process of a run. Any other process gets one only when it has
  // something to report.
  void persist_unless_helper() const;
  // Call it at the first call that does GPU work.
  void begin_recording() const;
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
