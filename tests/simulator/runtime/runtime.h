// What the parts of the stand-in runtime share. It is built against both CUDA 12's and CUDA 13's headers, and each
// library that embeds it has its own copy of this state.
#pragma once

#include <cudaTypedefs.h>
#include <cuda_runtime_api.h>

// Base name and ABI version; STREAM marks those that also have a form for per-thread default streams.
// clang-format off
#define SIM_DRIVER_CALLS(PLAIN, STREAM)                                                                               \
  PLAIN(Init, 2000) PLAIN(DriverGetVersion, 2020) PLAIN(DeviceGet, 2000) PLAIN(DeviceGetCount, 2000)                  \
  PLAIN(DeviceGetName, 2000) PLAIN(DeviceGetUuid, 11040) PLAIN(DeviceTotalMem, 3020) PLAIN(DeviceGetAttribute, 2000)  \
  PLAIN(DeviceGetPCIBusId, 4010) PLAIN(DeviceGetByPCIBusId, 4010) PLAIN(DeviceCanAccessPeer, 4000)                    \
  PLAIN(DevicePrimaryCtxRetain, 7000) PLAIN(DevicePrimaryCtxReset, 11000) PLAIN(DevicePrimaryCtxGetState, 7000)       \
  PLAIN(DevicePrimaryCtxSetFlags, 11000) PLAIN(CtxGetCurrent, 4000) PLAIN(CtxSetCurrent, 4000)                        \
  PLAIN(CtxGetLimit, 3010) PLAIN(CtxSetLimit, 3010) PLAIN(CtxGetStreamPriorityRange, 5050)                            \
  PLAIN(CtxEnablePeerAccess, 4000) PLAIN(CtxDisablePeerAccess, 4000)                                                  \
  PLAIN(LibraryLoadData, 12000) PLAIN(LibraryUnload, 12000) PLAIN(LibraryGetKernel, 12000)                            \
  PLAIN(LibraryGetGlobal, 12000) PLAIN(LibraryGetManaged, 12000) PLAIN(KernelGetFunction, 12000)                      \
  PLAIN(KernelGetName, 12030) PLAIN(KernelGetParamInfo, 12040) PLAIN(FuncGetAttribute, 2020)                          \
  PLAIN(FuncSetAttribute, 9000) PLAIN(FuncSetCacheConfig, 3000)                                                       \
  PLAIN(OccupancyMaxActiveBlocksPerMultiprocessorWithFlags, 7000)                                                     \
  STREAM(LaunchKernel, 4000) STREAM(LaunchKernelEx, 11060) STREAM(LaunchCooperativeKernel, 9000)                      \
  STREAM(LaunchHostFunc, 10000)                                                                                       \
  PLAIN(MemGetInfo, 3020) PLAIN(MemAlloc, 3020) PLAIN(MemAllocPitch, 3020) PLAIN(MemAllocManaged, 6000)               \
  PLAIN(MemFree, 3020) PLAIN(MemHostAlloc, 2020) PLAIN(MemFreeHost, 2000) PLAIN(MemHostRegister, 6050)                \
  PLAIN(MemHostUnregister, 4000) PLAIN(MemHostGetDevicePointer, 3020) PLAIN(PointerGetAttributes, 7000)               \
  STREAM(MemAllocAsync, 11020) STREAM(MemAllocFromPoolAsync, 11020) STREAM(MemFreeAsync, 11020)                       \
  PLAIN(DeviceGetDefaultMemPool, 11020) PLAIN(DeviceGetMemPool, 11020) PLAIN(DeviceSetMemPool, 11020)                 \
  PLAIN(MemPoolCreate, 11020) PLAIN(MemPoolDestroy, 11020) PLAIN(MemPoolTrimTo, 11020)                                \
  PLAIN(MemPoolSetAccess, 11020) PLAIN(MemPoolSetAttribute, 11020) PLAIN(MemPoolGetAttribute, 11020)                  \
  PLAIN(IpcGetMemHandle, 4010) PLAIN(IpcOpenMemHandle, 11000) PLAIN(IpcCloseMemHandle, 4010)                          \
  PLAIN(IpcGetEventHandle, 4010) PLAIN(IpcOpenEventHandle, 4010)                                                      \
  STREAM(Memcpy, 4000) STREAM(MemcpyHtoD, 3020) STREAM(MemcpyDtoH, 3020) STREAM(MemcpyDtoD, 3020)                     \
  STREAM(MemcpyAsync, 4000) STREAM(MemcpyHtoDAsync, 3020) STREAM(MemcpyDtoHAsync, 3020)                               \
  STREAM(MemcpyDtoDAsync, 3020) STREAM(MemcpyPeer, 4000) STREAM(MemcpyPeerAsync, 4000)                                \
  STREAM(Memcpy2DUnaligned, 3020) STREAM(Memcpy2DAsync, 3020) STREAM(MemsetD8, 3020) STREAM(MemsetD8Async, 3020)      \
  STREAM(MemsetD2D8, 3020) STREAM(MemsetD2D8Async, 3020)                                                              \
  PLAIN(StreamCreateWithPriority, 5050) PLAIN(StreamDestroy, 4000) STREAM(StreamQuery, 2000)                          \
  STREAM(StreamSynchronize, 2000) STREAM(StreamWaitEvent, 3020) STREAM(StreamAddCallback, 5000)                       \
  STREAM(StreamGetFlags, 5050) STREAM(StreamGetPriority, 5050) STREAM(StreamGetId, 12000)                             \
  STREAM(StreamGetDevice, 12080) PLAIN(EventCreate, 2000) PLAIN(EventDestroy, 4000) STREAM(EventRecord, 2000)         \
  STREAM(EventRecordWithFlags, 11010) PLAIN(EventQuery, 2000) PLAIN(EventSynchronize, 2000)                           \
  STREAM(StreamBeginCapture, 10010) STREAM(StreamEndCapture, 10000) STREAM(StreamIsCapturing, 10000)                  \
  PLAIN(ThreadExchangeStreamCaptureMode, 10010) PLAIN(GraphCreate, 10000) PLAIN(GraphAddEmptyNode, 10000)             \
  PLAIN(GraphAddKernelNode, 12000) PLAIN(GraphGetNodes, 10000) PLAIN(GraphDestroy, 10000)                             \
  PLAIN(GraphInstantiateWithFlags, 11040) STREAM(GraphUpload, 11010) STREAM(GraphLaunch, 10000)                       \
  PLAIN(GraphExecDestroy, 10000) PLAIN(UserObjectCreate, 11030) PLAIN(UserObjectRelease, 11030)                       \
  PLAIN(GraphRetainUserObject, 11030) SIM_CALLS_OF_THIS_RELEASE(PLAIN, STREAM)

