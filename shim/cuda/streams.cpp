#include "shim/cuda/streams.hpp"

#include "shim/nccl/captured.hpp"

namespace gputrace::shim {

PER_TRACE(StreamState, streams);

namespace {

constexpr size_t kPollSlots = 1 << 12;
struct LastPolls {
  struct {
    std::atomic<uint64_t> handle;
    std::atomic<int64_t> recorded_ns;
  } slots[kPollSlots];
};
PER_TRACE(LastPolls, last_polls);

auto& last_poll(uint64_t handle) { return last_polls.slots[spread<kPollSlots>(handle)]; }

void forget_poll(uint64_t handle) {
  if (last_poll(handle).handle.load(kRelaxed) == handle) last_poll(handle).recorded_ns.store(0, kRelaxed);
}

void open_handles(Call& call, Kind kind, Word stream, Word object) {
  const bool has_stream = kind != Kind::kSyncEvent && kind != Kind::kPollEvent && kind != Kind::kSyncDevice;
  wire::Handles handles{0, object.value, wire::kNoDevice,
                        object.value != 0 ? device_of_handle(object.value) : int16_t{wire::kNoDevice}};
  if (has_stream) {
    handles.stream = call.stream(stream);
    handles.stream_device = device_of_stream(call, handles.stream);
    if (kind != Kind::kDestroyStream) note_capture(call, handles.stream);
  }
  if (kind == Kind::kSyncDevice) handles.stream_device = call.device();
  call.open(kind, handles);
}

}  // namespace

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
  call.open(kind, kind == Kind::kCreateStream ? wire::Handles{handle, 0, device, wire::kNoDevice}
                                              : wire::Handles{0, handle, wire::kNoDevice, device});
}

void StreamCall::enter(Call& call) const {
  open_handles(call, kind, stream, event);
  call.timed = kind != Kind::kRecordEvent && kind != Kind::kStreamWait;
  if (kind == Kind::kDestroyStream) streams.devices.set(stream.value, 0);
  if (kind == Kind::kRecordEvent) forget_poll(event.value);
}

void SyncContext::enter(Call& call) const {
  call.open(Kind::kSyncDevice,
            wire::Handles{0, 0, context.value != 0 ? device_of_context(context) : call.device(), wire::kNoDevice});
}

void EventInterval::leave(Call& call) const {
  if (!call.failed()) return;
  call.open(Kind::kEventInterval,
            wire::Handles{start.value, end.value, device_of_handle(start.value), device_of_handle(end.value)});
}

bool Poll::wanted(int result) const {
  constexpr int64_t kQuietNs = 1'000'000'000;
  const uint64_t handle = kind == Kind::kPollEvent ? event.value : stream.value + 1;
  if (result == 0) return forget_poll(handle), true;
  auto& last = last_poll(handle);
  // Cheaper than the cycle counter.
  const int64_t now = clock_ns(CLOCK_MONOTONIC_COARSE);
  if (last.handle.load(kRelaxed) == handle && now - last.recorded_ns.load(kRelaxed) < kQuietNs) return false;
  last.handle.store(handle, kRelaxed);
  last.recorded_ns.store(now, kRelaxed);
  if (recording()) session.writer.update_clock();
  return true;
}

void Poll::leave(Call& call) const { open_handles(call, kind, stream, event); }

void BeginCapture::enter(Call& call) const { open_handles(call, Kind::kBeginCapture, stream, {}); }

void BeginCapture::leave(Call& call) {
  if (call.result != 0) return;
  ++streams.captures;
  copy_captured(word(ask_capturing_graph(call.payload<wire::Handles>().stream)), 0);
}

void EndCapture::enter(Call& call) const { open_handles(call, Kind::kEndCapture, stream, {}); }

void EndCapture::leave(Call& call) const {
  wire::Handles& handles = call.payload<wire::Handles>();
  if (call.result == 0) handles.object = output_of(out);
  if (call.result == 0 || call.result == CUDA_ERROR_STREAM_CAPTURE_INVALIDATED ||
      call.result == CUDA_ERROR_STREAM_CAPTURE_UNJOINED) {
    --streams.captures;
  }
}

void DeriveGraph::leave(Call& call) const {
  if (call.result == 0) copy_captured(output_of(out), word(source));
}

void GraphLaunch::enter(Call& call) const { open_handles(call, Kind::kGraphLaunch, stream, executable); }

void GraphLaunch::leave(Call& call) const {
  if (call.result != 0) return;
  call.note_use(call.payload<wire::Handles>().stream_device);
  replay_captured(executable.value, call);
}

}  // namespace gputrace::shim
