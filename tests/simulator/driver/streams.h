// Streams, the scheduler that runs their work in order, and stream capture.
#pragma once

#include <chrono>
#include <deque>
#include <map>
#include <memory>

#include "common/back_door.h"
#include "driver/driver.h"

namespace sim {

constexpr int kGreatestPriority = -5;

// A point in a stream. A null ticket has been passed already.
using Ticket = std::shared_ptr<bool>;
inline bool passed(const Ticket& ticket) { return !ticket || *ticket; }

struct QueuedWork {
  std::vector<Ticket> after;
  Work work;
  Ticket done;
  std::chrono::steady_clock::time_point launched;  // Set only for work that starts late.
};

// For each stream of a capture, how many of its nodes are known to come before some point.
using CaptureProgress = std::map<CUstream, size_t>;

struct Capture {
  uint64_t id = 0;
  CUgraph graph = nullptr;
  CUstream origin = nullptr;
  CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
  pthread_t thread{};
  bool invalidated = false;
  bool ended = false;
  std::map<CUstream, CaptureProgress> members;
};

}  // namespace sim

struct CUstream_st {
  CUcontext context = nullptr;
  unsigned flags = 0;
  int priority = 0;
  uint64_t id = 0;
  std::deque<sim::QueuedWork> queue;
  std::shared_ptr<sim::Capture> capture;

  bool is_legacy() const { return context->legacy_stream == this; }
  bool is_blocking() const { return !(flags & CU_STREAM_NON_BLOCKING); }
};

namespace sim {

// streams.cpp
CUstream create_stream(CUcontext context, unsigned flags, int priority);
void destroy_streams_of(CUcontext context);
// Checks a handle, and replaces the default streams' special ones.
CUresult resolve_stream(CUstream& stream);
// Queues the work, or adds it to the graph that the stream is capturing.
CUresult submit(CUstream stream, Work work);
// The same for a kernel, which the GPU starts some time after its launch.
CUresult submit_kernel(CUstream stream, Work work);
CUresult submit_host_function(CUstream stream, std::function<void()> function);

// scheduler.cpp. The waits release the driver's lock meanwhile, and return the context's fault if it has one.
Ticket enqueue(CUstream stream, Work work, const Ticket& after = nullptr);
void enqueue_late(CUstream stream, Work work);
// Lets the GPUs make up their lag: all that was launched so far, and need not wait for anything else, runs now.
void catch_up();
// All that work queued on the stream now would have to wait for.
std::vector<Ticket> predecessors(CUstream stream);
void drop_work_of(CUcontext context);
CUcontext context_of_running_work();
CUresult poll(CUcontext context, const std::vector<Ticket>& tickets);
CUresult wait_for(CUcontext context, const std::vector<Ticket>& tickets);
inline CUresult wait_for_stream(CUstream stream) { return wait_for(stream->context, predecessors(stream)); }
CUresult wait_for_context(CUcontext context);

// graphs.cpp. Each refusal invalidates the captures that it protects.
CUresult invalidate(Capture& capture, CUresult error);
CUresult capture_work(CUstream stream, Work work);
CUresult refuse_if_capturing(CUstream stream);
CUresult refuse_if_capturing_in(CUcontext context);
CUresult refuse_unsafe_call_during_capture();

}  // namespace sim
