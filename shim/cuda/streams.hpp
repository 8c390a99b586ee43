// Recorders for streams, events and synchronisation.
#pragma once

#include "shim/call/call.hpp"

namespace gputrace::shim {

struct StreamState {
  WordMap<int16_t, 1 << 16> devices;  // Of streams and events, plus one.
  std::atomic<int> captures;
  std::atomic<uint64_t> kinds_defined;
};
extern StreamState streams;

inline int16_t device_of_handle(uint64_t handle) { return static_cast<int16_t>(streams.devices.find(handle) - 1); }

inline int16_t device_of_stream(Call& call, uint64_t stream) {
  return stream <= wire::kPerThreadStream ? call.device() : device_of_handle(stream);
}

CUgraph ask_capturing_graph(uint64_t stream);

// The graph that the stream's work is going into, or null. Also flags the call.
inline CUgraph note_capture(Call& call, uint64_t stream) {
  if (streams.captures.load(kRelaxed) <= 0) [[likely]]
    return nullptr;
  CUgraph graph = ask_capturing_graph(stream);
  if (graph != nullptr) call.flags |= wire::kCaptured;
  return graph;
}

// Opens an event whose payload is Handles.
void open_handles(Call& call, Kind kind, Word stream, Word object);

struct CreateHandle {
  Kind kind;
  const void* out;
  bool on_current_device = true;
  uint32_t blocking = 0;
  static bool wanted(int) { return true; }
  void leave(Call& call) const;
};

inline CreateHandle create_stream(const void* out, unsigned flags) {
  const bool blocks = (flags & CU_STREAM_NON_BLOCKING) == 0;
  return {
      .kind = Kind::kCreateStream, .out = out, .blocking = blocks ? wire::kBlockingStream : wire::kNonBlockingStream};
}

struct StreamCall {
  Kind kind;
  Word stream = {};
  Word event = {};
  void enter(Call& call) const;
};

// The first such call on each device is kept, since it may be what created the context there.
struct SyncContext {
  Word context = {};  // None means the current one.
  void enter(Call& call) const;
  static void leave(Call& call);
};

struct EventInterval {
  Word start;
  Word end;
  static bool wanted(int) { return false; }
  void leave(Call& call) const;
};

// Watchdogs and spinning threads poll without end, so an unchanged "not ready" is recorded only this often by each
// thread.
inline constexpr int64_t kPollRecordPeriodNs = 1'000'000'000;

struct Poll {
  Kind kind;
  Word stream;
  Word event = {};
  bool wanted(int result) const;
  void leave(Call& call) const;
};

}  // namespace gputrace::shim
