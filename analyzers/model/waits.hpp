// What a process's threads were waiting for when the evidence ends, and the work in flight behind that.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "analyzers/model/communicators.hpp"
#include "analyzers/model/meaning.hpp"
#include "tracer/values/occupation.hpp"

namespace gputrace {

// A launch of a kernel or a graph.
struct Work {
  uint32_t kernel = 0;  // In the process's `kernels`; zero for a graph.
  Site site;
  int64_t launched_ns = 0;
  uint32_t graph = 0;  // In the process's `graphs`.
};

// The operations that one NCCL call or group put on a stream, where they run side by side. None was seen to finish,
// which does not mean that none has.
struct Batch {
  struct Item {
    uint32_t member;  // Its id.
    Operation operation;
  };

  std::vector<Item> items;
  bool enqueued = true;              // Otherwise the host is still inside the call.
  std::vector<size_t> behind;        // Earlier batches that must end first: the last one of each stream.
  std::optional<Work> kernel_ahead;  // The last launch that must end first, unless it is known to have.
  bool has_lost_order = false;       // The calls that would show which streams wait for it have been overwritten.
};

enum class WaitKind : uint8_t {
  kGpu,        // A synchronisation, a copy, a poll, or any call that stalls behind the GPU's queue.
  kNcclCall,   // Inside a collective, a transfer or a group's end, as while NCCL connects.
  kCreation,   // Of `member`'s communicator.
  kSplit,      // Number `number` on `member`'s communicator.
  kMeeting,    // Likewise another call that all members must make, such as a window's registration.
  kTeardown,   // Of `member`'s communicator.
  kHost,       // In Gloo or the store. Known from a stack, as is the next.
  kInLibrary,  // Somewhere in CUDA or NCCL, in a process whose calls are unknown.
};

enum class Grip : uint8_t {
  kBlocked,  // The thread is inside the call.
  kPolling,  // One of the program's own threads polls, and does nothing else.
  kWatched,  // Only a watchdog polls. The program may be waiting, or doing something else on the host.
};

// An unchanged answer to a poll is recorded once a second. A thread whose last is older than this has stopped polling.
inline constexpr int64_t kPollsAreFreshFor = 5 * kSecond / 2;

struct Wait {
  WaitKind kind = WaitKind::kGpu;
  Grip grip = Grip::kBlocked;
  int thread = 0;
  int device = kNoDevice;
  Site site;
  int64_t since_ns = 0;  // For polls: since the program last did anything else with that GPU.
  int64_t seen_ns = 0;   // When it was last seen to wait.
  bool is_open = true;   // It lasts until now, or until the process ended. Otherwise it is known only up to `seen_ns`.
  bool abandoned = false;  // The process aborted or revoked a communicator to get out of it.
  bool failed = false;     // The call returned an error.

  std::vector<size_t> batches;        // That must end first: the last one of each stream.
  std::vector<size_t> maybe_batches;  // Likewise, where the order between the streams is unknown.
  std::vector<Work> kernels;          // That must end first, and were not seen to: one launch of each, oldest first.
  uint32_t member = 0;                // Its id.
  uint32_t number = 0;                // Zero if unknown.

  // Whether one of `maybe_batches` is a likelier reason for the wait than its kernels.
  bool is_likely_behind(const Batch& batch) const { return kernels.empty() || batch.has_lost_order; }
};

// The threads of a process as they were seen from outside.
struct Sighting {
  struct Thread {
    int id = 0;
    std::string name;
    bool is_main = false;
    Site site;
    int64_t still_ns = 0;  // How long it was watched without making progress; zero if it made some.
    Occupation occupation = Occupation::kUnknown;
    Meanings meanings;
  };
  struct HeldGpu {
    int smi_index;
    uint64_t bytes;
    std::string uuid;
  };

  int64_t taken_ns = 0;
  int64_t idle_ns = 0;      // How long the process and its children had used next to no CPU; zero if busy or unknown.
  bool is_stopped = false;  // By a signal or a debugger, while others of the job were not.
  std::vector<Thread> threads;

  // `gputrace attach` takes native stacks too, and finds the rest.
  bool by_attach = false;
  int64_t longest_pause_ns = 0;
  std::vector<HeldGpu> gpus;

  const Thread* main_thread() const {
    for (const Thread& thread : threads) {
      if (thread.is_main && thread.site.is_known()) return &thread;
    }
    return nullptr;
  }
};

}  // namespace gputrace
