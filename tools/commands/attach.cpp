#include <dlfcn.h>

#include <algorithm>
#include <deque>
#include <thread>

#include "analyzers/blame/assembly.hpp"
#include "analyzers/sources/trace.hpp"
#include "tools/attach/injection.hpp"
#include "tools/attach/snapshot.hpp"
#include "tools/commands/commands.hpp"
#include "tools/commands/preload.hpp"
#include "tools/report/json.hpp"
#include "tools/report/terminal.hpp"
#include "tracer/writer/run_identity.hpp"

namespace gputrace {
namespace {

using namespace std::chrono_literals;
using Snapshots = std::deque<Snapshot>;

std::vector<int> pids_of(const AttachOptions& options) {
  if (!options.pids.empty()) return options.pids;
  const std::string_view job = variable_text("SLURM_JOB_ID");
  if (job.empty()) throw InputError("give the pid of a launcher or of its workers, as in: gputrace attach 4242");
  std::vector<int> pids = processes_of_slurm_job(job);
  if (pids.empty()) throw InputError(fmt::format("no process of Slurm job {} on this host has CUDA loaded", job));
  return pids;
}

// One look cannot tell a wait from a call that is about to return, and an untraced process has no history.
void watch_untraced_waits(Snapshots& snapshots) {
  const auto is_undecided = [](const Snapshot& snapshot) {
    if (snapshot.target().has_whole_trace || snapshot.target().identity.rank < 0) return false;
    std::vector<std::unique_ptr<Process>> alone;
    alone.push_back(import_trace(snapshot.as_trace(""), ImportBudget::for_one_of(1)));
    const Job job = assemble_job(std::move(alone));
    int64_t still_ns = 0;
    for (const Wait& wait : job.processes.front()->waits) still_ns = std::max(still_ns, wait.seen_ns - wait.since_ns);
    return still_ns > 0 && still_ns < kLongWait;
  };
  do {
    std::this_thread::sleep_for(50ms);
    for (Snapshot& snapshot : snapshots) snapshot.look_for_progress();
  } while (std::any_of(snapshots.begin(), snapshots.end(), is_undecided));
}

std::string run_id_for(const wire::Identity& first) {
  const std::string_view given = field_text(first.run_id);
  return given.empty() ? fmt::format("{}-{:06x}", first.pid, first.nonce & 0xffffff) : std::string(given);
}

// Afterwards the workers have traces. One that has ended meanwhile is still found through the others'.
void inject(const AttachOptions& options, std::vector<Target>& workers) {
  record_by_injection(workers, shim_path(), run_id_for(workers.front().identity), cupti_setting(options.cupti),
                      options.duration_seconds > 0 ? std::optional(options.duration_seconds) : std::nullopt);
  std::erase_if(workers, [](const Target& worker) { return !worker.is_alive(); });
  if (workers.empty())
    throw InputError("the job ended while it was recorded; run gputrace-report in its working folder");
  for (Target& worker : workers) worker = Target(worker.pid);
}

// The traces of live workers bring in the rest of their run, dead ranks too.
Selection select_run(const Snapshots& snapshots) {
  Choice choice;
  for (const Snapshot& snapshot : snapshots) {
    if (!snapshot.target().trace_path.empty()) choice.paths.push_back(snapshot.target().trace_path);
  }
  if (!choice.paths.empty()) return select(choice);
  const wire::Identity& first = snapshots.front().target().identity;
  return {run_id_for(first), first.run_started_ns, first.attempt, {first.attempt}};
}

void add_snapshot(const Snapshot& snapshot, Selection& selection) {
  const Target& target = snapshot.target();
  if (target.trace_path.empty()) {
    const auto make = [&snapshot, run = selection.run](Tail) { return snapshot.as_trace(run); };
    selection.sources.push_back({.header = make({}).header, .make = make});
    return;
  }
  const auto own = std::find_if(selection.sources.begin(), selection.sources.end(), [&](const Source& source) {
    std::error_code error;
    return std::filesystem::equivalent(source.path, target.trace_path, error);
  });
  if (own == selection.sources.end())
    throw InputError(
        fmt::format("process {} is not of run {}; attach to one job at a time", target.pid, selection.run));
  own->make = [&snapshot, file = *own](Tail tail) {
    Trace trace = file.read(tail);
    snapshot.add_to(trace);
    return trace;
  };
}

int attach(const AttachOptions& options) {
  wire::Identity here{};
  identify_machine(here);
  identify_rank(here);
  // Under srun or mpirun no task sees the whole job: one on each node saves its part, for gputrace-report to merge.
  const bool per_node = options.pids.empty() && has_rank_variable() && here.world_size > 1;
  if (per_node && here.local_rank > 0) return kClean;

  std::vector<Target> workers = find_workers(pids_of(options));
  refuse_several_jobs(workers);
  if (options.inject) inject(options, workers);
  const Nvml nvml(dlsym);
  Snapshots snapshots;
  for (Target& worker : workers) snapshots.emplace_back(std::move(worker), nvml);
  if (std::all_of(snapshots.begin(), snapshots.end(), [](const Snapshot& snapshot) {
        return snapshot.target().trace_path.empty() && !snapshot.failure().empty();
      }))
    throw InputError(snapshots.front().failure());
  watch_untraced_waits(snapshots);
  Selection selection = select_run(snapshots);
  for (const Snapshot& snapshot : snapshots) add_snapshot(snapshot, selection);

  if (per_node || !options.save.empty()) {
    std::vector<Source> local;
    std::copy_if(selection.sources.begin(), selection.sources.end(), std::back_inserter(local),
                 [&](const Source& source) {
                   return !per_node || source.make || field_text(source.header.identity.host) == field_text(here.host);
                 });
    const std::string saved =
        write_pack(local, {.output = options.save.empty() ? "snapshots/" : options.save}, per_node);
    fputs(fmt::format("gputrace: saved {}; gputrace-report merges it with other nodes'\n", printable(saved)).c_str(),
          stderr);
  }
  return per_node ? kClean : show_report(Report(options.report, std::move(selection)));
}

}  // namespace

int attach_command(const AttachOptions& options) {
  refuse_to_overwrite_trace(options.report.output);
  try {
    return attach(options);
  } catch (const InputError& error) {
    if (options.report.format == "json") write_output(options.report.output, render_json_error(error.what()));
    throw;
  }
}

}  // namespace gputrace
