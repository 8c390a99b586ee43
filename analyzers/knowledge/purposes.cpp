#include "analyzers/knowledge/purposes.hpp"

#include <algorithm>

#include "tracer/format/text.hpp"

namespace gputrace {
namespace {

struct Function {
  std::string_view file;       // A part of its path.
  std::string_view name = {};  // Empty for any.

  bool matches(const Frame& frame) const {
    return (name.empty() || frame.function == name) && contains(frame.file, file);
  }
};

constexpr std::string_view kDdp = "torch/nn/parallel/distributed.py", kC10d = "torch/distributed/distributed_c10d.py";

using enum Purpose::Kind;

// The first row that any frame matches decides, so those that say more come first.
constexpr std::pair<Function, Purpose> kPurposes[] = {
    {{"torchmetrics/metric.py", "wrapped_func"}, {kMetric, "a metric's compute()"}},
    {{"torchmetrics/metric.py", "sync"}, {kMetric, "a metric's synchronisation"}},
    {{"/logger_connector/result.py"}, {kMetric, "a value logged with sync_dist=True"}},
    {{"accelerate/accelerator.py", "gather_for_metrics"}, {kMetric, "gather_for_metrics()"}},
    {{"/trainer/trainer.py", "save_checkpoint"}, {kSaving, "a checkpoint"}},
    {{"transformers/trainer.py", "_save_checkpoint"}, {kSaving, "a checkpoint"}},
    {{"transformers/trainer.py", "save_model"}, {kSaving, "a checkpoint"}},
    {{"accelerate/accelerator.py", "save_state"}, {kSaving, "a checkpoint"}},
    {{"deepspeed/runtime/engine.py", "save_checkpoint"}, {kSaving, "a checkpoint"}},
    {{"torch/distributed/checkpoint/"}, {kSaving, "a checkpoint"}},
    {{"torch/distributed/fsdp/_state_dict_utils.py"}, {kSaving, "a checkpoint's state_dict()"}},
    {{"torch/distributed/fsdp/_optim_utils.py"}, {kSaving, "a checkpoint's optimizer state"}},
    {{"zero_redundancy_optimizer.py", "consolidate_state_dict"}, {kSaving, "a checkpoint's optimizer state"}},
    {{"torch/distributed/", "full_tensor"}, {kFullTensor, "full_tensor()"}},
    {{"torch/distributed/algorithms/join.py", "__exit__"}, {kOther, "DDP's join()"}},
    {{kDdp, "__init__"}, {kReplicaStart, "DDP's start"}},
    {{kDdp, "_sync_module_buffers"}, {kOther, "DDP's buffers"}},
    {{kDdp, "_pre_forward"}, {kOther, "DDP's buckets"}},
    {{"/ddp_comm_hooks/"}, {kGradients, "DDP's gradients"}},
    {{"torch/", "clip_grad_norm_"}, {kOther, "clip_grad_norm_()"}},
    {{"/_fsdp_param_group.py"}, {kShardedModule, "FSDP"}},
    {{"torch/distributed/fsdp/_flat_param.py", "unshard"}, {kShardedModule, "FSDP"}},
    {{"torch/distributed/fsdp/_runtime_utils.py", "_post_backward_hook"}, {kShardedModule, "FSDP"}},
    {{"deepspeed/runtime/zero/partition"}, {kOther, "ZeRO's parameters"}},
    {{"deepspeed/runtime/zero/stage"}, {kOther, "ZeRO's step"}},
    {{"torch/nn/modules/_functions.py"}, {kOther, "SyncBatchNorm"}},
    {{"torch/distributed/tensor/_redistribute.py"}, {kShardedModule, "DTensor"}},
    {{kC10d, "barrier"}, {kBarrier, "a barrier"}},
    {{kC10d, "all_gather_object"}, {kOther, "all_gather_object()"}},
    {{kC10d, "gather_object"}, {kOther, "gather_object()"}},
    {{kC10d, "broadcast_object_list"}, {kOther, "broadcast_object_list()"}},
    {{kC10d, "scatter_object_list"}, {kOther, "scatter_object_list()"}},
};

constexpr std::pair<Function, Landmark> kLandmarks[] = {
    {{"torch/autograd/__init__.py", "backward"}, Landmark::kBackward},
    {{kC10d, "barrier"}, Landmark::kBarrier},
    {{"torch/nn/modules/module.py", "_call_impl"}, Landmark::kModuleCall},
    {{kDdp, "forward"}, Landmark::kReplicaForward},
    {{kC10d, "_new_group_with_tag"}, Landmark::kGroupCreation},
    {{kC10d, "split_group"}, Landmark::kGroupCreation},
    {{"/loops/evaluation_loop.py"}, Landmark::kEvaluation},
    {{"/rank_zero.py", "wrapped_fn"}, Landmark::kOnlyOnRankZero},
    {{"torch/_dynamo/eval_frame.py"}, Landmark::kCompiledCall},
    {{"torch/nn/modules/module.py", "_apply"}, Landmark::kModelLoading},
    {{"torch/nn/modules/module.py", "apply"}, Landmark::kModelLoading},
    {{"torch/serialization.py"}, Landmark::kModelLoading},
    {{"", "load_state_dict"}, Landmark::kModelLoading},
    {{"", "from_pretrained"}, Landmark::kModelLoading},
    {{"", "load_weights"}, Landmark::kModelLoading},
};

}  // namespace

Purpose purpose_of(std::span<const Frame> frames, OperationKind operation) {
  for (const auto& [function, purpose] : kPurposes) {
    if (std::ranges::any_of(frames, [&, &wanted = function](const Frame& frame) { return wanted.matches(frame); }))
      return purpose;
  }
  // DDP reduces from C++, so no Python frame lies below backward().
  const bool is_from_engine = !frames.empty() && contains(frames.front().file, "torch/autograd/");
  return is_from_engine && operation == OperationKind::kAllReduce ? Purpose{kGradients, "DDP's gradients"} : Purpose{};
}

bool is_landmark(const Frame& frame, Landmark landmark) {
  return std::ranges::any_of(kLandmarks,
                             [&](const auto& row) { return row.second == landmark && row.first.matches(frame); });
}

bool passes(std::span<const Frame> frames, Landmark landmark) {
  return std::ranges::any_of(frames, [&](const Frame& frame) { return is_landmark(frame, landmark); });
}

std::string plain_module_name(std::string_view path) {
  constexpr std::string_view kWrappers[] = {"module", "_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_orig_mod",
                                            "_forward_module"};
  std::string name;
  while (!path.empty()) {
    const std::string_view part = take_until(path, '.');
    if (std::ranges::count(kWrappers, part) == 0) name.append(".").append(part);
  }
  return name == ".model" || name.starts_with(".model.") ? name.substr(1) : "model" + name;
}

}  // namespace gputrace
