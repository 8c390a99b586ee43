#include "shim/cuda/streams.hpp"

#include "tracer/format/ring_ends.hpp"

namespace gputrace::shim {

PER_TRACE(StreamState, streams);

namespace {

constexpr size_t kPollSlots = 1 << 12;
struct LastPolls {
  struct {
    std::atomic<uint64_t> handle;
    std::atomic<int64_t> recorded_ns;
    std::atomic<uint64_t> threads;  // Those that have recorded it since then, each as a bit chosen by its id.
  } slots[kPollSlots];
};
PER_TRACE(LastPolls, last_polls);

auto& last_poll(uint64_t handle) { return last_polls.slots[spread<kPollSlots>(handle)]; }

void forget_poll(uint64_t handle) {
  if (last_poll(handle).handle.load(kRelaxed) == handle) last_poll(handle).recorded_ns.store(0, kRelaxed);
}

void define_kind(const wire::StreamKind& kind) {
  // PyTorch makes 128 streams on each GPU that it uses.
  constexpr uint64_t kMost = 1100;
  if (++streams.kinds_defined > kMost || session.writer.try_define(kind) == 0)
    session.writer.set_flag(wire::kLacksStreamKinds);
}

}  // namespace

void open_handles(Call& call, Kind kind, Word stream, Word object) {
  const bool has_stream = kind != Kind::kSyncEvent && kind != Kind::kPollEvent;
  wire::Handles handles{0, object.value, wire::kNoDevice,
                        object.value != 0 ? device_of_handle(object.value) : int16_t{wire::kNoDevice}};
  if (has_stream) {
    handles.stream = call.stream(stream);
    handles.stream_device = device_of_stream(call, handles.stream);
    if (kind != Kind::kDestroyStream) note_capture(call, handles.stream);
  }
  call.open(kind, handles);
}

CUgraph ask_capturing_graph(uint64_t stream) {
  CUstreamCaptureStatus status{};
  CUgraph graph = nullptr;
  // The legacy stream cannot capture, and asking about it during a capture is an error.
  if (stream == wire::kLegacyStream || driver.capture_info == nullptr ||
      driver.capture_info(reinterpret_cast<CUstream>(stream), &status, nullptr, &graph, nullptr, nullptr) !=
          CUDA_SUCCESS) {
    return nullptr;
  }
  return status == CU_STREAM_CAPTURE_STATUS_ACTIVE ? graph : nullptr;
}

void CreateHandle::leave(Call& call) const {
  const uint64_t handle = call.result == 0 ? output_of(out) : 0;
  const int16_t device = on_current_device ? call.device() : int16_t{wire::kNoDevice};
  if (handle != 0 && !streams.devices.set(handle, static_cast<int16_t>(device + 1)))
    session.writer.count_drop(wire::kDropHandle);
  if (handle != 0 && blocking != 0) define_kind({{}, handle, device, blocking == wire::kBlockingStream});
  call.open(kind, kind == Kind::kCreateStream ? wire::Handles{handle, 0, device, wire::kNoDevice, blocking}
                                              : wire::Handles{0, handle, wire::kNoDevice, device});
}

void StreamCall::enter(Call& call) const {
  open_handles(call, kind, stream, event);
  call.timed = kind != Kind::kRecordEvent && kind != Kind::kStreamWait;
  if (kind == Kind::kDestroyStream) streams.devices.erase(stream.value);
  if (kind == Kind::kRecordEvent) forget_poll(event.value);
}

void SyncContext::enter(Call& call) const {
  call.open(Kind::kSyncDevice,
            wire::Handles{0, 0, context.value != 0 ? device_of_context(context) : call.device(), wire::kNoDevice});
}

void SyncContext::leave(Call& call) {
  if (call.result == 0) call.note_selection(call.payload<wire::Handles>().stream_device);
}

void EventInterval::leave(Call& call) const {
  if (!call.failed()) return;
  call.open(Kind::kEventInterval,
            wire::Handles{start.value, end.value, device_of_handle(start.value), device_of_handle(end.value)});
}

bool Poll::wanted(int result) const {
  const uint64_t handle = kind == Kind::kPollEvent ? event.value : stream.value + 1;
  if (result == 0) return forget_poll(handle), true;
  if (this_thread.drives_gpu && this_thread.level == Level::kJob) clock_unfinished_poll(handle);
  auto& last = last_poll(handle);
  // Cheaper than the cycle counter.
  const int64_t now = clock_ns(CLOCK_MONOTONIC_COARSE);
  if (this_thread.id == 0) [[unlikely]]
    introduce_thread();
  const uint64_t thread = uint64_t{1} << (this_thread.id & 63);
  if (last.handle.load(kRelaxed) == handle && now - last.recorded_ns.load(kRelaxed) < kPollRecordPeriodNs) {
    if ((last.threads.load(kRelaxed) & thread) != 0) return false;
    last.threads.fetch_or(thread, kRelaxed);
    return true;
  }
  last.threads.store(thread, kRelaxed);
  last.handle.store(handle, kRelaxed);
  last.recorded_ns.store(now, kRelaxed);
  if (recording()) session.writer.update_clock();
  return true;
}

void Poll::leave(Call& call) const { open_handles(call, kind, stream, event); }

}  // namespace gputrace::shim
