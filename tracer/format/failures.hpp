// Records of the failure ring: a Failure, its Values, then its type, message and cell text.
#pragma once

#include "tracer/format/layout.hpp"

namespace gputrace::wire {

enum class FailureKind : uint8_t {
  kThrown,            // A C++ exception, at its throw.
  kReported,          // A Python exception that was caught, and its traceback formatted.
  kUncaught,          // Ended the main thread.
  kUncaughtInThread,  // Ended another thread.
  kShown,             // Shown by IPython.
  kCause,             // The cause or context of the next record of this thread.
  kAbort,
  kDriverLog,
  kInFlight,          // A Python exception whose handler, `finally` or `__exit__` the thread was still in.
  kNcclMessage,       // NCCL's last error, when one of its calls had failed.
  kStaleNcclMessage,  // The same, but it had been there already when a communicator came up well.
};

struct Failure {
  uint16_t size;
  FailureKind kind;
  uint8_t value_count;
  int32_t thread;
  uint64_t ticks;
  Site site;  // For a Python exception, the traceback.
  uint16_t type_size;
  uint16_t message_size;
  uint16_t cell_size;
  uint16_t reserved;
};

enum class ValueKind : uint8_t { kTensor, kInteger, kIntegers };

inline constexpr size_t kMaxValues = 72;
inline constexpr size_t kMaxDimensions = 6;
inline constexpr size_t kMaxMessage = 2000;
inline constexpr size_t kMaxCell = 2000;

// A variable of a frame of the traceback.
struct Value {
  Id frame;
  ValueKind kind;
  uint8_t length;  // The true number of dimensions or integers; at most kMaxDimensions are stored.
  uint16_t reserved;
  int64_t numbers[kMaxDimensions];
  char name[56];
  char dtype[16];
  char device[16];
};

static_assert(sizeof(Failure) == 32 && sizeof(Value) == 144);

}  // namespace gputrace::wire
