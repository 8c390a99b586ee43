#include <algorithm>

#include "analyzers/rules/rule.hpp"
#include "analyzers/rules/shared/memory.hpp"

namespace gputrace::rules::idle_gpu {
namespace {

// Ignores processes that set their device mask too late: they ran on the wrong GPU, and more GPUs would not help.
bool ran_out_of_memory(const Analysis& analysis) {
  return std::ranges::any_of(analysis.own_incidents(), [&](const Failing& failing) {
    const Process& process = failing.process;
    const bool changed_mask_late = process.started && !process.mask_changes.empty() &&
                                   process.mask_changes.back().time_ns > process.started->time_ns;
    return !changed_mask_late && memory_shortage(analysis.job, failing);
  });
}

// The idle GPUs, except those on which the process ran out of memory.
std::vector<int> spare_ordinals(const Analysis& analysis, const Process& process) {
  std::vector<int> idle = idle_ordinals(analysis.job, process);
  for (const Incident& incident : process.incidents) {
    if (const auto shortage = memory_shortage(analysis.job, {process, incident})) std::erase(idle, shortage->ordinal);
  }
  return idle;
}

Findings check(const Analysis& analysis) {
  std::set<std::string_view> hosts;
  const Process* first = nullptr;
  for (const auto& process : analysis.job.processes) {
    if (process->used_devices == 0 || spare_ordinals(analysis, *process).empty()) continue;
    hosts.insert(process->host);
    if (first == nullptr) first = process.get();
  }
  if (first == nullptr) return {};
  const std::vector<int> idle = spare_ordinals(analysis, *first);
  const bool ran_out = ran_out_of_memory(analysis);
  Finding finding{
      .severity = ran_out ? Severity::kWarning : Severity::kNote,
      .category = Category::kConfig,
      .summary = fmt::format("{} {} visible and never used",
                             idle.size() == 1 ? gpu_name(*first, idle.front()) : "cuda:" + ranges(idle),
                             idle.size() == 1 ? "was" : "were"),
      .fix = ran_out ? fmt::format("memory ran out on another GPU, so put part of the work here; in PyTorch, with "
                                   ".to(\"cuda:{}\") on some layers and their inputs",
                                   idle.front())
                     : "nothing, if this is intended; a program uses only the GPUs that it places work on",
      .data = {{"host", first->host}, {"ordinals", idle}}};
  if (hosts.size() > 1)
    finding.summary += fmt::format(" on {}; {} have idle GPUs", first->host, counted(hosts.size(), "host"));
  return {finding};
}

}  // namespace

extern const Rule kRule{.name = "idle-gpu",
                        .meaning =
                            "A GPU was visible to the job, and none of its processes used it. This is a note, or a "
                            "warning if memory ran out on another.",
                        .example = "Two GPUs are visible, and all tensors go to \"cuda\", which is cuda:0.",
                        .fix = "Place work on it, or ask for fewer GPUs.",
                        .data = "host, ordinals",
                        .depth = Depth::kObservation,
                        .check = check};

}  // namespace gputrace::rules::idle_gpu
