#include "tests/accuracy/model/recording.hpp"

namespace accuracy {
namespace {

constexpr const char* kDistributed = "/env/lib/python3.12/site-packages/torch/distributed/distributed_c10d.py";

std::string function_of(const Message& message) {
  switch (message.kind) {
    case OperationKind::kReduceScatter:
      return "reduce_scatter_tensor";
    case OperationKind::kBroadcast:
      return "broadcast";
    case OperationKind::kAllGather:
      return "all_gather_into_tensor";
    case OperationKind::kSend:
      return "isend";
    case OperationKind::kReceive:
      return "irecv";
    default:
      return "all_reduce";
  }
}

}  // namespace

gputrace::Site Recording::site(const Step& step, const std::string& function) {
  const int line = lines.at(step.label);
  if (const auto known = frames.find({line, function}); known != frames.end()) return {.python = known->second};
  const uint32_t caller = function.empty() ? 0 : site(step).python;
  const auto id = static_cast<uint32_t>(frames.size() + 1);
  gputrace::Stacks& stacks = process.stacks;
  if (function.empty()) {
    stacks.add_python(id, caller, stacks.add_text(kScript), stacks.add_text("train"), line);
  } else {
    stacks.add_python(id, caller, stacks.add_text(kDistributed), stacks.add_text(function), 3000);
  }
  frames[{line, function}] = id;
  return {.python = id};
}

gputrace::Site Recording::site_of_call(const Step& step) {
  switch (step.action) {
    case Action::kCommunicate:
      return site(step, step.messages.size() > 1 ? "all_to_all_single" : function_of(step.messages[0]));
    case Action::kJoin:
      return site(step, "new_group");
    case Action::kSplit:
      return site(step, "split_group");
    case Action::kDestroy:
      return site(step, "destroy_process_group");
    case Action::kHostBarrier:
      return site(step, step.label == "gather object" ? "all_gather_object" : "barrier");
    default:
      return site(step);
  }
}

uint32_t Recording::kernel(const std::string& name) {
  const auto id = static_cast<uint32_t>(lines.at(name));
  process.kernels.try_emplace(id, gputrace::Kernel{.name = name});
  return id;
}

int Recording::thread_of(int worker) const {
  const std::vector<int>& siblings = plan.processes[plan.workers[worker].process].workers;
  return siblings.size() == 1 ? process.pid : process.pid + 1 + worker - siblings[0];
}

}  // namespace accuracy
