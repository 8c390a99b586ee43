// The arithmetic of reductions. Programs read small ones back, such as flags and counters; gradients are not worth it.
#include "common/machine.h"
#include "nccl/communicator.h"

namespace sim {
namespace {

template <class T>
T combine(ncclRedOp_t reduction, T left, T right) {
  if (reduction == ncclProd) return left * right;
  if (reduction == ncclMax) return std::max(left, right);
  if (reduction == ncclMin) return std::min(left, right);
  return left + right;
}

template <class T>
void reduce_as(const Operation& operation, const std::vector<std::vector<char>>& parts, char* output) {
  for (size_t i = 0; i < operation.count; ++i) {
    T total = reinterpret_cast<const T*>(parts[0].data())[i];
    for (size_t rank = 1; rank < parts.size(); ++rank) {
      total = combine(operation.reduction, total, reinterpret_cast<const T*>(parts[rank].data())[i]);
    }
    if (operation.reduction == ncclAvg) total /= static_cast<T>(parts.size());
    std::memcpy(output + i * sizeof total, &total, sizeof total);
  }
}

// By ncclDataType_t; null for the 8- and 16-bit floats.
constexpr decltype(&reduce) kReducers[ncclNumTypes] = {reduce_as<int8_t>,
                                                       reduce_as<uint8_t>,
                                                       reduce_as<int32_t>,
                                                       reduce_as<uint32_t>,
                                                       reduce_as<int64_t>,
                                                       reduce_as<uint64_t>,
                                                       nullptr,
                                                       reduce_as<float>,
                                                       reduce_as<double>};

}  // namespace

bool can_reduce(const Operation& operation) {
  return kReducers[operation.type] && operation.reduction < ncclNumOps && operation.bytes() <= kMiB;
}

void reduce(const Operation& operation, const std::vector<std::vector<char>>& parts, char* output) {
  kReducers[operation.type](operation, parts, output);
}

}  // namespace sim
