// What NCCL can be asked to do. Traces store these numbers, so add at the end.
#pragma once

#include <cstdint>

namespace gputrace {

enum class OperationKind : uint8_t {
  kAllReduce,
  kReduce,
  kReduceScatter,
  kBroadcast,
  kAllGather,
  kAllToAll,
  kGather,
  kScatter,
  kSend,
  kReceive,
};

constexpr bool is_transfer(OperationKind kind) {
  return kind == OperationKind::kSend || kind == OperationKind::kReceive;
}

constexpr bool reduces(OperationKind kind) { return kind <= OperationKind::kReduceScatter; }

// No rank can finish one of these before all have started it.
constexpr bool needs_everyone(OperationKind kind) {
  return kind == OperationKind::kAllReduce || kind == OperationKind::kAllGather ||
         kind == OperationKind::kReduceScatter || kind == OperationKind::kAllToAll;
}

// Of an ncclDataType_t.
constexpr uint64_t type_size(uint8_t type) {
  constexpr uint8_t kSizes[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1};
  return type < sizeof kSizes ? kSizes[type] : 1;
}

}  // namespace gputrace
