// Recorders for streams, events, synchronisation and capture.
#pragma once

#include "shim/core/call.hpp"

namespace gputrace::shim {

struct StreamState {
  WordMap<int16_t, 1 << 16> devices;  // Of streams and events, plus one.
  std::atomic<int> captures;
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

struct CreateHandle {
  Kind kind;
  const void* out;
  bool on_current_device = true;
  static bool wanted(int) { return true; }
  void leave(Call& call) const;
};

struct StreamCall {
  Kind kind;
  Word stream = {};
  Word event = {};
  void enter(Call& call) const;
};

struct SyncContext {
  Word context;
  void enter(Call& call) const;
};

struct EventInterval {
  Word start;
  Word end;
  static bool wanted(int) { return false; }
  void leave(Call& call) const;
};

// Watchdogs and spinning threads poll without end, so an unchanged "not ready" is recorded only now and then.
struct Poll {
  Kind kind;
  Word stream;
  Word event = {};
  bool wanted(int result) const;
  void leave(Call& call) const;
};

struct BeginCapture {
  Word stream;
  void enter(Call& call) const;
  static void leave(Call& call);
};

struct EndCapture {
  Word stream;
  const void* out;
  void enter(Call& call) const;
  void leave(Call& call) const;
};

// A graph or executable graph that holds what `source` holds.
struct DeriveGraph {
  const void* out;
  const void* source;
  static bool wanted(int) { return true; }
  void leave(Call& call) const;
};

struct GraphLaunch {
  Word executable;
  Word stream;
  void enter(Call& call) const;
  void leave(Call& call) const;
};

}  // namespace gputrace::shim
