#include <sys/wait.h>

#include "tools/check/framework_lookout.hpp"
#include "tools/commands/commands.hpp"
#include "tools/commands/preload.hpp"
#include "tools/report/terminal.hpp"
#include "tools/run/departure.hpp"
#include "tools/run/job_start.hpp"
#include "tools/run/last_report.hpp"
#include "tools/run/supervisor.hpp"
#include "tools/watch/hang_watcher.hpp"

namespace gputrace {
namespace {

using namespace std::chrono_literals;

constexpr int kTimedOut = W_EXITCODE(124, 0);  // As timeout(1) has it.
constexpr auto kReportGrace = 3s;

bool has_traces(const Choice& choice) try { return !select(choice).sources.empty(); } catch (const InputError&) {
  return false;
}

// Returns the run's id.
std::string prepare_environment(const RunOptions& options) {
  for (const auto& [name, value] : preload_variables()) setenv(name.c_str(), value.c_str(), 1);
  setenv("ASAN_OPTIONS", address_sanitizer_options().c_str(), 1);
  if (options.cupti) setenv("GPUTRACE_CUPTI", cupti_setting(true).c_str(), 1);
  std::string run(choose_run_id().view());
  setenv("GPUTRACE_RUN_ID", run.c_str(), 1);
  return run;
}

// Watches the job to its end, and reports. Returns the wait status to leave with.
int accompany(ProcessId job, const RunOptions& options, const std::string& run, SignalRelay& relay, Tether& tether,
              const GpuListener& listener) {
  wire::Identity self{};
  identify_rank(self);
  identify_machine(self);
  const std::filesystem::path folder = trace_folder();
  const Choice choice{{folder}, run};
  // Each node's log gets the report once, since the node that has rank 0 may see no hang at all.
  const auto should_report = [&] { return !is_one_of_many(self) || is_first_to_report(folder, run + self.host); };
  ChildRecord record(job.pid, shim_path());
  SightingKeeper sightings(job);
  HostWatcher host(listener, record, sightings);
  HangWatcher watcher({.choice = choice,
                       .child = job,
                       .hang_timeout_seconds = options.hang_timeout_seconds,
                       .stall_timeout_seconds = options.stall_timeout_seconds,
                       .announces = self.rank <= 0 || self.world_size < 2,
                       .should_report = should_report},
                      record, sightings, host);
  FrameworkLookout lookout(job.pid);
  const int status = Supervisor(job.pid, watcher.has_timeout(), {relay, tether, record, sightings}).await_end();

  // After a timeout, the watcher may still have workers to end.
  const Interruptible interruptible = watcher.has_ended_job()
                                          ? Interruptible(kTimedOut, HangWatcher::kGrace + kReportGrace)
                                          : Interruptible(status, kReportGrace);
  watcher.finish();
  sightings.finish();
  if (status != 0 && !watcher.has_ended_job()) host.look_closely();
  host.finish();
  if (record.is_unsaved() && has_traces(choice)) record.save();
  record.finish();
  if (watcher.has_ended_job()) return kTimedOut;
  const std::optional<CpuOnlyBuild> cpu_only = lookout.finish();
  std::vector<std::string> words = options.command;
  if (lookout.saw_ray()) words.emplace_back("ray");
  report_if_wrong(run, words, status != 0, cpu_only);
  return status;
}

}  // namespace

int run_command(const RunOptions& options) {
  const std::vector<std::string>& command = options.command;
  if (command.empty()) throw InputError("give a command to run, as in: gputrace run python train.py");
  fill_closed_standard_streams();
  const std::string run = prepare_environment(options);

  Tether& tether = Tether::create();
  Witness in_group(Witness::Place::kInGroup, command, tether);
  Witness apart(Witness::Place::kApart, command, tether);
  const GpuListener listener;
  JobStart start(command);
  SignalRelay relay(start.process(), in_group, apart, tether);
  if (const int error = start.release(); error != 0) {
    fputs(fmt::format("gputrace: cannot run {}: {}\n", printable(command[0]), strerror(error)).c_str(), stderr);
    return error == ENOENT ? 127 : 126;
  }
  return leave_like(accompany(start.process(), options, run, relay, tether, listener));
}

}  // namespace gputrace
