#include "analyzers/rule.hpp"

namespace gputrace {
namespace {

// A framework that notices the fork refuses from inside its own CUDA start-up, before any call.
bool tried_to_use_cuda(const Process& process, const Incident& incident) {
  if (incident.call != nullptr) return incident.call_returned(cuda_result::kNotInitialised);
  if (incident.exception == nullptr) return false;
  const std::vector<Frame> frames = python_frames(process.trace, incident.exception->head.site.python);
  return (!frames.empty() && is_installed(frames.front().file) && contains(frames.front().file, "/cuda/")) ||
         mentions(incident.message(), {"forked", "initialization error"});
}

void check(Diagnosis& diagnosis) {
  for (const OpenIncident& open : diagnosis.open_incidents()) {
    const auto& [process, incident] = open;
    if (!process.trace.has(wire::kForkedAfterInit) || !tried_to_use_cuda(process, incident)) continue;
    const Process* parent = process.parent;
    const std::string started_at =
        parent != nullptr && parent->started ? diagnosis.where(*parent, parent->started->site) : "";
    diagnosis.report(
        open,
        {.summary =
             fmt::format("CUDA cannot be used in this process: it was forked after its parent had started CUDA{}",
                         started_at.empty() ? "" : " at " + started_at),
         .evidence = {incident.call != nullptr ? fmt::format("{} returned {}", describe(process.trace, *incident.call),
                                                             result_name(*incident.call))
                                               : describe(*incident.exception)},
         .fix = "start workers with the \"spawn\" method, or fork before anything touches CUDA; keep data loader "
                "workers on the CPU",
         .data = {{"parent_pid", process.identity().parent_pid},
                  {"initialised_at", started_at.empty() ? Fact::Value() : Fact::Value(started_at)}}});
  }
}

}  // namespace

extern const Rule kForkAfterInit{.name = "fork-after-init",
                                 .meaning =
                                     "A child process tried to use CUDA, but was forked from a process that had "
                                     "already started it. Forked workers that stay on the CPU are fine.",
                                 .example = "A Dataset calls .cuda() in a DataLoader with num_workers > 0.",
                                 .fix = "Use the spawn start method, or move to the GPU in the main process.",
                                 .data = "parent_pid, initialised_at",
                                 .check = check};

}  // namespace gputrace
