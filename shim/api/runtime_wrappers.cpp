#include "shim/api/cuda_recorders.hpp"
#include "shim/api/wrapper.hpp"

namespace gputrace::shim {
namespace {
constexpr Library kLibrary = Library::kRuntime;
template <int>
struct Row;
}  // namespace

#define EXPORT_k11(index, symbol, names) GT_EXPORT(index, symbol, 11, "libcudart.so.11.0", names)
#define EXPORT_k12(index, symbol, names) GT_EXPORT(index, symbol, 12, "libcudart.so.12", names)
#define EXPORT_k13(index, symbol, names) GT_EXPORT(index, symbol, 13, "libcudart.so.13", names)
#define EXPORT_kUpTo12(...) EXPORT_k11(__VA_ARGS__) EXPORT_k12(__VA_ARGS__)
#define EXPORT_kFrom12(...) EXPORT_k12(__VA_ARGS__) EXPORT_k13(__VA_ARGS__)
#define EXPORT_kAllMajors(...) EXPORT_k11(__VA_ARGS__) EXPORT_kFrom12(__VA_ARGS__)

#define WRAP(...) WRAP_ROW(__VA_ARGS__)
#define WRAP_ROW(index, majors, symbol, type, per_thread, names, ...)      \
  namespace {                                                              \
  using Function##index = type;                                            \
  GT_ROW(index, symbol, symbol, 0, majors, per_thread, names, __VA_ARGS__) \
  }                                                                        \
  EXPORT_##majors(index, symbol, names)

#define RUNTIME_IN(majors, name, type, ...) WRAP(__COUNTER__, majors, name, type, false, __VA_ARGS__)
#define RUNTIME(name, ...) RUNTIME_IN(kAllMajors, name, decltype(::name), __VA_ARGS__)
#define RUNTIME_PT(name, suffix, ...) \
  RUNTIME(name, __VA_ARGS__) WRAP(__COUNTER__, kAllMajors, name##suffix, decltype(::name), true, __VA_ARGS__)
#include "shim/api/table.def"

std::span<const Api> runtime_apis() { return describe_rows<Row>(std::make_integer_sequence<int, __COUNTER__>()); }

static_assert(cuda_result::kInsufficientDriver == cudaErrorInsufficientDriver &&
              cuda_result::kCallNeedsNewerDriver == cudaErrorCallRequiresNewerDriver &&
              cuda_result::kInvalidDirection == cudaErrorInvalidMemcpyDirection &&
              cuda_result::kNoKernelImage == cudaErrorNoKernelImageForDevice &&
              cuda_result::kUnsupportedPtx == cudaErrorUnsupportedPtxVersion &&
              cuda_result::kUncorrectableEcc == cudaErrorECCUncorrectable &&
              cuda_result::kUncorrectableNvlink == cudaErrorNvlinkUncorrectable &&
              cuda_result::kContained == cudaErrorContained && cuda_result::kAssert == cudaErrorAssert &&
              cuda_result::kStackError == cudaErrorHardwareStackError);

}  // namespace gputrace::shim
