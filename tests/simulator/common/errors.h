// The errors that the stand-ins return. Frameworks match on some of these texts, so they are CUDA's.
#pragma once

#include <cuda.h>
#include <driver_types.h>

namespace sim {

struct ErrorText {
  int code;
  const char* driver_name;  // Null where only the runtime has this error.
  const char* runtime_name;
  const char* text;
};

#define SIM_ERROR(driver, runtime, text) \
  { CUDA_ERROR_##driver, "CUDA_ERROR_" #driver, "cudaError" #runtime, text }
#define SIM_RUNTIME_ERROR(runtime, text) \
  { cudaError##runtime, nullptr, "cudaError" #runtime, text }

constexpr ErrorText kErrorTexts[] = {
    {0, "CUDA_SUCCESS", "cudaSuccess", "no error"},
    SIM_ERROR(INVALID_VALUE, InvalidValue, "invalid argument"),
    SIM_ERROR(OUT_OF_MEMORY, MemoryAllocation, "out of memory"),
    SIM_ERROR(NOT_INITIALIZED, InitializationError, "initialization error"),
    SIM_RUNTIME_ERROR(InvalidConfiguration, "invalid configuration argument"),
    SIM_RUNTIME_ERROR(InvalidPitchValue, "invalid pitch argument"),
    SIM_RUNTIME_ERROR(InvalidSymbol, "invalid device symbol"),
    SIM_RUNTIME_ERROR(InvalidMemcpyDirection, "invalid copy direction for memcpy"),
    SIM_RUNTIME_ERROR(InsufficientDriver, "CUDA driver version is insufficient for CUDA runtime version"),
    SIM_RUNTIME_ERROR(CallRequiresNewerDriver, "API call is not supported in the installed CUDA driver"),
    SIM_RUNTIME_ERROR(MissingConfiguration, "__global__ function call is not configured"),
    SIM_RUNTIME_ERROR(InvalidDeviceFunction, "invalid device function"),
    SIM_ERROR(NO_DEVICE, NoDevice, "no CUDA-capable device is detected"),
    SIM_ERROR(INVALID_DEVICE, InvalidDevice, "invalid device ordinal"),
    SIM_ERROR(INVALID_IMAGE, InvalidKernelImage, "device kernel image is invalid"),
    SIM_ERROR(INVALID_CONTEXT, DeviceUninitialized, "invalid device context"),
    SIM_ERROR(MAP_FAILED, MapBufferObjectFailed, "mapping of buffer object failed"),
    SIM_ERROR(NO_BINARY_FOR_GPU, NoKernelImageForDevice, "no kernel image is available for execution on the device"),
    SIM_ERROR(ECC_UNCORRECTABLE, ECCUncorrectable, "uncorrectable ECC error encountered"),
    SIM_ERROR(PEER_ACCESS_UNSUPPORTED, PeerAccessUnsupported, "peer access is not supported between these two devices"),
    SIM_ERROR(INVALID_PTX, InvalidPtx, "a PTX JIT compilation failed"),
    SIM_ERROR(UNSUPPORTED_PTX_VERSION, UnsupportedPtxVersion,
              "the provided PTX was compiled with an unsupported toolchain."),
    SIM_ERROR(JIT_COMPILATION_DISABLED, JitCompilationDisabled, "PTX JIT compilation was disabled"),
    SIM_ERROR(FILE_NOT_FOUND, FileNotFound, "file not found"),
    SIM_ERROR(OPERATING_SYSTEM, OperatingSystem, "OS call failed or operation not supported on this OS"),
    SIM_ERROR(INVALID_HANDLE, InvalidResourceHandle, "invalid resource handle"),
    SIM_ERROR(ILLEGAL_STATE, IllegalState, "the operation cannot be performed in the present state"),
    SIM_ERROR(NOT_FOUND, SymbolNotFound, "named symbol not found"),
    SIM_ERROR(NOT_READY, NotReady, "device not ready"),
    SIM_ERROR(ILLEGAL_ADDRESS, IllegalAddress, "an illegal memory access was encountered"),
    SIM_ERROR(PEER_ACCESS_ALREADY_ENABLED, PeerAccessAlreadyEnabled, "peer access is already enabled"),
    SIM_ERROR(PEER_ACCESS_NOT_ENABLED, PeerAccessNotEnabled, "peer access has not been enabled"),
    SIM_ERROR(CONTEXT_IS_DESTROYED, ContextIsDestroyed, "context is destroyed"),
    SIM_ERROR(ASSERT, Assert, "device-side assert triggered"),
    SIM_ERROR(HOST_MEMORY_ALREADY_REGISTERED, HostMemoryAlreadyRegistered,
              "part or all of the requested memory range is already mapped"),
    SIM_ERROR(HOST_MEMORY_NOT_REGISTERED, HostMemoryNotRegistered,
              "pointer does not correspond to a registered memory region"),
    SIM_ERROR(NOT_SUPPORTED, NotSupported, "operation not supported"),
    SIM_ERROR(STREAM_CAPTURE_UNSUPPORTED, StreamCaptureUnsupported, "operation not permitted when stream is capturing"),
    SIM_ERROR(STREAM_CAPTURE_INVALIDATED, StreamCaptureInvalidated,
              "operation failed due to a previous error during capture"),
    SIM_ERROR(STREAM_CAPTURE_MERGE, StreamCaptureMerge,
              "operation would result in a merge of separate capture sequences"),
    SIM_ERROR(STREAM_CAPTURE_UNMATCHED, StreamCaptureUnmatched, "capture was not ended in the same stream as it began"),
    SIM_ERROR(STREAM_CAPTURE_UNJOINED, StreamCaptureUnjoined, "capturing stream has unjoined work"),
    SIM_ERROR(STREAM_CAPTURE_ISOLATION, StreamCaptureIsolation,
              "dependency created on uncaptured work in another stream"),
    SIM_ERROR(STREAM_CAPTURE_IMPLICIT, StreamCaptureImplicit,
              "operation would make the legacy stream depend on a capturing blocking stream"),
    SIM_ERROR(CAPTURED_EVENT, CapturedEvent, "operation not permitted on an event last recorded in a capturing stream"),
    SIM_ERROR(STREAM_CAPTURE_WRONG_THREAD, StreamCaptureWrongThread,
              "attempt to terminate a thread-local capture sequence from another thread"),
    SIM_ERROR(DEVICE_UNAVAILABLE, DevicesUnavailable, "CUDA-capable device(s) is/are busy or unavailable"),
    SIM_ERROR(NVLINK_UNCORRECTABLE, NvlinkUncorrectable, "uncorrectable NVLink error detected during the execution"),
    SIM_ERROR(LAUNCH_FAILED, LaunchFailure, "unspecified launch failure"),
    SIM_ERROR(SYSTEM_NOT_READY, SystemNotReady, "system not yet initialized"),
    SIM_ERROR(MPS_CONNECTION_FAILED, MpsConnectionFailed,
              "MPS client failed to connect to the MPS control daemon or the MPS server"),
    SIM_ERROR(UNKNOWN, Unknown, "unknown error"),
};

inline const ErrorText* find_error(int code) {
  for (const ErrorText& error : kErrorTexts) {
    if (error.code == code) return &error;
  }
  return nullptr;
}

}  // namespace sim
