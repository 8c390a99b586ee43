// Records of the call ring and the collective ring: an Event, then the payload of its kind.
#pragma once

#include <climits>
#include <string_view>

#include "tracer/format/definitions.hpp"
#include "tracer/values/operation_kind.hpp"

namespace gputrace::wire {

enum class Kind : uint8_t {
#define KIND(name, ...) name,
#include "tracer/format/event_kinds.def"
};

enum EventFlags : uint8_t {
  kInsideNccl = 1,     // NCCL made this call, within a call of the job's.
  kCaptured = 2,       // Went into a graph instead of running.
  kReplayed = 4,       // Run by a graph launch.
  kNoLayout = 8,       // The kernel's parameters could not be read.
  kMoreOperands = 16,  // Some operands did not fit.
  kBlocking = 32,      // A copy that waits for its stream.
  kGrouped = 64,       // Inside an NCCL group, so enqueued by the group's end.
  kRefused = 128,      // A LaunchLimits follows the Launch, in place of operands.
};

inline constexpr int32_t kNotReturned = INT32_MIN;
inline constexpr uint64_t kLegacyStream = 1;
inline constexpr uint64_t kPerThreadStream = 2;

struct Event {
  uint16_t size;  // Of this header and all that follows it.
  Kind kind;
  uint8_t flags;
  uint16_t api;    // Index into the ApiNames definition.
  int16_t device;  // The thread's current device.
  int32_t result;  // Written last, when the call returns.
  int32_t thread;
  Site site;
  uint64_t begin;
  uint64_t end;  // Zero for calls that are not timed.
};

enum OperandFlags : uint8_t {
  kWholeParameter = 1,  // Otherwise eight bytes inside a larger parameter, which may be stale.
  kReachable = 2,       // The device doing the work has access to it.
};

struct Operand {
  uint64_t address;
  uint16_t parameter;
  uint16_t offset;  // Within the parameter.
  int16_t device;
  Memory kind;
  uint8_t flags;
};

inline constexpr size_t kMaxOperands = 8;

struct Launch {
  uint64_t stream;
  Id kernel;
  uint32_t grid_x;
  uint16_t grid_y;
  uint16_t grid_z;
  uint16_t block_x;
  uint16_t block_y;
  uint16_t block_z;
  int16_t stream_device;
  uint32_t shared_bytes;
};

// What a launch that CUDA refused had asked for, in full, and what was allowed. A limit of zero is unknown.
struct LaunchLimits {
  uint32_t grid[3];
  uint32_t block[3];
  int32_t most_threads;  // In a block of this kernel.
  int32_t registers;     // Of each thread.
  int32_t static_shared_bytes;
  int32_t most_dynamic_shared_bytes;  // As the kernel is set up.
  int32_t device_shared_bytes;        // The most that a kernel can be set up for.
  int32_t device_registers;           // For a block.
};

struct ModuleLoad {
  Id module;
  uint32_t reserved;
};

struct Block {
  uint64_t address;
  uint64_t size;
  uint64_t stream;
  int16_t device;
  Memory kind;
  uint8_t reserved[5];
};

using gputrace::Direction;

struct Copy {
  Operand destination;
  Operand source;
  uint64_t size;
  uint64_t stream;
  int16_t stream_device;
  Direction direction;
  uint8_t reserved[5];
};

struct Ordinals {
  int32_t ordinal;
  int32_t peer;  // Equals ordinal in calls that name one device.
};

struct Handles {
  uint64_t stream;
  uint64_t object;
  int16_t stream_device;
  int16_t object_device;
  // Zero in older traces. For kCreateStream, one of the two below; for kGraphLaunch, the graph's last GraphNode.
  uint32_t detail;
};

inline constexpr uint32_t kBlockingStream = 1;  // It synchronises with the legacy stream.
inline constexpr uint32_t kNonBlockingStream = 2;

struct CommunicatorCall {
  Id communicator;
  Id parent;  // Only for a split with NCCL_SPLIT_NOCOLOR, which makes no communicator.
};

struct Span {
  uint64_t handle;    // A kernel's stream, by CUPTI's number. A range's id, or zero if it nests within its thread.
  uint64_t launched;  // The begin of the call that launched the kernel; zero if unknown.
  Id name;            // Text: the kernel's mangled name, or the range's message.
  uint32_t reserved;
};

using Operation = OperationKind;

inline constexpr uint8_t kNoReduction = 255;
inline constexpr uint8_t kCustomReduction = 5;  // Handles of PreMulSum differ between ranks.

struct Collective {
  Id communicator;
  Operation operation;
  uint8_t type;        // ncclDataType_t
  uint8_t reduction;   // ncclRedOp_t
  uint8_t in_handler;  // The thread was handling a Python exception, of which there is a Failure.
  int32_t root;        // Or the peer; -1 if there is none.
  int16_t stream_device;
  uint16_t module;  // The number of the Name of the module that it was made for; zero if none.
  uint64_t count;
  uint64_t sequence;  // From 1: per communicator, or per peer and direction. Zero if it never ran.
  uint64_t digest;    // Of all collectives on this communicator up to this one.
  uint64_t stream;
  Operand input;
  Operand output;
};

struct NoPayload {};

struct KindFacts {
  std::string_view name;
  size_t payload_size;
};

inline constexpr KindFacts kKinds[] = {
#define KIND(name, text, Payload, ...) {text, kStructSize<Payload>},
#include "tracer/format/event_kinds.def"
};

// A kind that a later version added counts as kOther.
constexpr const KindFacts& facts_of(Kind kind) {
  return kKinds[static_cast<size_t>(kind) < std::size(kKinds) ? static_cast<size_t>(kind) : 0];
}

// One bit for each kind.
template <class... Wanted>
inline constexpr uint64_t kKindsWith = [] {
  const auto is_wanted = []<class Payload>(Payload*) { return (std::is_same_v<Payload, Wanted> || ...); };
  uint64_t kinds = 0;
#define KIND(name, text, Payload, ...) \
  kinds |= uint64_t{is_wanted(static_cast<Payload*>(nullptr))} << static_cast<int>(Kind::name);
#include "tracer/format/event_kinds.def"
  return kinds;
}();

// Whether the kind's payload is one of these.
template <class... Payloads>
constexpr bool carries(Kind kind) {
  return static_cast<int>(kind) < 64 && (kKindsWith<Payloads...> >> static_cast<int>(kind) & 1) != 0;
}

static_assert(sizeof(Event) == 40 && sizeof(Operand) == 16 && sizeof(Launch) == 32 && sizeof(Block) == 32 &&
              sizeof(Copy) == 56 && sizeof(Handles) == 24 && sizeof(Collective) == 80 && sizeof(Span) == 24 &&
              sizeof(LaunchLimits) == 48);

}  // namespace gputrace::wire
