#include "shim/api/cuda_recorders.hpp"
#include "shim/api/wrapper.hpp"

namespace gputrace::shim {
namespace {
constexpr Library kLibrary = Library::kDriver;
template <int>
struct Row;
}  // namespace

#define WRAP(...) WRAP_ROW(__VA_ARGS__)
#define WRAP_ROW(index, symbol, name, version, per_thread, names, ...)             \
  namespace {                                                                      \
  using Function##index = std::remove_pointer_t<PFN_##name##_v##version>;          \
  GT_ROW(index, symbol, name, version, kAllMajors, per_thread, names, __VA_ARGS__) \
  }                                                                                \
  GT_EXPORT(index, symbol, 0, GT_UNVERSIONED, names)

#define DRIVER(name, version, suffix, ...)                                           \
  static_assert(std::is_same_v<PFN_##name##_v##version, decltype(&::name##suffix)>); \
  WRAP(__COUNTER__, name##suffix, name, version, false, __VA_ARGS__)
#define DRIVER_PT(name, version, suffix, variant, ...) \
  DRIVER(name, version, suffix, __VA_ARGS__) WRAP(__COUNTER__, name##suffix##variant, name, version, true, __VA_ARGS__)
#define DRIVER_NEWER(name, version, suffix, ...) WRAP(__COUNTER__, name##suffix, name, version, false, __VA_ARGS__)
#define DRIVER_NEWER_PT(name, version, suffix, variant, ...) \
  DRIVER_NEWER(name, version, suffix, __VA_ARGS__)           \
  WRAP(__COUNTER__, name##suffix##variant, name, version, true, __VA_ARGS__)
#include "shim/api/table.def"

std::span<const Api> driver_apis() { return describe_rows<Row>(std::make_integer_sequence<int, __COUNTER__>()); }

}  // namespace gputrace::shim
