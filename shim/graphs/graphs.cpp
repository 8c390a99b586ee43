#include "shim/graphs/graphs.hpp"

#include "shim/nccl/captured.hpp"

namespace gputrace::shim {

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
