// The part of NVTX's binary interface that a tool meets. It is frozen: the headers of every version only add to it.
#pragma once

#include <cstddef>
#include <cstdint>

namespace gputrace::shim::nvtx {

inline constexpr char kToolVariable[] = "NVTX_INJECTION64_PATH";
inline constexpr char kToolEntry[] = "InitializeInjectionNvtx2";
inline constexpr uint32_t kCallbacksTable = 1;
inline constexpr int kNoPushPopTracking = -2;

enum Module { kCore = 1, kDomains = 5 };
enum CoreSlot { kStartEx = 4, kStartA, kStartW, kEnd, kPushEx, kPushA, kPushW, kPop };
enum DomainSlot {
  kDomainStartEx = 2,
  kDomainEnd,
  kDomainPushEx,
  kDomainPop,
  kRegisterA = 10,
  kRegisterW,
  kCreateDomainA
};

using Function = void (*)();
using GetExportTable = const void* (*)(uint32_t table);

struct Callbacks {
  size_t size;
  int (*get_slots)(Module module, Function*** slots, unsigned* count);
};

enum MessageType : int32_t { kAscii = 1, kWide, kRegistered };

struct Attributes {
  uint16_t version;
  uint16_t size;
  uint32_t category_colour_and_payload[7];
  MessageType message_type;
  const void* message;
};
static_assert(sizeof(Attributes) == 48);

}  // namespace gputrace::shim::nvtx
