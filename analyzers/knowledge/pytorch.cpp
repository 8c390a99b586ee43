// PyTorch, with Gloo and the store, and the trainers built on it.
#include "analyzers/knowledge/sign.hpp"

namespace gputrace {

std::span<const Sign> pytorch_signs() {
  using enum Meaning;
  using enum Field;
  static constexpr Sign kSigns[] = {
      {kPyTorchWithoutCuda, kMessage, "torch not compiled with cuda enabled"},
      {kPyTorchWithoutCuda, kMessage, "pytorch is not linked with support for cuda devices"},
      {kPyTorchWithoutCuda, kMessage, "cannot initialize cuda without aten_cuda library"},
      {kPyTorchWithoutCuda, kMessage, "has no attribute '_cuda_setdevice'"},
      {kForked, kMessage, "forked"},
      {kUsedAfterFork, kMessage, "cannot re-initialize cuda in forked subprocess"},
      {kInCudaStart, kInnermostFrame, "-packages/", "/cuda/"},
      {kDoesNotExist, kMessage, "device_count"},
      {kDoesNotExist, kMessage, "only has"},
      {kDoesNotExist, kMessage, "num_gpus"},

      // A kernel's name, or two types that are both torch.cuda's, mention CUDA without being about where a tensor is.
      {kAboutPlacement, kFirstLine, "device"},
      {kAboutPlacement, kFirstLine, " cpu"},
      {kAboutPlacement, kFirstLine, "(cpu"},
      {kAboutPlacement, kFirstLine, "cuda tensor"},
      {kAboutPlacement, kFirstLine, "on cuda"},
      {kAboutPlacement, kFirstLine, "on gpu"},
      {kAboutPlacement, kFirstLine, "(torch.cuda.", "(torch.float"},
      {kAboutPlacement, kFirstLine, "(torch.cuda.", "(torch.double"},
      {kAboutPlacement, kFirstLine, "(torch.cuda.", "(torch.half"},
      {kAboutPlacement, kFirstLine, "(torch.cuda.", "(torch.bfloat"},
      never(kAboutPlacement, kFirstLine, "out of memory"),
      never(kAboutPlacement, kFirstLine, "invalid device"),
      never(kAboutPlacement, kFirstLine, "ordinal"),
      {kMixedDevices, kFirstLine, "same device"},
      {kCpuTensorInCollective, kFirstLine, "no backend type associated with device type cpu"},
      {kCpuTensorInCollective, kFirstLine, "tensors must be cuda and dense"},
      {kUnreducedGradients, kFirstLine, "expected to have finished reduction in the prior iteration"},
      {kBeyondLimit, kType, "outofresources"},
      {kAboutCapture, kFirstLine, "during cuda graph capture"},
      {kToHostArray, kMessage, "to numpy"},

      // vLLM and SGLang.
      {kTooLittleFree, kFirstLine, "free memory on device", "on startup is less than"},
      {kTooLittleFree, kFirstLine, "memory capacity is unbalanced"},
      {kTooLittleFree, kFirstLine, "no available memory for the cache blocks"},
      {kTooLittleFree, kFirstLine, "not enough", "memory"},
      {kTooLittleFree, kFirstLine, "insufficient", "memory"},
      {kTooLittleFree, kFirstLine, "free", "gib"},

      {kOutOfSharedMemory, kMessage, "file </torch_", "no space left on device"},
      // PyTorch 2.10 appends a stale errno to this message, so the errno is not matched.
      {kOutOfSharedMemory, kMessage, "unable to allocate shared memory(shm)"},
      {kOutOfSharedMemory, kMessage, "unable to write to file </torch_"},
      {kOutOfHostMemory, kMessage, "defaultcpuallocator: can't allocate memory"},
      {kWriteFailed, kMessage, "pytorchstreamwriter failed writing"},
      {kWriteFailed, kMessage, "inline_container.cc", "unexpected pos"},
      {kChildDied, kMessage, "dataloader worker (pid", "is killed by signal"},
      {kChildDied, kMessage, "dataloader worker (pid", "exited unexpectedly"},
      {kBusError, kMessage, "is killed by signal: bus error"},

      {kInOptimizer, kAnyFrame, "/optim/"},
      {kInReplica, kAnyFrame, "parallel_apply.py:"},
      {kInReplicaGather, kAnyFrame, "data_parallel.py:gather"},
      {kInBackward, kInnermostFrame, "torch/autograd/"},
      {kRunsBackward, kThreadName, "pt_autograd"},

      {kWatchdogStuck, kType, "stuck watchdog"},
      {kBetweenRanks, kType, "distbackenderror"},
      {kBetweenRanks, kType, "diststoreerror"},
      {kBetweenRanks, kType, "distnetworkerror"},
      {kBetweenRanks, kType, "disterror"},
      {kBetweenRanks, kType, "gloo"},
      {kBetweenRanks, kType, "watchdog's timeout"},
      {kBetweenRanks, kMessage, "gloo"},
      {kBetweenRanks, kMessage, "monitoredbarrier"},
      {kBetweenRanks, kMessage, "watchdog caught collective"},
      {kBetweenRanks, kMessage, "tcpstore"},
      {kBetweenRanks, kInnermostFrame, "torch/distributed/distributed_c10d.py:"},
      {kBetweenRanks, kInnermostFrame, "torch/distributed/rendezvous.py:"},
      {kBetweenRanks, kInnermostFrame, "torch/distributed/elastic/utils/store.py:"},
      {kFromGlooOrStore, kType, "diststoreerror"},
      {kFromGlooOrStore, kType, "distnetworkerror"},
      {kFromGlooOrStore, kType, "gloo"},
      {kFromGlooOrStore, kMessage, "gloo"},
      {kFromGlooOrStore, kMessage, "monitoredbarrier"},
      {kFromGlooOrStore, kMessage, "key-value store"},
      {kTimedOut, kMessage, "failed to pass monitoredbarrier"},
      {kConnectionLost, kMessage, "failed to recv"},
      {kConnectionLost, kMessage, "connection was likely closed"},
      // Every blocking call of torch.distributed that does not go through NCCL waits in one of these files.
      {kInHostCollective, kInnermostFrame, "torch/distributed/distributed_c10d.py:"},
      {kInHostCollective, kInnermostFrame, "torch/distributed/rendezvous.py:"},
      {kInHostCollective, kInnermostFrame, "torch/distributed/elastic/utils/store.py:"},

      // What torchrun's agent and Lightning raise when they are told to stop.
      {kInterrupted, kType, "signalexception"},
      {kInterrupted, kType, "sigtermexception"},
      {kPassedOn, kType, "childfailederror"},
      {kPassedOn, kType, "enginedeaderror"},
      {kPassedOn, kType, "processraisedexception"},
      {kPassedOn, kType, "processexitedexception"},

      // Most assertions in kernels check an index or a probability that came from the data.
      {kChecksInput, kKernelName, "loss"},
      {kChecksInput, kKernelName, "index"},
      {kChecksInput, kKernelName, "embedding"},
      {kChecksInput, kKernelName, "gather"},
      {kChecksInput, kKernelName, "scatter"},
      {kChecksInput, kKernelName, "cross_entropy"},
      {kChecksInput, kKernelName, "multinomial"},
      {kChecksInput, kKernelName, "assert"},
      never(kChecksInput, kKernelName, "with_index"),
      // Symmetric memory's collectives.
      {kWaitsForPeers, kKernelName, "symmetric_memory", "barrier_kernel"},
      {kWaitsForPeers, kKernelName, "symmetric_memory", "wait_signal_kernel"},
      {kWaitsForPeers, kKernelName, "multimem_all_"},
  };
  return kSigns;
}

}  // namespace gputrace
