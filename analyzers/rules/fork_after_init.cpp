#include "analyzers/rules/rule.hpp"

namespace gputrace::rules::fork_after_init {
namespace {

// A framework that notices the fork refuses from inside its own CUDA start-up, before any call.
bool tried_to_use_cuda(const Incident& incident) {
  if (incident.call != nullptr) return incident.call_returned(cuda_result::kNotInitialised);
  return incident.exception != nullptr && (incident.means(Meaning::kInCudaStart) || incident.means(Meaning::kForked));
}

Findings check(const Analysis& analysis) {
  Findings found;
  for (const Failing& failing : analysis.own_incidents()) {
    const auto& [process, incident] = failing;
    if (!process.forked_after_start || !tried_to_use_cuda(incident)) continue;
    const Process* parent = process.parent;
    const std::string started_at =
        parent != nullptr && parent->started ? analysis.where(*parent, parent->started->site) : "";
    found.push_back(about(
        failing,
        {.summary =
             fmt::format("CUDA cannot be used in this process: it was forked after its parent had started CUDA{}",
                         started_at.empty() ? "" : " at " + started_at),
         .evidence = {incident.call != nullptr ? outcome_of(process, *incident.call) : describe(*incident.exception)},
         .fix = "start workers with the \"spawn\" method, or fork before anything touches CUDA; keep data loader "
                "workers on the CPU",
         .data = {{"parent_pid", process.parent_pid},
                  {"initialised_at", started_at.empty() ? Fact::Value() : Fact::Value(started_at)}}}));
  }
  return found;
}

}  // namespace

extern const Rule kRule{.name = "fork-after-init",
                        .meaning =
                            "A child process tried to use CUDA, but was forked from a process that had "
                            "already started it. Forked workers that stay on the CPU are fine.",
                        .example = "A Dataset calls .cuda() in a DataLoader with num_workers > 0.",
                        .fix = "Use the spawn start method, or move to the GPU in the main process.",
                        .data = "parent_pid, initialised_at",
                        .depth = Depth::kSetUp,
                        .check = check};

}  // namespace gputrace::rules::fork_after_init
