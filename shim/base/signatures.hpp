// Types for the table's RUNTIME_IN and NCCL_NEWER lines. Include the vendor's headers first.
#pragma once

#include <type_traits>

// nvcc's generated code calls these. Their header only compiles as part of that code.
extern "C" {
void** __cudaRegisterFatBinary(void*);
void __cudaRegisterFunction(void**, const char*, char*, const char*, int, uint3*, uint3*, dim3*, dim3*, int*);
cudaError_t __cudaGetKernel(cudaKernel_t*, const void*);
cudaError_t __cudaLaunchKernel(cudaKernel_t, dim3, dim3, void**, size_t, cudaStream_t);
}

// Declared in nccl_device.h, which is mostly device code.
extern "C" ncclResult_t ncclDevCommCreate(ncclComm_t, const struct ncclDevCommRequirements*, struct ncclDevComm*);

#if CUDA_VERSION < 13010
using PFN_cuLaunchHostFunc_v13010 = CUresult (*)(CUstream, CUhostFn, void*, unsigned);
using PFN_cuMulticastBindMem_v13010 = CUresult (*)(CUmemGenericAllocationHandle, CUdevice, size_t,
                                                   CUmemGenericAllocationHandle, size_t, size_t, unsigned long long);
using PFN_cuMulticastBindAddr_v13010 = CUresult (*)(CUmemGenericAllocationHandle, CUdevice, size_t, CUdeviceptr, size_t,
                                                    unsigned long long);
#endif
#if CUDA_VERSION < 13020
using PFN_cuMemcpyWithAttributesAsync_v13020 = CUresult (*)(CUdeviceptr, CUdeviceptr, size_t, CUmemcpyAttributes*,
                                                            CUstream);
#endif

#if NCCL_VERSION_CODE < NCCL_VERSION(2, 29, 0)
struct ncclWaitSignalDesc_t {
  int opCnt;
  int peer;
  int sigIdx;
  int ctx;
};
#endif

#if NCCL_VERSION_CODE < NCCL_VERSION(2, 31, 0)
struct ncclCollConfig_t;
#endif

namespace gputrace::shim {

template <class Source>
using LibraryLoad = cudaError_t(cudaLibrary_t*, const Source*, cudaJitOption*, void**, unsigned, cudaLibraryOption*,
                                void**, unsigned);
// CUDA 11's lacks the last argument; passing a spare register along does no harm.
using GetDriverEntryPoint = cudaError_t(const char*, void**, unsigned long long, cudaDriverEntryPointQueryResult*);
using GetDriverEntryPointByVersion = cudaError_t(const char*, void**, unsigned, unsigned long long,
                                                 cudaDriverEntryPointQueryResult*);
using CopyBatch12 = cudaError_t(void**, void**, size_t*, size_t, cudaMemcpyAttributes*, size_t*, size_t, size_t*,
                                cudaStream_t);
using CopyBatch13 = cudaError_t(void* const*, const void* const*, const size_t*, size_t, cudaMemcpyAttributes*, size_t*,
                                size_t, cudaStream_t);
using CopyWithAttributes = cudaError_t(void*, const void*, size_t, cudaMemcpyAttributes*, cudaStream_t);
using GraphInstantiate11 = cudaError_t(cudaGraphExec_t*, cudaGraph_t, cudaGraphNode_t*, char*, size_t);
using GraphInstantiateWithParams = cudaError_t(cudaGraphExec_t*, cudaGraph_t, cudaGraphInstantiateParams*);
using GraphExecUpdate = cudaError_t(cudaGraphExec_t, cudaGraph_t, cudaGraphExecUpdateResultInfo*);

using CommGrow = ncclResult_t(ncclComm_t, int, const ncclUniqueId*, int, ncclComm_t*, ncclConfig_t*);
using PutSignal = ncclResult_t(const void*, size_t, ncclDataType_t, int, ncclWindow_t, size_t, int, int, unsigned,
                               ncclComm_t, cudaStream_t);
using SendSignal = ncclResult_t(int, int, int, unsigned, ncclComm_t, cudaStream_t);
using WaitSignal = ncclResult_t(int, ncclWaitSignalDesc_t*, ncclComm_t, cudaStream_t);

template <class... Arguments>
auto add_config(ncclResult_t (*)(Arguments...)) -> ncclResult_t (&)(Arguments..., const ncclCollConfig_t*);
template <class Function>
using WithConfig = std::remove_reference_t<decltype(add_config(static_cast<Function*>(nullptr)))>;

}  // namespace gputrace::shim