#if CUDART_VERSION >= 13000
#define SIM_CALLS_OF_THIS_RELEASE(PLAIN, STREAM)                                                                      \
  PLAIN(CtxGetDevice, 13000) PLAIN(CtxSynchronize, 13000) PLAIN(EventElapsedTime, 12080) PLAIN(MemAdvise, 12020)      \
  STREAM(MemPrefetchAsync, 12020) STREAM(StreamGetCaptureInfo, 12030)
#else
#define SIM_CALLS_OF_THIS_RELEASE(PLAIN, STREAM)                                                                      \
  PLAIN(CtxGetDevice, 2000) PLAIN(CtxSynchronize, 2000) PLAIN(EventElapsedTime, 2000) PLAIN(MemAdvise, 8000)          \
  STREAM(MemPrefetchAsync, 8000) STREAM(StreamGetCaptureInfo, 11030)
#endif
// clang-format on

// Set by the generated _ptsz and _ptds entry points for the length of their call.
extern "C" __thread int sim_per_thread_default_stream;

namespace sim {

struct DriverCalls {
#define SIM_DECLARE(name, version) PFN_cu##name##_v##version name;
  SIM_DRIVER_CALLS(SIM_DECLARE, SIM_DECLARE)
#undef SIM_DECLARE
};

// Valid once initialise() has succeeded.
const DriverCalls& driver();

// Loads the driver and calls cuInit, once. A failure is permanent.
cudaError_t initialise();
// Also makes a context current: the primary one of the thread's device, if there is none.
cudaError_t use_context();
cudaError_t primary_context(int device, CUcontext& context);

// Makes a failure the thread's last error. The driver's codes have the same numbers as the runtime's.
cudaError_t report(int result);

inline CUdeviceptr to_address(const void* pointer) { return reinterpret_cast<CUdeviceptr>(pointer); }

// For the many types that are the same in both APIs but for their names.
template <class DriverType, class T>
DriverType* as(T* pointer) {
  return reinterpret_cast<DriverType*>(pointer);
}

}  // namespace sim

#define TRY(expression)                                                  \
  do {                                                                   \
    if (const int failure_ = (expression)) return sim::report(failure_); \
  } while (false)

#define REQUIRE(condition, error)                           \
  do {                                                      \
    if (!(condition)) return sim::report(cudaError##error); \
  } while (false)

// The body of a function that is one driver call, with or without the need for a context.
#define IN_CONTEXT(call)   \
  TRY(sim::use_context()); \
  return sim::report(sim::driver().call)

#define AFTER_INIT(call)  \
  TRY(sim::initialise()); \
  return sim::report(sim::driver().call)
