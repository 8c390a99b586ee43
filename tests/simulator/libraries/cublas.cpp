// The stand-in cuBLAS and cuBLASLt. They compute nothing, but a matrix product launches a kernel on its operands
// through the embedded runtime. The declarations are written out, because cuBLAS's headers are a large download.
#include <cstdint>

#include "common/embedded_kernels.h"

namespace sim {
namespace {

enum Status { kSuccess = 0, kNotInitialized = 1, kExecutionFailed = 13 };

struct Handle {
  cudaStream_t stream = nullptr;
  int math_mode = 0;
  int pointer_mode = 0;
};

struct Heuristic {
  uint64_t algorithm[8];
  size_t workspace_size;
  int status;
  float waves;
  int reserved[4];
};

Status multiply(const void* a, const void* b, void* c, cudaStream_t stream) {
  static const void* const kernel = register_kernel("simulated_gemm");
  void* arguments[] = {&a, &b, &c};
  return cudaLaunchKernel(kernel, {1}, {128}, arguments, 0, stream) == cudaSuccess ? kSuccess : kExecutionFailed;
}

// Descriptors carry nothing, but callers expect a handle.
Status describe(void** descriptor) {
  static char shared_descriptor;
  *descriptor = &shared_descriptor;
  return kSuccess;
}

}  // namespace

#define DEFINE_PRODUCTS(letter)                                                                                       \
  Status cublas##letter##gemm_v2(Handle* handle, int, int, int, int, int, const void*, const void* a, int,            \
                                 const void* b, int, const void*, void* c, int) {                                     \
    return multiply(a, b, c, handle->stream);                                                                         \
  }                                                                                                                   \
  Status cublas##letter##gemmStridedBatched(Handle* handle, int, int, int, int, int, const void*, const void* a, int, \
                                            int64_t, const void* b, int, int64_t, const void*, void* c) {             \
    return multiply(a, b, c, handle->stream);                                                                         \
  }

extern "C" {

Status cublasCreate_v2(Handle** handle) {
  if (cudaFree(nullptr) != cudaSuccess) return kNotInitialized;
  *handle = new Handle;
  return kSuccess;
}

Status cublasDestroy_v2(Handle* handle) {
  delete handle;
  return kSuccess;
}

#define DEFINE_SETTING(name, Type, field)               \
  Status cublasSet##name(Handle* handle, Type value) {  \
    handle->field = value;                              \
    return kSuccess;                                    \
  }                                                     \
  Status cublasGet##name(Handle* handle, Type* value) { \
    *value = handle->field;                             \
    return kSuccess;                                    \
  }

DEFINE_SETTING(Stream_v2, cudaStream_t, stream)
DEFINE_SETTING(MathMode, int, math_mode)
DEFINE_SETTING(PointerMode_v2, int, pointer_mode)
DEFINE_PRODUCTS(S)
DEFINE_PRODUCTS(D)

Status cublasGemmEx(Handle* handle, int, int, int, int, int, const void*, const void* a, int, int, const void* b, int,
                    int, const void*, void* c) {
  return multiply(a, b, c, handle->stream);
}

Status cublasGemmStridedBatchedEx(Handle* handle, int, int, int, int, int, const void*, const void* a, int, int,
                                  int64_t, const void* b, int, int, int64_t, const void*, void* c) {
  return multiply(a, b, c, handle->stream);
}

Status cublasLtCreate(void** handle) { return describe(handle); }
Status cublasLtMatmulDescCreate(void** descriptor) { return describe(descriptor); }
Status cublasLtMatmulPreferenceCreate(void** descriptor) { return describe(descriptor); }
Status cublasLtMatrixLayoutCreate(void** descriptor) { return describe(descriptor); }

size_t cublasLtGetVersion() { return CUDART_VERSION / 1000 * 10000; }

Status cublasGetVersion_v2(Handle*, int* version) {
  *version = static_cast<int>(cublasLtGetVersion());
  return kSuccess;
}

Status cublasLtMatmulAlgoGetHeuristic(void*, void*, void*, void*, void*, void*, void*, int, Heuristic* found,
                                      int* count) {
  *found = {};
  *count = 1;
  return kSuccess;
}

Status cublasLtMatmul(void*, void*, const void*, const void* a, void*, const void* b, void*, const void*, const void*,
                      void*, void* d, void*, const void*, void*, size_t, cudaStream_t stream) {
  return multiply(a, b, d, stream);
}

}  // extern "C"
}  // namespace sim
