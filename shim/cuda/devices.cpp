#include "shim/cuda/devices.hpp"

#include "shim/cuda/allocations.hpp"
#include "tracer/format/hash.hpp"

namespace gputrace::shim {

void SelectDevice::enter(Call& call) const {
  call.timed = false;
  call.open(Kind::kSelectDevice, wire::Ordinals{ordinal, ordinal});
}

void SelectDevice::leave(Call& call) const {
  if (call.result != 0) return;
  this_thread.selected_device = static_cast<int16_t>(ordinal);
  call.refresh_device();
  call.note_selection(ordinal);
}

void DeviceQuery::leave(Call& call) const {
  if (call.failed()) call.open(Kind::kDeviceQuery, wire::Ordinals{ordinal, peer});
}

void CreateContext::enter(Call& call) const { call.open(Kind::kCreateContext, wire::Ordinals{ordinal, ordinal}); }

void CreateContext::leave(Call& call) const {
  nested(call.result);
  if (call.result == 0) call.note_selection(ordinal);
}

void CreateContext::nested(int result) const {
  if (result != 0 || out == nullptr) return;
  note_context(output_of(out), ordinal);
  ++context_epoch;
}

void DestroyContext::leave(Call& call) const {
  if (call.result != 0) return;
  note_context(context, wire::kNoDevice);
  ++context_epoch;
}

bool SwitchContext::wanted(int) const {
  const Restore level(this_thread.level, Level::kShim);
  return current_device() != this_thread.selected_device;
}

void SwitchContext::leave(Call& call) const {
  const int16_t device = call.device();
  call.open(Kind::kSelectDevice, wire::Ordinals{device, device});
  if (call.result != 0 || this_thread.context == nullptr) return;
  this_thread.selected_device = device;
  call.note_selection(device);
}

void ResetDevice::enter(Call& call) const {
  const int device = ordinal >= 0 ? ordinal : call.device();
  call.open(Kind::kResetDevice, wire::Ordinals{device, device});
  remove_allocations_on(device);
  ++context_epoch;
}

void PeerAccess::enter(Call& call) const {
  call.open(enable ? Kind::kEnablePeer : Kind::kDisablePeer, wire::Ordinals{call.device(), peer});
}

void PeerAccess::leave(Call& call) const {
  if (call.result == 0 || call.result == cuda_result::kPeerAlreadyEnabled) set_peer_access(call.device(), peer, enable);
  if (enable && call.result == 0) call.keep_first_of_caller(mix(call.device(), peer));
}

}  // namespace gputrace::shim
