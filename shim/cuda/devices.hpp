// Recorders for device selection, contexts and peer access.
#pragma once

#include "shim/call/call.hpp"

namespace gputrace::shim {

struct SelectDevice {
  int ordinal;
  void enter(Call& call) const;
  void leave(Call& call) const;
};

struct DeviceQuery {
  int ordinal;
  int peer = ordinal;
  static bool wanted(int) { return false; }
  void leave(Call& call) const;
};

struct CreateContext {
  int ordinal;
  const void* out = nullptr;
  void enter(Call& call) const;
  void leave(Call& call) const;
  void nested(int result) const;
};

struct DestroyContext {
  Word context;
  static bool wanted(int) { return true; }
  void leave(Call& call) const;
};

// A static runtime switches contexts around most calls, so only a change of device is an event.
struct SwitchContext {
  bool wanted(int) const;
  void leave(Call& call) const;
};

struct ResetDevice {
  int ordinal = wire::kNoDevice;
  void enter(Call& call) const;
};

struct PeerAccess {
  int peer;
  bool enable;
  void enter(Call& call) const;
  void leave(Call& call) const;
};

}  // namespace gputrace::shim
