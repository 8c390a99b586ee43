// One CUDA or NCCL call.
#pragma once

#include <algorithm>
#include <array>
#include <memory>
#include <variant>
#include <vector>

#include "analyzers/model/communicators.hpp"
#include "tracer/format/results.hpp"
#include "tracer/values/memory_kind.hpp"

namespace gputrace {

enum class Api : uint8_t { kRuntime, kDriver, kNccl };

enum class CallKind : uint8_t {
  kOther,
  kBookkeeping,  // Of streams, events and groups.
  kBeginCapture,
  kInitialise,
  kDeviceQuery,  // Ordinals, as are the next three
  kSelectDevice,
  kCreateContext,
  kEnablePeer,
  kLaunch,  // Launch, as are the next three
  kDescribeError,
  kKernelQuery,
  kModuleLoad,
  kGraphLaunch,
  kAllocate,  // Block, as is the next
  kFree,
  kCopy,  // Copy, as is the next
  kFill,
  kRecordEvent,  // Handles, as is the next
  kEventInterval,
  kSynchronize,
  kPoll,
  kLastError,
  kCreateCommunicator,  // OnCommunicator, as are the rest
  kEndCommunicator,
  kCommunicatorError,
  kMeeting,
  kCollective,
};

struct Operand {
  uint64_t address = 0;
  uint16_t parameter = 0;
  int16_t device = kNoDevice;
  Memory kind = Memory::kUnknown;
  bool is_whole_parameter = false;  // Otherwise eight bytes inside a larger one, which may be stale.
  bool reachable = true;            // From the device that does the work.

  bool out_of_reach() const { return kind != Memory::kUnknown && !reachable; }
};

// What a launch that CUDA refused had asked for, and what was allowed. A limit of zero is unknown.
struct LaunchLimits {
  std::array<uint32_t, 3> grid;
  std::array<uint32_t, 3> block;
  uint32_t dynamic_shared_bytes;
  int most_threads;  // In a block of this kernel.
  int registers;     // Of each thread.
  int static_shared_bytes;
  int most_dynamic_shared_bytes;  // As the kernel is set up.
  int device_shared_bytes;        // The most that a kernel can be set up for.
  int device_registers;           // For a block.
};

struct Call {
  struct Ordinals {
    int ordinal = kNoDevice;
    int peer = kNoDevice;  // Equals ordinal in calls that name one device.
  };
  struct Launch {
    uint32_t kernel = 0;
    uint32_t module = 0;  // Of a module load.
    uint64_t blocks = 0;
    uint32_t threads = 0;  // In each block.
    int16_t stream_device = kNoDevice;
    std::vector<Operand> operands;  // Listed only if one is out of reach.
    std::shared_ptr<const LaunchLimits> limits;
  };
  struct Block {
    uint64_t size = 0;
    int16_t device = kNoDevice;
    Memory kind = Memory::kUnknown;
    uint64_t address = 0;
  };
  struct Copy {
    uint64_t size = 0;
    Memory destination = Memory::kUnknown;
    Memory source = Memory::kUnknown;
    Direction direction = Direction::kInferred;
  };
  // The devices that two handles belong to: a stream and an event, or two events.
  struct Handles {
    int16_t first_device = kNoDevice;
    int16_t second_device = kNoDevice;
    uint32_t graph = 0;  // Of a graph's launch: in the process's `graphs`.
  };
  struct OnCommunicator {
    uint32_t member = 0;
    int16_t stream_device = kNoDevice;
    Operation operation;
    std::vector<Operand> buffers;  // Send and receive. Listed only if one is out of reach.
  };

  CallKind kind = CallKind::kOther;
  Api api = Api::kRuntime;
  bool returned = true;
  bool inside_nccl = false;         // NCCL made it, not the job.
  bool captured = false;            // It went into a graph instead of running.
  bool replayed = false;            // A graph's launch ran it.
  bool grouped = false;             // Inside an NCCL group, whose end carries it out.
  bool finished = false;            // Its work on the GPU is known to be over.
  uint16_t name = 0;                // In the process's `call_names`.
  int16_t device = kNoDevice;       // The thread's current one.
  int16_t work_device = kNoDevice;  // That of its stream or event, or else the current one.
  int32_t result = 0;
  int thread = 0;
  Site site;
  int64_t begin_ns = 0;
  int64_t end_ns = 0;  // Zero if it was not timed.
  std::variant<std::monostate, Ordinals, Launch, Block, Copy, Handles, OnCommunicator> details;

  // Empty details, if the evidence has none of that type.
  template <class Details>
  const Details& as() const {
    static const Details none;
    const Details* held = std::get_if<Details>(&details);
    return held != nullptr ? *held : none;
  }
  bool has_ordinals() const { return std::holds_alternative<Ordinals>(details); }
  bool is_nccl() const { return api == Api::kNccl; }
  bool succeeded() const { return returned && result == 0; }
  bool failed() const {
    return returned && result != 0 && result != (is_nccl() ? nccl_result::kInProgress : cuda_result::kNotReady);
  }
  bool failed_for_good() const { return failed() && !is_nccl() && cuda_result::is_sticky(result); }
  int64_t latest_ns() const { return std::max(begin_ns, end_ns); }
};

}  // namespace gputrace
