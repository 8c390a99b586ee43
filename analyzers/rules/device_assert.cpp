#include <algorithm>

#include "analyzers/describe/suspects.hpp"
#include "analyzers/model/stream_order.hpp"
#include "analyzers/rule.hpp"

namespace gputrace {
namespace {

// Most assertions in frameworks' kernels check an index or a probability that came from the data.
bool checks_its_input(const Process& process, const Event* launch) {
  const auto kernel = launch->kind == Kind::kLaunch
                          ? process.trace.find<wire::Kernel>(launch->payload<wire::Launch>().kernel)
                          : std::nullopt;
  return kernel &&
         mentions(kernel->tail,
                  {"loss", "index", "embedding", "gather", "scatter", "cross_entropy", "multinomial", "assert"}) &&
         !contains(kernel->tail, "with_index");
}

void check(Diagnosis& diagnosis) {
  for (const OpenIncident& open : diagnosis.open_incidents()) {
    const auto& [process, incident] = open;
    if (!incident.call_returned(cuda_result::kAssert)) continue;
    const std::vector<const Event*> suspects = suspect_launches(process, *incident.call);
    std::vector<const Event*> likely;
    std::copy_if(suspects.begin(), suspects.end(), std::back_inserter(likely),
                 [&, &owner = process](const Event* launch) { return checks_its_input(owner, launch); });
    const Event* first = !likely.empty() ? likely.front() : !suspects.empty() ? suspects.back() : nullptr;
    const int ordinal = device_concerned(*incident.call);
    Finding finding{.confidence = proven_if(suspects.size() == 1),
                    .summary = fmt::format("an assertion failed in a kernel on {}", gpu_name(process, ordinal))};
    if (first != nullptr) {
      const std::string name = first->kind == Kind::kLaunch
                                   ? kernel_name(process.trace, first->payload<wire::Launch>().kernel)
                                   : "a CUDA graph";
      finding.summary += fmt::format("{} {}", suspects.size() == 1 ? ":" : ", probably", name);
      finding.place = {&process, first->site};
    }
    finding.evidence = {
        fmt::format("it came to light only later, at {}; the kernel printed the failed condition to stderr",
                    diagnosis.where(process, incident.site()))};
    if (suspects.size() > 1)
      finding.evidence.push_back(
          fmt::format("{} had not been seen to finish by then", counted(suspects.size(), "launch", "launches")));
    list_suspects(diagnosis, process, likely.size() > 1 ? likely : suspects, finding);
    add_driver_log(process, incident.time_ns, finding);
    finding.fix =
        fmt::format("check the values that go in: labels below the number of classes, indices within the table{}",
                    suspects.size() == 1 ? "" : "; CUDA_LAUNCH_BLOCKING=1 proves which kernel it is");
    diagnosis.report(open, finding, ordinal);
  }
}

}  // namespace

extern const Rule kDeviceAssert{
    .name = "device-assert",
    .meaning =
        "An assertion failed inside a kernel. Kernels run behind the program, so the error appears at some later, "
        "innocent line. The finding lists the launches since the last good synchronisation, and points at the first "
        "that checks indices or labels.",
    .example = "A label equals the number of classes in cross_entropy, and the error appears at loss.item().",
    .fix = "Check indices and labels against their ranges.",
    .data = "suspects: kernel, location, launches",
    .check = check};

}  // namespace gputrace
