#include "analyzers/rules/shared/unstarted_ranks.hpp"

#include <algorithm>

namespace gputrace {
namespace {

int number_in(const Process& process, std::string_view variable) {
  return parse_integer(process.variable(variable).value_or("")).value_or(0);
}

struct Shortfall {
  std::string what;
  std::string fix;
};

std::optional<Shortfall> shortfall_of(const Job& job, const Process& process) {
  // MPI starts its own ranks, inside a batch script too.
  if (!process.variable("SLURM_JOB_ID") || process.variable("OMPI_COMM_WORLD_SIZE") || process.variable("PMI_SIZE"))
    return std::nullopt;
  const int tasks = number_in(process, "SLURM_NTASKS"), nodes = number_in(process, "SLURM_JOB_NUM_NODES");
  const bool has_own_launcher = process.is_launcher || process.variable("LOCAL_WORLD_SIZE").has_value();
  const auto traced = static_cast<int>(job.worlds.empty() ? 1 : job.worlds.front().by_rank.size());
  const int wanted = job.worlds.empty() ? 0 : job.worlds.front().size;
  if (!process.variable("SLURM_STEP_ID")) {
    const bool lacks_nodes = nodes > 1 && job.hosts.size() == 1,
               lacks_tasks = tasks > 1 && traced == 1 && !has_own_launcher;
    if (!lacks_nodes && !lacks_tasks) return std::nullopt;
    return Shortfall{
        fmt::format("Slurm was asked for {}, but the batch script started this one without srun",
                    lacks_tasks ? counted(tasks, "task") : counted(nodes, "node")),
        "put `srun` in front of the command in the batch script; the script itself runs only once, on the first node"};
  }
  const int started = number_in(process, "SLURM_STEP_NUM_TASKS");
  if (has_own_launcher || started == 0 || started >= wanted || traced > started) return std::nullopt;
  return Shortfall{
      fmt::format("the job expects {}, but srun started {}", counted(wanted, "rank"), counted(started, "task")),
      "make srun's --ntasks, or --ntasks-per-node times the nodes, equal to the number of ranks"};
}

}  // namespace

std::optional<Finding> unstarted_ranks(const Analysis& analysis) {
  const Job& job = analysis.job;
  // If an incomplete communicator was created successfully, its other ranks did start, and only lack traces.
  const bool has_met = std::ranges::any_of(job.communicators, [](const Communicator& communicator) {
    return communicator.members.front()->created_ns != 0 && !communicator.complete();
  });
  if (has_met || !job.has_traces() || (!job.worlds.empty() && std::ranges::all_of(job.worlds, &World::complete)))
    return std::nullopt;
  std::optional<Finding> finding;
  for (const auto& process : job.processes) {
    const Incident* timeout = process->incident_of(Incident::Kind::kTimeout);
    const int64_t waited_ns = analysis.waits.any_wait_ns(*process);
    const auto is_for_ranks = [](const Wait& wait) {
      return wait.kind == WaitKind::kHost || wait.kind == WaitKind::kCreation;
    };
    const auto wait = std::ranges::find_if(process->waits, is_for_ranks);
    if (timeout == nullptr && (waited_ns < kLongWait || wait == process->waits.end())) continue;
    const std::optional<Shortfall> shortfall = shortfall_of(job, *process);
    if (!shortfall) continue;
    if (!finding) {
      finding = {.severity = timeout != nullptr || job.was_timed_out() ? Severity::kError : Severity::kWarning,
                 .confidence = Confidence::kProbable,
                 .category = Category::kConfig,
                 .summary = fmt::format("the other ranks were probably never started: {}", shortfall->what),
                 .fix = shortfall->fix,
                 .place = {process.get(), timeout != nullptr ? timeout->site() : wait->site}};
      if (timeout != nullptr && timeout->failure() != nullptr) finding->evidence = {describe(*timeout->failure())};
    }
    finding->explains.standstills.push_back(process.get());
    if (timeout != nullptr) finding->explains.incidents.push_back(timeout);
  }
  return finding;
}

}  // namespace gputrace
