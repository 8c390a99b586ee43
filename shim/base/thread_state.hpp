// Per-thread state. It has no constructor or destructor, because hooks run while threads start and end.
#pragma once

#include <cerrno>

#include "tracer/format/totals.hpp"
#include "tracer/writer/trace_writer.hpp"

namespace gputrace::shim {

// The innermost library whose wrapped call the thread is in. A call made from its own level or below is nested.
enum class Level : uint8_t { kJob, kNccl, kCuda, kShim };

// The part of a program that a Python stack is in.
enum class Stage : uint8_t { kOther, kSetUp, kOptimizer, kBackward };

struct ThreadState {
  Level level;
  bool in_note;
  bool runs_backward;  // One of PyTorch's autograd threads.
  bool calls_backward;
  Stage stage;              // Of the Python stack that was read last.
  int16_t selected_device;  // By cudaSetDevice; decides while there is no context.
  int16_t context_device;
  uint32_t context_epoch;
  int32_t id;  // Zero until the thread first records.
  int32_t group_depth;
  int* error_number;  // Its errno, which would cost a call to find. Set together with the id.
  const void* context;
  const void* nested_kernel;   // The driver's handle for the kernel that a runtime call is launching.
  const void* refused_kernel;  // Of the thread's last launch that failed.
  bool drives_gpu;             // The thread has launched work, so the step clock accounts for its time.
  bool times_launch;           // The launch in progress is one of the few whose duration is measured.
  uint64_t clock_due;          // The tick from which its next call must update the step clock.
  wire::Site last_clocked_site;
  uint64_t last_launch_stream;
  uint64_t last_work_ticks;
  uint64_t last_collective_stream;
  uint64_t last_marker;        // The event that it last recorded on one of those streams,
  uint64_t last_marker_ticks;  // and when.
  wire::Site last_work_site;
  uint64_t last_work_order;  // order_of(last_work_site).
  uint64_t work_count;
  wire::Loop* last_loop;
  uint64_t exception_in_flight;  // A hash of the exception in flight that was recorded last.
  Cursor calls;
  Cursor collectives;
  struct {
    uint64_t start;
    uint64_t end;
    uint32_t unload_epoch;
  } last_importer;
};

[[gnu::tls_model("initial-exec")]] extern constinit thread_local ThreadState this_thread;

template <class T>
class Restore {
 public:
  explicit Restore(T& target) : target_(target), saved_(target) {}
  Restore(T& target, T value) : Restore(target) { target = value; }
  Restore(const Restore&) = delete;
  Restore& operator=(const Restore&) = delete;
  ~Restore() { target_ = saved_; }

 private:
  T& target_;
  T saved_;
};

}  // namespace gputrace::shim
