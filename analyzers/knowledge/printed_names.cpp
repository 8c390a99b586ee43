#include "analyzers/knowledge/printed_names.hpp"

#include <csignal>
#include <string>

#include "tracer/format/text.hpp"

namespace gputrace {
namespace {

// As cudaGetErrorString words them, and as frameworks do.
constexpr std::pair<std::string_view, int32_t> kCudaTexts[] = {
    {"an illegal memory access", cuda_result::kIllegalAddress},
    {"CUDA_ERROR_ILLEGAL_ADDRESS", cuda_result::kIllegalAddress},
    {"device-side assert triggered", cuda_result::kAssert},
    {"an illegal instruction was encountered", cuda_result::kIllegalInstruction},
    {"misaligned address", cuda_result::kIllegalInstruction + 1},
    {"unspecified launch failure", cuda_result::kLaunchFailure},
    {"CUDA_ERROR_LAUNCH_FAILED", cuda_result::kLaunchFailure},
    {"the launch timed out and was terminated", cuda_result::kLaunchTimeout},
    {"uncorrectable ECC error encountered", cuda_result::kUncorrectableEcc},
    {"CUDA_ERROR_ECC_UNCORRECTABLE", cuda_result::kUncorrectableEcc},
    {"uncorrectable NVLink error", cuda_result::kUncorrectableNvlink},
    {"Invalid access of peer GPU memory over nvlink", cuda_result::kContained},
    {"CUDA error: out of memory", cuda_result::kOutOfMemory},
    {"invalid device ordinal", cuda_result::kInvalidDevice},
    {"no kernel image is available", cuda_result::kNoKernelImage},
    {"PTX was compiled with an unsupported toolchain", cuda_result::kUnsupportedPtx},
    {"CUDA driver version is insufficient", cuda_result::kInsufficientDriver},
    {"The NVIDIA driver on your system is too old", cuda_result::kInsufficientDriver},
    {"unsupported display driver / cuda driver combination", cuda_result::kDriverMismatch},
    {"forward compatibility was attempted on non supported HW", cuda_result::kCompatUnsupported},
    {"no CUDA-capable device is detected", cuda_result::kNoDevice},
    {"No CUDA GPUs are available", cuda_result::kNoDevice},
    {"no GPUs found", cuda_result::kNoDevice},
    {"busy or unavailable", cuda_result::kDeviceUnavailable},
    {"system not yet initialized", cuda_result::kSystemNotReady},
    {"invalid configuration argument", cuda_result::kInvalidConfiguration},
    {"too many resources requested for launch", cuda_result::kOutOfResources},
    {"operation not permitted when stream is capturing", cuda_result::kCaptureUnsupported},
    {"operation failed due to a previous error during capture", cuda_result::kCaptureInvalidated},
    {"CUDA unknown error", cuda_result::kUnknown},
    {"CUDA error: unknown error", cuda_result::kUnknown},
};

constexpr std::pair<std::string_view, int32_t> kNcclTexts[] = {
    {"unhandled system error", nccl_result::kSystemError},
    {"remote process exited or there was a network error", nccl_result::kRemoteError},
};

using enum OperationKind;

// Parts of names, in lower case and without underscores. The first that fits counts.
constexpr std::pair<std::string_view, OperationKind> kOperations[] = {
    {"barrier", kAllReduce},   {"allreduce", kAllReduce}, {"reducescatter", kReduceScatter},
    {"allgather", kAllGather}, {"alltoall", kAllToAll},   {"broadcast", kBroadcast},
    {"reduce", kReduce},       {"gather", kGather},       {"scatter", kScatter},
    {"send", kSend},           {"recv", kReceive}};

constexpr std::pair<std::string_view, uint8_t> kTypes[] = {
    {"Char", 0},   {"Byte", 1},     {"Bool", 1},           {"Int", 2},         {"Long", 4}, {"Half", 6}, {"Float", 7},
    {"Double", 8}, {"BFloat16", 9}, {"Float8_e4m3fn", 10}, {"Float8_e5m2", 11}};

struct SignalName {
  int number;
  std::string_view name;
  std::string_view words;
};
constexpr SignalName kSignals[] = {{SIGKILL, "SIGKILL", "Killed"},  {SIGTERM, "SIGTERM", "Terminated"},
                                   {SIGINT, "SIGINT", "Interrupt"}, {SIGHUP, "SIGHUP", "Hangup"},
                                   {SIGABRT, "SIGABRT", "Aborted"}, {SIGSEGV, "SIGSEGV", "Segmentation fault"},
                                   {SIGBUS, "SIGBUS", "Bus error"}, {SIGILL, "SIGILL", "Illegal instruction"},
                                   {SIGFPE, "SIGFPE", "Floating"}};

}  // namespace

std::optional<PrintedResult> result_in(std::string_view message) {
  for (const auto& [text, result] : kCudaTexts) {
    if (contains(message, text)) return {{Api::kRuntime, result}};
  }
  for (const auto& [text, result] : kNcclTexts) {
    if (contains(message, text)) return {{Api::kNccl, result}};
  }
  return std::nullopt;
}

bool ends_all_gpu_work(std::string_view message) {
  const std::optional<PrintedResult> printed = result_in(message);
  return printed && printed->api != Api::kNccl && cuda_result::is_sticky(printed->result);
}

std::optional<Operation> operation_named(std::string_view name) {
  std::string plain;
  for (const char letter : slice(name, 0, 64)) {
    if (letter != '_') plain += static_cast<char>(tolower(static_cast<unsigned char>(letter)));
  }
  for (const auto& [part, kind] : kOperations) {
    if (contains(plain, part))
      return Operation{.kind = kind, .type = kUnstated, .reduction = kUnstated, .is_barrier = part == "barrier"};
  }
  return std::nullopt;
}

uint8_t type_named(std::string_view name) {
  for (const auto& [known, type] : kTypes) {
    if (known == name) return type;
  }
  return kUnstated;
}

int signal_named(std::string_view name) {
  for (const SignalName& signal : kSignals) {
    if (name.starts_with(signal.name) || name.starts_with(signal.words)) return signal.number;
  }
  return 0;
}

}  // namespace gputrace
