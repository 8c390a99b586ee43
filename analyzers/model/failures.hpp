// What went wrong in a process.
#pragma once

#include <string>
#include <vector>

#include "analyzers/model/call.hpp"
#include "analyzers/model/meaning.hpp"

namespace gputrace {

// A variable of a frame of a traceback.
struct Value {
  enum class Kind : uint8_t { kTensor, kInteger, kIntegers };

  uint32_t frame = 0;
  Kind kind = Kind::kTensor;
  size_t length = 0;             // The true number of dimensions or integers.
  std::vector<int64_t> numbers;  // The first few.
  std::string name;
  std::string dtype;
  std::string device;
};

enum class Raised : uint8_t {
  kThrown,            // A C++ exception, at its throw.
  kReported,          // A Python exception that was caught, and its traceback formatted.
  kUncaught,          // Ended the main thread.
  kUncaughtInThread,  // Ended another thread.
  kShown,             // Shown by a notebook.
  kCause,             // The cause or context of the next exception.
  kAbort,
  kDriverLog,  // No exception, but a message of the driver.
  kInFlight,   // A Python exception whose handler, `finally` or `__exit__` the thread was still in.
  kNcclMessage,
  kStaleNcclMessage,  // It had been there already when a communicator came up well.
};

// What a kernel needs more of than the GPU has.
struct Excess {
  std::string what;
  int64_t needed;
  int64_t limit;
};

// What a framework says of its GPU's memory when that runs out, in bytes.
struct MemoryAccount {
  std::optional<uint64_t> requested;
  std::optional<uint64_t> capacity;
  std::optional<uint64_t> free;
  std::optional<uint64_t> in_use;       // By the whole process.
  std::optional<uint64_t> allowed;      // A limit that the program set itself.
  std::optional<uint64_t> allocated;    // In tensors.
  std::optional<uint64_t> in_pools;     // Private ones, as of CUDA graphs.
  std::optional<uint64_t> unallocated;  // Reserved, and in no tensor.
};

// A result of CUDA or NCCL that a log gives in words.
struct PrintedResult {
  Api api;
  int32_t result;

  bool operator==(const PrintedResult&) const = default;
};

struct Exception {
  Raised how = Raised::kUncaught;
  int thread = 0;
  int64_t time_ns = 0;
  Site site;  // For a Python exception, the traceback.
  std::string type;
  std::string message;
  std::string cell;  // The text of the notebook's cell.
  std::vector<Value> values;
  std::optional<PrintedResult> printed_result;  // Only from a log. A trace has the call itself.

  // From the knowledge tables.
  Meanings meanings;
  std::string missing_symbol;
  std::string peer;                  // The other end of a connection that failed.
  std::vector<std::string> devices;  // That the message names, such as "cpu" and "cuda:0", in that order.
  int full_gpu = kNoDevice;          // That a message about memory names.
  std::optional<Excess> excess;
  std::shared_ptr<const MemoryAccount> memory;

  bool is_python() const { return how >= Raised::kReported && how <= Raised::kShown; }
  bool means(Meaning meaning) const { return meanings.has(meaning); }
};

// How long before a wrapper's exception another thread's counts as part of the same failure.
inline constexpr int64_t kSiblingWindowNs = 10 * kSecond;

// One occasion on which a process failed, with all the evidence that belongs to it.
struct Incident {
  enum class Kind {
    kOwn,
    kTimeout,     // It gave up a wait for other ranks.
    kLostPeer,    // Its connection to another rank broke.
    kSecondHand,  // It only passes on another's failure, follows from being stopped, or is a helper's that nobody
                  // minded.
  };

  Kind kind = Kind::kOwn;
  // An upper bound, which is lowered if the job got past the failure or still may.
  Severity severity = Severity::kError;
  const Exception* exception = nullptr;  // Where it began, inside any wrappers.
  const Exception* wrapper = nullptr;    // The exception that passed it on, if another did.
  std::vector<const Exception*> causes;
  std::vector<const Exception*> siblings;  // Other threads that failed along with it.
  const Exception* thrown = nullptr;       // The C++ exception behind it, or the abort.
  const Call* call = nullptr;              // The CUDA or NCCL call behind it.
  const Call* noticed_at = nullptr;        // Where a left-over error came to light.
  const Process* relayed_by = nullptr;     // Another process that failed because of it,
  const Exception* relayed_as = nullptr;   // and that one's exception.
  const Exception* nccl_said = nullptr;    // NCCL's last error, unless it is older than the failure or does not fit it.
  std::optional<Meaning> nccl_cause;       // What that says, if it is known.
  bool call_is_certain = true;
  bool relayed = false;  // Another process failed because of it.
  bool was_only_printed = false;
  bool survived = false;  // The process did more work afterwards.
  int64_t time_ns = 0;

  // The exception that says most, if there is any.
  const Exception* failure() const { return exception != nullptr ? exception : thrown; }
  Site site() const;
  std::string_view message() const { return failure() != nullptr ? std::string_view(failure()->message) : ""; }
  bool means(Meaning meaning) const { return failure() != nullptr && failure()->means(meaning); }
  // Nothing is known of it but how the process ended.
  bool is_only_an_ending() const { return failure() == nullptr && call == nullptr; }
  bool call_returned(int32_t cuda_result) const {
    return call != nullptr && !call->is_nccl() && call->result == cuda_result;
  }
  bool nccl_returned(int32_t result) const {
    if (call != nullptr) return call->is_nccl() && call->result == result;
    return failure() != nullptr && failure()->printed_result == PrintedResult{Api::kNccl, result};
  }
  // The error of CUDA's that a log gives for it, or zero.
  int32_t printed_cuda_result() const {
    const std::optional<PrintedResult> printed = failure() != nullptr ? failure()->printed_result : std::nullopt;
    return printed && printed->api != Api::kNccl ? printed->result : 0;
  }
};

inline Site Incident::site() const {
  Site site = call != nullptr ? call->site : Site{};
  if (thrown != nullptr) site = thrown->site;
  if (exception != nullptr && exception->site.python != 0) site.python = exception->site.python;
  return site;
}

}  // namespace gputrace
