// What a framework makes a collective for, by the frames of its stack.
#pragma once

#include <span>

#include "tracer/values/frame.hpp"
#include "tracer/values/operation_kind.hpp"

namespace gputrace {

struct Purpose {
  enum class Kind {
    kUnknown,
    kBarrier,
    kReplicaStart,  // DistributedDataParallel gives all ranks the same weights.
    kGradients,
    kShardedModule,
    kMetric,
    kSaving,
    kFullTensor,
    kOther,
  };

  Kind kind = Kind::kUnknown;
  std::string_view words;  // Completes "all_reduce for ...". For a sharded module, it names what shards the module.
};

// Here and below, frames are innermost first.
Purpose purpose_of(std::span<const Frame> frames, OperationKind operation);

enum class Landmark {
  kBackward,
  kBarrier,
  kModuleCall,
  kReplicaForward,  // DistributedDataParallel's own, which prepares the reduction.
  kGroupCreation,
  kEvaluation,
  kOnlyOnRankZero,
  kCompiledCall,
  kModelLoading,
};
bool is_landmark(const Frame& frame, Landmark landmark);
bool passes(std::span<const Frame> frames, Landmark landmark);

// "model.layers.3", without the wrappers that the user never wrote.
std::string plain_module_name(std::string_view path);

}  // namespace gputrace
