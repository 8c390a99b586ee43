#include "shim/graphs/graphs.hpp"

#include "shim/cuda/graph_kernels.hpp"
#include "shim/nccl/captured.hpp"

namespace gputrace::shim {
namespace {

void copy_contents(uint64_t graph, uint64_t source) {
  copy_captured(graph, source);
  copy_captured_kernels(graph, source);
}

}  // namespace

void BeginCapture::enter(Call& call) const { open_handles(call, Kind::kBeginCapture, stream, {}); }

void BeginCapture::leave(Call& call) {
  if (call.result != 0) return;
  ++streams.captures;
  copy_contents(word(ask_capturing_graph(call.payload<wire::Handles>().stream)), 0);
}

void EndCapture::enter(Call& call) const { open_handles(call, Kind::kEndCapture, stream, {}); }

void EndCapture::leave(Call& call) const {
  wire::Handles& handles = call.payload<wire::Handles>();
  if (call.result == 0) handles.object = output_of(out);
  if (call.result == 0 || call.result == CUDA_ERROR_STREAM_CAPTURE_INVALIDATED ||
      call.result == CUDA_ERROR_STREAM_CAPTURE_UNJOINED) {
    // The shim may not have seen this capture begin, so never let the count go below zero.
    for (int open = streams.captures; open > 0 && !streams.captures.compare_exchange_weak(open, open - 1);) {
    }
  }
}

void DeriveGraph::leave(Call& call) const {
  if (call.result == 0) copy_contents(output_of(out), word(source));
}

void GraphLaunch::enter(Call& call) const {
  open_handles(call, Kind::kGraphLaunch, stream, executable);
  call.payload<wire::Handles>().detail = captured_kernels(executable.value);
  call.count_as_work(call.stream(stream));
}

void GraphLaunch::leave(Call& call) const {
  if (call.result != 0) return;
  call.note_use(call.payload<wire::Handles>().stream_device);
  replay_captured(executable.value, call);
}

}  // namespace gputrace::shim
