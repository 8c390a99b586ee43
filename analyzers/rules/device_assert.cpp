#include <algorithm>

#include "analyzers/rules/rule.hpp"
#include "analyzers/rules/shared/gpu_events.hpp"
#include "analyzers/rules/shared/suspects.hpp"

namespace gputrace::rules::device_assert {
namespace {

Findings check(const Analysis& analysis) {
  Findings found;
  for (const Failing& failing : analysis.own_incidents()) {
    const auto& [process, incident] = failing;
    if (!incident.call_returned(cuda_result::kAssert)) continue;
    const std::vector<const Call*> suspects = suspect_launches(process, *incident.call);
    std::vector<const Call*> likely;
    std::copy_if(suspects.begin(), suspects.end(), std::back_inserter(likely),
                 [&, &owner = process](const Call* launch) {
                   return owner.kernel(launch->as<Call::Launch>().kernel).meanings.has(Meaning::kChecksInput);
                 });
    const Call* first = !likely.empty() ? likely.front() : !suspects.empty() ? suspects.back() : nullptr;
    const int ordinal = incident.call->work_device;
    Finding finding{.confidence = proven_if(suspects.size() == 1),
                    .summary = fmt::format("an assertion failed in a kernel on {}", gpu_name(process, ordinal))};
    if (first != nullptr) {
      const std::string name =
          first->kind == CallKind::kLaunch ? kernel_name(process, first->as<Call::Launch>().kernel) : "a CUDA graph";
      finding.summary += fmt::format("{} {}", suspects.size() == 1 ? ":" : ", probably", name);
      finding.place = {&process, first->site};
    }
    finding.evidence = {
        fmt::format("it came to light only later, at {}; the kernel printed the failed condition to stderr",
                    analysis.where(process, incident.site()))};
    if (suspects.size() > 1)
      finding.evidence.push_back(
          fmt::format("{} had not been seen to finish by then", counted(suspects.size(), "launch", "launches")));
    list_suspects(analysis, process, likely.size() > 1 ? likely : suspects, finding);
    add_driver_log(process, incident.time_ns, finding);
    finding.fix =
        fmt::format("check the values that go in: labels below the number of classes, indices within the table{}",
                    suspects.size() == 1 ? "" : "; CUDA_LAUNCH_BLOCKING=1 proves which kernel it is");
    add_circumstances_of_fault(analysis, failing, finding);
    found.push_back(about(failing, finding, ordinal));
  }
  return found;
}

}  // namespace

extern const Rule kRule{
    .name = "device-assert",
    .meaning =
        "An assertion failed inside a kernel. Kernels run behind the program, so the error appears at some later, "
        "innocent line. The finding lists the launches since the last good synchronisation, and points at the first "
        "that checks indices or labels.",
    .example = "A label equals the number of classes in cross_entropy, and the error appears at loss.item().",
    .fix = "Check indices and labels against their ranges.",
    .data = "xids, suspects: kernel, location, launches, in_graph",
    .depth = Depth::kEarlierWork,
    .needs_history = false,
    .check = check};

}  // namespace gputrace::rules::device_assert
