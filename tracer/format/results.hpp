// The CUDA and NCCL result codes that recording or diagnosis turns on. The shim checks them against the headers.
#pragma once

#include <cstdint>

namespace gputrace {

// The runtime and the driver number these alike.
namespace cuda_result {
inline constexpr int32_t kInvalidValue = 1;
inline constexpr int32_t kOutOfMemory = 2;
inline constexpr int32_t kNotInitialised = 3;
inline constexpr int32_t kShuttingDown = 4;
inline constexpr int32_t kInvalidConfiguration = 9;
inline constexpr int32_t kInvalidDirection = 21;
inline constexpr int32_t kStubLibrary = 34;
inline constexpr int32_t kInsufficientDriver = 35;
inline constexpr int32_t kCallNeedsNewerDriver = 36;
inline constexpr int32_t kDeviceUnavailable = 46;
inline constexpr int32_t kInvalidDeviceFunction = 98;
inline constexpr int32_t kNoDevice = 100;
inline constexpr int32_t kInvalidDevice = 101;
inline constexpr int32_t kInvalidImage = 200;
inline constexpr int32_t kInvalidContext = 201;
inline constexpr int32_t kNoKernelImage = 209;
inline constexpr int32_t kUncorrectableEcc = 214;
inline constexpr int32_t kInvalidPtx = 218;
inline constexpr int32_t kUncorrectableNvlink = 220;
inline constexpr int32_t kNoJitCompiler = 221;
inline constexpr int32_t kUnsupportedPtx = 222;
inline constexpr int32_t kJitDisabled = 223;
inline constexpr int32_t kContained = 226;
inline constexpr int32_t kOperatingSystem = 304;
inline constexpr int32_t kInvalidHandle = 400;
inline constexpr int32_t kNotFound = 500;
inline constexpr int32_t kNotReady = 600;
inline constexpr int32_t kIllegalAddress = 700;
inline constexpr int32_t kOutOfResources = 701;
inline constexpr int32_t kLaunchTimeout = 702;
inline constexpr int32_t kPeerAlreadyEnabled = 704;
inline constexpr int32_t kAssert = 710;
inline constexpr int32_t kStackError = 714;
inline constexpr int32_t kIllegalInstruction = 715;
inline constexpr int32_t kLaunchFailure = 719;
inline constexpr int32_t kCooperativeTooLarge = 720;
inline constexpr int32_t kTensorMemoryLeak = 721;
inline constexpr int32_t kSystemNotReady = 802;
inline constexpr int32_t kDriverMismatch = 803;
inline constexpr int32_t kCompatUnsupported = 804;
inline constexpr int32_t kMpsConnectionFailed = 805;
inline constexpr int32_t kMpsClientTerminated = 810;
inline constexpr int32_t kCaptureUnsupported = 900;
inline constexpr int32_t kCaptureInvalidated = 901;
inline constexpr int32_t kCaptureUnjoined = 904;
inline constexpr int32_t kCaptureImplicit = 906;
inline constexpr int32_t kCaptureWrongThread = 908;
inline constexpr int32_t kExternalDevice = 911;
inline constexpr int32_t kUnknown = 999;

constexpr bool is_about_driver_version(int32_t result) {
  return result == kInsufficientDriver || result == kStubLibrary || result == kDriverMismatch ||
         result == kCompatUnsupported || result == kCallNeedsNewerDriver;
}

constexpr bool is_about_mps(int32_t result) { return result >= kMpsConnectionFailed && result <= kMpsClientTerminated; }

constexpr bool is_about_capture(int32_t result) {
  return result >= kCaptureUnsupported && result <= kCaptureWrongThread;
}

// How a launch that asks for too much is refused. An invalid value has other causes too.
constexpr bool may_be_about_size(int32_t result) {
  return result == kInvalidValue || result == kInvalidConfiguration || result == kOutOfResources ||
         result == kCooperativeTooLarge;
}

// Once one of these has happened, every later call in the context returns it.
constexpr bool is_sticky(int32_t result) {
  return result == kUncorrectableEcc || result == kUncorrectableNvlink || result == kContained ||
         result == kIllegalAddress || result == kLaunchTimeout || result == kAssert ||
         (result >= kStackError && result <= kLaunchFailure) || result == kTensorMemoryLeak ||
         result == kMpsClientTerminated || result == kExternalDevice;
}

// A GPU or a driver in a bad state is among the causes of these.
constexpr bool may_be_the_machines(int32_t result) {
  return is_sticky(result) || is_about_mps(result) || result == kDeviceUnavailable || result == kSystemNotReady ||
         result == kOperatingSystem || result == kUnknown;
}
}  // namespace cuda_result

namespace nccl_result {
inline constexpr int32_t kCudaError = 1;
inline constexpr int32_t kSystemError = 2;
inline constexpr int32_t kInternalError = 3;
inline constexpr int32_t kInvalidArgument = 4;
inline constexpr int32_t kInvalidUsage = 5;
inline constexpr int32_t kRemoteError = 6;
inline constexpr int32_t kInProgress = 7;
inline constexpr int32_t kTimeout = 8;
}  // namespace nccl_result

}  // namespace gputrace
