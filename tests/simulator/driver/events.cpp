// Events, also those shared between processes.
#include <atomic>
#include <cstring>

#include "common/shared_file.h"
#include "driver/profiler.h"
#include "driver/streams.h"

namespace sim {
namespace {

using Clock = std::chrono::steady_clock;

// How often an interprocess event was recorded, and how many of those records its streams have passed.
struct SharedEvent {
  std::atomic<uint64_t> recorded;
  std::atomic<uint64_t> completed;
};

struct EventName {
  int pid;
  int serial;
};

}  // namespace
}  // namespace sim

struct CUevent_st {
  CUcontext context = nullptr;
  unsigned flags = 0;
  bool recorded = false;
  sim::Ticket ticket;
  std::shared_ptr<std::chrono::steady_clock::time_point> time;
  std::shared_ptr<sim::Capture> capture;  // Where it was last recorded, if that was in a capture.
  sim::CaptureProgress progress;
  void* shared = nullptr;
  int serial = 0;
};

namespace sim {
namespace {

auto& events = immortal<std::set<CUevent>>();

SharedEvent* shared_part(CUevent event) { return static_cast<SharedEvent*>(event->shared); }

void* map_shared_event(EventName name) {
  if (machine().state_folder.empty()) return nullptr;
  const std::string file = "/event-" + std::to_string(name.pid) + "-" + std::to_string(name.serial);
  return map_shared_file(machine().state_folder + file, sizeof(SharedEvent));
}

CUresult check_event(CUevent event) {
  REQUIRE(events.contains(event), INVALID_HANDLE);
  return check_context(event->context);
}

Ticket latest_record(CUevent event) {
  const SharedEvent* shared = shared_part(event);
  if (!shared || shared->completed >= shared->recorded) return event->ticket;
  // The record may be another process's. A stream of our own turns it into a ticket.
  return enqueue(create_stream(event->context, CU_STREAM_NON_BLOCKING, 0), [shared, target = shared->recorded.load()] {
    return shared->completed >= target ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
  });
}

CUresult check_observable(CUevent event) {
  TRY(check_event(event));
  if (event->capture) return invalidate(*event->capture, CUDA_ERROR_CAPTURED_EVENT);
  return refuse_unsafe_call_during_capture();
}

CUresult join_capture(CUstream stream, CUevent event) {
  REQUIRE(!event->capture->ended, INVALID_VALUE);
  if (stream->is_legacy()) return invalidate(*event->capture, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
  if (stream->capture && stream->capture != event->capture) {
    return invalidate(*stream->capture, CUDA_ERROR_STREAM_CAPTURE_MERGE);
  }
  stream->capture = event->capture;
  CaptureProgress& known = stream->capture->members[stream];
  for (const auto& [member, nodes] : event->progress) known[member] = std::max(known[member], nodes);
  return CUDA_SUCCESS;
}

}  // namespace

extern "C" {

CUresult cuEventCreate(CUevent* event, unsigned flags) {
  ENTER(kContext);
  REQUIRE(event && (!(flags & CU_EVENT_INTERPROCESS) || (flags & CU_EVENT_DISABLE_TIMING)), INVALID_VALUE);
  return answer(event, *events.insert(new CUevent_st{current_context(), flags}).first);
}

CUresult cuEventDestroy_v2(CUevent event) {
  ENTER(kInit);
  REQUIRE(events.erase(event), INVALID_HANDLE);
  const std::unique_ptr<CUevent_st> owned(event);
  return check_context(event->context);
}

CUresult cuEventRecordWithFlags(CUevent event, CUstream stream, unsigned flags) {
  ENTER(kInit);
  TRY(check_event(event));
  TRY(resolve_stream(stream));
  REQUIRE(event->context == stream->context, INVALID_HANDLE);
  if (stream->capture) {
    REQUIRE(!stream->capture->invalidated, STREAM_CAPTURE_INVALIDATED);
    if (flags & CU_EVENT_RECORD_EXTERNAL) return capture_work(stream, nullptr);
    event->capture = stream->capture;
    event->progress = stream->capture->members[stream];
    return CUDA_SUCCESS;
  }
  TRY(refuse_if_capturing(stream));
  event->capture = nullptr;
  event->recorded = true;
  event->time = std::make_shared<Clock::time_point>();
  SharedEvent* shared = shared_part(event);
  if (shared) ++shared->recorded;
  event->ticket = enqueue(stream, [time = event->time, shared] {
    *time = Clock::now();
    if (shared) ++shared->completed;
    return CUDA_SUCCESS;
  });
  return CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent event, CUstream stream) { return cuEventRecordWithFlags(event, stream, 0); }

CUresult cuEventQuery(CUevent event) {
  ENTER(kInit);
  TRY(check_observable(event));
  TRY(poll(event->context, {event->ticket}));
  const SharedEvent* shared = shared_part(event);
  return shared && shared->completed < shared->recorded ? CUDA_ERROR_NOT_READY : CUDA_SUCCESS;
}

CUresult cuEventSynchronize(CUevent event) {
  return profiled(__func__, &event, nullptr, [&] {
    TRY(check_observable(event));
    return wait_for(event->context, {latest_record(event)});
  });
}

CUresult cuEventElapsedTime_v2(float* milliseconds, CUevent start, CUevent end) {
  ENTER(kInit);
  for (CUevent event : {start, end}) {
    TRY(check_observable(event));
    REQUIRE(event->recorded && !(event->flags & CU_EVENT_DISABLE_TIMING), INVALID_HANDLE);
  }
  REQUIRE(start->context == end->context, INVALID_HANDLE);
  TRY(poll(end->context, {start->ticket, end->ticket}));
  return answer(milliseconds, std::chrono::duration<float, std::milli>(*end->time - *start->time).count());
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned flags) {
  ENTER(kInit);
  TRY(resolve_stream(stream));
  TRY(check_event(event));
  if (event->capture) return join_capture(stream, event);
  if (stream->capture) {
    if (!event->recorded || (flags & CU_EVENT_WAIT_EXTERNAL)) return CUDA_SUCCESS;
    return invalidate(*stream->capture, CUDA_ERROR_STREAM_CAPTURE_ISOLATION);
  }
  TRY(refuse_if_capturing(stream));
  enqueue(stream, nullptr, latest_record(event));
  return CUDA_SUCCESS;
}

CUresult cuIpcGetEventHandle(CUipcEventHandle* handle, CUevent event) {
  ENTER(kInit);
  TRY(check_event(event));
  REQUIRE(handle && (event->flags & CU_EVENT_INTERPROCESS), INVALID_VALUE);
  if (!event->shared) {
    static int events_shared = 0;
    event->serial = ++events_shared;
    event->shared = map_shared_event({getpid(), event->serial});
    REQUIRE(event->shared, MAP_FAILED);
    // A record from before the export still has to be waited for.
    SharedEvent* shared = shared_part(event);
    ++shared->recorded;
    const Work complete = [shared] {
      ++shared->completed;
      return CUDA_SUCCESS;
    };
    enqueue(create_stream(event->context, CU_STREAM_NON_BLOCKING, 0), complete, event->ticket);
  }
  const EventName name{getpid(), event->serial};
  *handle = {};
  std::memcpy(handle->reserved, &name, sizeof name);
  return CUDA_SUCCESS;
}

CUresult cuIpcOpenEventHandle(CUevent* event, CUipcEventHandle handle) {
  ENTER(kContext);
  EventName name{};
  std::memcpy(&name, handle.reserved, sizeof name);
  REQUIRE(event && name.serial > 0, INVALID_VALUE);
  REQUIRE(name.pid != getpid(), INVALID_CONTEXT);
  void* shared = map_shared_event(name);
  REQUIRE(shared, MAP_FAILED);
  *event = new CUevent_st{current_context(), CU_EVENT_INTERPROCESS | CU_EVENT_DISABLE_TIMING};
  (*event)->shared = shared;
  events.insert(*event);
  return CUDA_SUCCESS;
}

}  // extern "C"
}  // namespace sim
