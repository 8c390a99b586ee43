#include "analyzers/rules/rule.hpp"
#include "analyzers/rules/shared/gpu_events.hpp"
#include "analyzers/rules/shared/suspects.hpp"

namespace gputrace::rules::delayed_error {
namespace {

Finding left_over(const Analysis& analysis, const Failing& failing) {
  const auto& [process, incident] = failing;
  const Call& call = *incident.call;
  const std::string noticed = analysis.where(process, incident.noticed_at->site);
  return about(failing,
               {.summary = fmt::format("the error at {} is left over from {}, which returned {} earlier", noticed,
                                       describe(process, call), result_name(call)),
                .evidence = {"the runtime keeps an error until somebody reads it; the work in between succeeded"},
                .fix = call.site.python != 0
                           ? "avoid that earlier failure, even though the program gets past it; if it is in an "
                             "extension, that must clear its error with cudaGetLastError()"
                           : "call cudaGetLastError() after a call that is allowed to fail, or fix that call",
                .data = {{"result", call.result}, {"noticed_at", noticed}, {"suspects", std::vector<Facts>()}},
                .place = {&process, call.site}},
               call.device);
}

Finding fault_of_kernel(const Analysis& analysis, const Failing& failing) {
  const auto& [process, incident] = failing;
  const Call& call = *incident.call;
  const std::vector<const Call*> suspects = suspect_launches(process, call);
  const std::string noticed = analysis.where(process, incident.site());
  const int ordinal = call.work_device;
  const bool single = suspects.size() == 1 && suspects.front()->kind == CallKind::kLaunch;
  Finding finding{.confidence = proven_if(single), .data = {{"result", call.result}, {"noticed_at", noticed}}};
  finding.summary = fmt::format("{} on {} failed with {}",
                                single ? kernel_name(process, suspects.front()->as<Call::Launch>().kernel) : "a kernel",
                                gpu_name(process, ordinal), result_name(call));
  if (!single && !suspects.empty())
    finding.summary += fmt::format("; it is probably one of the {} since the last good synchronisation",
                                   counted(suspects.size(), "launch", "launches"));
  if (!suspects.empty()) finding.place = {&process, suspects.back()->site};
  finding.evidence = {
      fmt::format("it came to light in {} at {}, which only happened to ask", describe(process, call), noticed)};
  list_suspects(analysis, process, suspects, finding);
  add_driver_log(process, incident.time_ns, finding);
  finding.fix =
      single
          ? "check that kernel's indices, sizes and pointers; compute-sanitizer finds the exact access"
          : "run with CUDA_LAUNCH_BLOCKING=1 to single out the kernel, then under compute-sanitizer to find the access";
  if (call.result == cuda_result::kContained)
    finding.evidence.emplace_back("a bad access to another GPU's memory over NVLink gives this error");
  if (call.result == cuda_result::kTensorMemoryLeak)
    finding.fix = "make the kernel free all of its tensor memory before it ends";
  add_circumstances_of_fault(analysis, failing, finding);
  return about(failing, finding, ordinal);
}

Findings check(const Analysis& analysis) {
  Findings found;
  for (const Failing& failing : analysis.own_incidents()) {
    const Call* call = failing.incident.call;
    if (call == nullptr || call->is_nccl() || call->result == cuda_result::kAssert) continue;
    // These two come from outside the program's kernels.
    if (call->result == cuda_result::kMpsClientTerminated || call->result == cuda_result::kExternalDevice) continue;
    if (cuda_result::is_sticky(call->result)) found.push_back(fault_of_kernel(analysis, failing));
    // Failed launches are left to other rules, which can name their cause however late they were noticed.
    else if (failing.incident.noticed_at != nullptr && call->kind != CallKind::kLaunch)
      found.push_back(left_over(analysis, failing));
  }
  return found;
}

}  // namespace

extern const Rule kRule{
    .name = "delayed-error",
    .meaning =
        "An error was reported on an innocent line. Either an earlier kernel faulted, which poisons every later call, "
        "or an earlier call failed and nobody cleared its error. Xids of the application's kind go with the suspects, "
        "and an Xid 31's address is placed among the allocations. An error that failing hardware or another MPS client "
        "can give as well is only probable.",
    .example = "A kernel writes out of bounds, and \"illegal memory access\" appears at the next copy to the CPU.",
    .fix = "Look at the launches that the finding lists; CUDA_LAUNCH_BLOCKING=1 narrows them to one.",
    .data = "result, noticed_at, xids, fault_address, suspects: kernel, location, launches, in_graph",
    .depth = Depth::kEarlierWork,
    .may_be_the_machines = true,
    .check = check};

}  // namespace gputrace::rules::delayed_error
