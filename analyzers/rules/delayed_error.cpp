#include "analyzers/describe/suspects.hpp"
#include "analyzers/model/stream_order.hpp"
#include "analyzers/rule.hpp"

namespace gputrace {
namespace {

void report_left_over(Diagnosis& diagnosis, const OpenIncident& open) {
  const auto& [process, incident] = open;
  const Event& call = *incident.call;
  const std::string noticed = diagnosis.where(process, incident.noticed_at->site);
  diagnosis.report(open,
                   {.summary = fmt::format("the error at {} is left over from {}, which returned {} earlier", noticed,
                                           describe(process.trace, call), result_name(call)),
                    .evidence = {"the runtime keeps an error until somebody reads it; the work in between succeeded"},
                    .fix = "call cudaGetLastError() after a call that is allowed to fail, or fix that call",
                    .data = {{"result", call.result}, {"noticed_at", noticed}, {"suspects", std::vector<Facts>()}},
                    .place = {&process, call.site}},
                   call.device);
}

void report_sticky(Diagnosis& diagnosis, const OpenIncident& open) {
  const auto& [process, incident] = open;
  const Event& call = *incident.call;
  const std::vector<const Event*> suspects = suspect_launches(process, call);
  const std::string noticed = diagnosis.where(process, incident.site());
  const int ordinal = device_concerned(call);
  const bool single = suspects.size() == 1 && suspects.front()->kind == Kind::kLaunch;
  Finding finding{.confidence = proven_if(single), .data = {{"result", call.result}, {"noticed_at", noticed}}};
  finding.summary =
      fmt::format("{} on {} failed with {}",
                  single ? kernel_name(process.trace, suspects.front()->payload<wire::Launch>().kernel) : "a kernel",
                  gpu_name(process, ordinal), result_name(call));
  if (!single && !suspects.empty())
    finding.summary += fmt::format("; it is probably one of the {} since the last good synchronisation",
                                   counted(suspects.size(), "launch", "launches"));
  if (!suspects.empty()) finding.place = {&process, suspects.back()->site};
  finding.evidence = {
      fmt::format("it came to light in {} at {}, which only happened to ask", describe(process.trace, call), noticed)};
  list_suspects(diagnosis, process, suspects, finding);
  add_driver_log(process, incident.time_ns, finding);
  finding.fix =
      single
          ? "check that kernel's indices, sizes and pointers; compute-sanitizer finds the exact access"
          : "run with CUDA_LAUNCH_BLOCKING=1 to single out the kernel, then under compute-sanitizer to find the access";
  diagnosis.report(open, finding, ordinal);
}

void check(Diagnosis& diagnosis) {
  for (const OpenIncident& open : diagnosis.open_incidents()) {
    const Event* call = open.incident.call;
    if (call == nullptr || call->is_nccl() || call->result == cuda_result::kAssert) continue;
    if (cuda_result::is_sticky(call->result)) report_sticky(diagnosis, open);
    // A launch that failed, whenever that was noticed, has a cause that other rules can name.
    else if (open.incident.noticed_at != nullptr && call->kind != Kind::kLaunch)
      report_left_over(diagnosis, open);
  }
}

}  // namespace

extern const Rule kDelayedError{
    .name = "delayed-error",
    .meaning =
        "An error was reported on an innocent line. Either an earlier kernel faulted, which poisons every later call, "
        "or an earlier call failed and nobody cleared its error.",
    .example = "A kernel writes out of bounds, and \"illegal memory access\" appears at the next copy to the CPU.",
    .fix = "Look at the launches that the finding lists; CUDA_LAUNCH_BLOCKING=1 narrows them to one.",
    .data = "result, noticed_at, suspects: kernel, location, launches",
    .check = check};

}  // namespace gputrace
