// What a message, a stack or a name is known to mean. The tables in knowledge/ assign these, and rules only read them.
#pragma once

#include <bitset>
#include <cstdint>

namespace gputrace {

enum class Meaning : uint8_t {
  // Of an exception: what its message is about.
  kAboutCuda,       // CUDA, a GPU or its driver.
  kAboutGpuWork,    // Anything that a failed CUDA or NCCL call may be reported as.
  kAboutDevices,    // Which devices there are.
  kAboutShapes,     // Sizes that do not fit.
  kAboutPlacement,  // Where a tensor is.
  kMixedDevices,    // Operands are on different devices.
  kHostArray,       // A NumPy array was given to the GPU.
  kToHostArray,     // A GPU's tensor was to become a NumPy array.
  kDoesNotExist,
  kOutOfMemory,
  kTooLittleFree,  // The program refuses to start on the memory that is left.
  kForked,
  kUsedAfterFork,  // In so many words.
  kPyTorchWithoutCuda,
  kJaxWithoutCuda,
  kTimedOut,
  kConnectionLost,
  kBetweenRanks,  // It comes from NCCL, Gloo or the store.
  kFromGlooOrStore,
  kInterrupted,    // The process was asked to stop.
  kExitRequest,    // The program's own way to exit.
  kPassedOn,       // It reports another process's failure.
  kUncorrectable,  // Of a message of the driver.
  kCpuTensorInCollective,
  kUnreducedGradients,
  kMissingArgument,
  kAboutCapture,
  kBeyondLimit,  // A kernel needs more than the GPU has.
  kEndsIteration,
  kAboutFile,
  kAboutNccl,  // It reports a failed call of NCCL's.
  kDiskFull,
  kWriteFailed,
  kOutOfSharedMemory,
  kOutOfHostMemory,
  kTooManyFiles,
  kChildDied,
  kBusError,
  kNodeFailed,
  kWatchdogStuck,

  // Of NCCL's last error, also where a framework quotes it.
  kSegmentNotMade,  // Of shared memory, as are the next two.
  kSegmentRemoved,
  kSegmentNotAttached,
  kRegistrationRefused,  // Of memory, by an InfiniBand adapter, as is the next.
  kGpuNotRegistered,
  kNoInterface,
  kCannotConnect,
  kConnectionRefused,
  kPeerClosed,
  kRetriesExceeded,  // An InfiniBand completion's status, as are the next three.
  kLocalProtection,
  kFlushed,
  kBadCompletion,
  kAdapterEvent,
  kBadGid,
  kRailsApart,
  kMixedAdapters,
  kFabricManager,
  kImex,
  kPeerAccessFailed,
  kMixedVersions,
  kSizesDiffer,
  kDuplicateGpu,
  kNcclOutOfGpuMemory,

  // Of a stack.
  kInHostCollective,  // Gloo or the store, unless a CUDA or NCCL call is in progress too.
  kInGpuLibrary,
  kInBackward,
  kInCudaStart,
  kInOptimizer,
  kInReplica,
  kInReplicaGather,
  kAwaitsRequests,  // A notebook, a prompt or a server with nothing to do.

  // Of a thread's name.
  kRunsBackward,

  // Of a kernel.
  kChecksInput,
  kWaitsForPeers,
  kIsNccl,

  // Of a program.
  kExitsOneWhenDismissed,

  kCount,
};

class Meanings {
 public:
  bool has(Meaning meaning) const { return bits_[static_cast<size_t>(meaning)]; }
  void add(Meaning meaning) { bits_[static_cast<size_t>(meaning)] = true; }
  void remove(Meaning meaning) { bits_[static_cast<size_t>(meaning)] = false; }

 private:
  std::bitset<static_cast<size_t>(Meaning::kCount)> bits_;
};

}  // namespace gputrace
