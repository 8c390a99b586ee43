#include "shim/nccl/captured.hpp"

#include "shim/cuda/streams.hpp"
#include "shim/nccl/collectives.hpp"

namespace gputrace::shim {
namespace {

struct Captured {
  Captured* next;
  Communicator* communicator;
  wire::Collective operation;
};

struct Graphs {
  Lock lock;
  WordMap<Captured*, 1 << 14> first;
  WordMap<Captured*, 1 << 14> last;
  Arena<8 << 20> arena;
};
PER_TRACE(Graphs, graphs);

}  // namespace

void add_captured(uint64_t graph, Communicator& communicator, const wire::Collective& operation) {
  const Holding holding(graphs.lock);
  Captured* captured = holding ? graphs.arena.make<Captured>() : nullptr;
  if (captured == nullptr) return session.writer.count_drop(wire::kDropCaptured);
  *captured = {nullptr, &communicator, operation};
  Captured* last = graphs.last.find(graph);
  if (last != nullptr) last->next = captured;
  if ((last == nullptr && !graphs.first.set(graph, captured)) || !graphs.last.set(graph, captured)) {
    session.writer.count_drop(wire::kDropCaptured);
  }
}

void copy_captured(uint64_t graph, uint64_t source) {
  if (graph == 0) return;
  if (!graphs.first.set(graph, graphs.first.find(source))) session.writer.count_drop(wire::kDropCaptured);
  graphs.last.set(graph, nullptr);
}

void replay_captured(uint64_t executable, Call& launch) {
  const wire::Handles& handles = launch.payload<wire::Handles>();
  const CUgraph outer_graph =
      (launch.event->flags & wire::kCaptured) != 0 ? ask_capturing_graph(handles.stream) : nullptr;
  for (const Captured* captured = graphs.first.find(executable); captured != nullptr; captured = captured->next) {
    wire::Collective operation = captured->operation;
    if (outer_graph != nullptr) {
      add_captured(word(outer_graph), *captured->communicator, operation);
      continue;
    }
    operation.stream = handles.stream;
    operation.stream_device = handles.stream_device;
    assign_sequence(*captured->communicator, operation);
    Call replay(launch.entry, Level::kJob);
    replay.flags = wire::kReplayed;
    replay.timed = false;
    replay.open_at(launch.event->site, Kind::kCollective, operation);
    replay.finish();
  }
}

}  // namespace gputrace::shim
