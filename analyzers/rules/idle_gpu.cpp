#include "analyzers/describe/memory.hpp"
#include "analyzers/rule.hpp"

namespace gputrace {
namespace {

void check(Diagnosis& diagnosis) {
  std::set<std::string_view> hosts;
  for (const auto& process : diagnosis.job.processes) {
    const std::vector<int> idle =
        process->used_devices != 0 ? idle_ordinals(diagnosis.job, *process) : std::vector<int>();
    if (idle.empty() || !hosts.insert(process->host()).second || hosts.size() > 1) continue;
    const bool ran_out = diagnosis.has_found("out-of-memory");
    diagnosis.report(
        {.severity = ran_out ? Severity::kWarning : Severity::kNote,
         .category = Category::kConfig,
         .summary = fmt::format("{} {} visible and never used",
                                idle.size() == 1 ? gpu_name(*process, idle.front()) : "cuda:" + ranges(idle),
                                idle.size() == 1 ? "was" : "were"),
         .fix = ran_out ? fmt::format("memory ran out on another GPU, so put part of the work here; in PyTorch, with "
                                      ".to(\"cuda:{}\") on some layers and their inputs",
                                      idle.front())
                        : "nothing, if this is intended; a program uses only the GPUs that it places work on",
         .data = {{"host", process->host()}, {"ordinals", idle}}});
  }
  if (hosts.size() > 1)
    diagnosis.findings.back().summary +=
        fmt::format(" on {}; {} have idle GPUs", std::get<std::string>(diagnosis.findings.back().data[0].value),
                    counted(hosts.size(), "host"));
}

}  // namespace

extern const Rule kIdleGpu{.name = "idle-gpu",
                           .meaning =
                               "A GPU was visible to the job, and none of its processes used it. This is a note, or a "
                               "warning if memory ran out on another.",
                           .example = "Two GPUs are visible, and all tensors go to \"cuda\", which is cuda:0.",
                           .fix = "Place work on it, or ask for fewer GPUs.",
                           .data = "host, ordinals",
                           .check = check};

}  // namespace gputrace
