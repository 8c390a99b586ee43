#include "shim/api/nccl_recorders.hpp"
#include "shim/api/wrapper.hpp"

namespace gputrace::shim {
namespace {
constexpr Library kLibrary = Library::kNccl;
template <int>
struct Row;
}  // namespace

#define WRAP(...) WRAP_ROW(__VA_ARGS__)
#define WRAP_ROW(index, symbol, type, names, ...)                         \
  namespace {                                                             \
  using Function##index = type;                                           \
  GT_ROW(index, symbol, symbol, 0, kAllMajors, false, names, __VA_ARGS__) \
  }                                                                       \
  GT_EXPORT(index, symbol, 0, GT_UNVERSIONED, names)

#define NCCL_NEWER(name, type, ...) WRAP(__COUNTER__, name, type, __VA_ARGS__)
#define NCCL(name, ...) NCCL_NEWER(name, decltype(::name), __VA_ARGS__)
#include "shim/api/table.def"

std::span<const Api> nccl_apis() { return describe_rows<Row>(std::make_integer_sequence<int, __COUNTER__>()); }

static_assert(nccl_result::kInProgress == ncclInProgress && nccl_result::kInvalidUsage == ncclInvalidUsage &&
              nccl_result::kRemoteError == ncclRemoteError && wire::kCustomReduction == ncclNumOps);

}  // namespace gputrace::shim
