// Recorders for capturing and launching graphs, which may hold collectives.
#pragma once

#include "shim/cuda/streams.hpp"

namespace gputrace::shim {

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
