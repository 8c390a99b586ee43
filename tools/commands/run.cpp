#include <spawn.h>
#include <sys/resource.h>
#include <sys/wait.h>

#include <csignal>
#include <thread>

#include "tools/check/framework_lookout.hpp"
#include "tools/check/this_machine.hpp"
#include "tools/commands/commands.hpp"
#include "tools/commands/preload.hpp"
#include "tools/report/terminal.hpp"
#include "tools/watch/hang_watcher.hpp"
#include "tracer/format/hash.hpp"
#include "tracer/writer/run_identity.hpp"
#include "tracer/writer/trace_file.hpp"

namespace gputrace {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;

// Started once for each rank by a launcher that gives no id, all must still arrive at the same one.
std::string choose_run_id() {
  if (const auto shared = shared_run_id(); !shared.empty()) return std::string(shared.view());
  const int owner = has_rank_variable() ? getppid() : getpid();
  wire::Identity machine{};
  identify_machine(machine);
  const uint64_t start = process_status(owner).value_or(ProcessStatus{}).start;
  return fmt::format("{}-{:06x}", owner, mix(hash_text(machine.host, hash_text(machine.boot_id)), start) & 0xffffff);
}

// What a preloaded parent would record: only it knows whether the child was killed, and by whom.
class ChildRecord {
 public:
  explicit ChildRecord(pid_t child) : child_(child) {
    started_ = writer_.start(TraceWriter::kSmallestSize);
    if (started_) identify_process(writer_.header().identity);
  }

  void note(wire::ChildAction action, int signal) {
    if (!started_) return;
    const PathText pattern = output_pattern(fs::current_path().string());
    if (!child_has_trace(pattern.view(), writer_.header().identity, child_)) return;
    writer_.define(wire::ChildEvent{{}, ticks(), child_, action, signal});
    writer_.update_clock();
    if (writer_.extent() == Extent::kNoFile) file_.create(writer_, Extent::kSmall, read_settings(), pattern.view());
  }

  void finish(int exit_code) {
    if (writer_.extent() == Extent::kNoFile) return;
    writer_.header().exit_code = exit_code;
    writer_.header().ending = wire::Ending::kExited;
    file_.finish(writer_, read_settings());
  }

 private:
  pid_t child_;
  std::string shim_ = shim_path();
  TraceFile file_{shim_};
  TraceWriter writer_;
  bool started_;
};

int supervise(pid_t child, const sigset_t& signals) {
  ChildRecord record(child);
  int status = 0;
  while (waitpid(child, &status, WNOHANG) == 0) {
    siginfo_t info{};
    const int signal = sigwaitinfo(&signals, &info);
    if (signal <= 0 || signal == SIGCHLD) continue;
    if (signal != SIGUSR1 && signal != SIGUSR2) record.note(wire::ChildAction::kSignalSent, signal);
    // The terminal signals the whole process group, so the child has that one already.
    if (info.si_code != SI_KERNEL) kill(child, signal);
  }
  if (WIFSIGNALED(status)) record.note(wire::ChildAction::kDiedOfSignal, WTERMSIG(status));
  record.finish(0);
  return status;
}

// The folder above the first placeholder holds all processes' traces.
fs::path trace_folder() {
  const std::string_view output = variable_text("GPUTRACE_OUTPUT");
  const fs::path fixed(slice(output, 0, output.find('%')));
  std::error_code error;
  // Asked only in doubt, since its file system may have stalled.
  const bool is_folder = !contains(output, "%") && !output.ends_with('/') && fs::is_directory(fixed, error);
  const fs::path folder = is_folder ? fixed : fixed.parent_path();
  return folder.empty() ? "." : folder;
}

bool is_first_to_report(const fs::path& folder, const std::string& run) {
  std::error_code error;
  for (fs::directory_iterator entry(folder, error), end; !error && entry != end; entry.increment(error)) {
    std::error_code ignored;
    const bool is_marker = entry->path().filename().string().starts_with(".gputrace-reported-");
    if (is_marker && fs::file_time_type::clock::now() - entry->last_write_time(ignored) > 1min)
      fs::remove(entry->path(), ignored);
  }
  const fs::path marker = folder / fmt::format(".gputrace-reported-{:016x}",
                                               hash_text(variable_text("TORCHELASTIC_RESTART_COUNT"), hash_text(run)));
  return static_cast<bool>(Descriptor(open(marker.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600)));
}

// Such a job is healthy, but on a machine with a GPU its owner would want to know.
bool note_cpu_only(const std::optional<CpuOnlyBuild>& build) {
  const char* mask = variable("CUDA_VISIBLE_DEVICES");
  const bool hides_gpus = mask != nullptr && (*mask == '\0' || *mask == '-');
  if (!build || !build->other_vendor.empty() || hides_gpus || targets_here().gpus.empty()) return false;
  const Finding finding = cpu_only_finding(*build);
  const std::string title = painted(fmt::format("note[{}]", finding.rule), Ink::kCyan, wants_colour(STDERR_FILENO));
  fputs(fmt::format("{}: {}; `gputrace check` gives the fix\n", title, finding.summary).c_str(), stderr);
  return true;
}

// With one `gputrace run` for each rank, the first whose command fails reports; if none does, rank 0's.
void report_if_wrong(const std::string& run, bool failed, const std::optional<CpuOnlyBuild>& cpu_only) {
  wire::Identity self{};
  identify_rank(self);
  const bool one_of_many = self.world_size > 1 && self.rank >= 0;
  const fs::path folder = trace_folder();
  if (one_of_many && (failed ? !is_first_to_report(folder, run) : self.rank != 0)) return;
  const ReportOptions options{.choice = {{folder}, run}};
  try {
    auto report = std::make_unique<Report>(options);
    for (int tries = 0; one_of_many && !failed && !report->job->all_ended && tries < 5; ++tries) {
      std::this_thread::sleep_for(200ms);
      report = std::make_unique<Report>(options);
    }
    if (!report->has_problems() || (one_of_many && !failed && !is_first_to_report(folder, run))) return;
    fputs(fmt::format("\n{}", render_text(*report, wants_colour(STDERR_FILENO))).c_str(), stderr);
  } catch (const InputError&) {
    if (!recording_disabled() && !note_cpu_only(cpu_only) && failed && !one_of_many)
      fputs("gputrace: the command left no trace: it made no CUDA or NCCL call\n", stderr);
  }
}

}  // namespace

int run_command(const RunOptions& options) {
  const std::vector<std::string>& command = options.command;
  if (command.empty()) throw InputError("give a command to run, as in: gputrace run python train.py");
  for (const auto& [name, value] : preload_variables()) setenv(name.c_str(), value.c_str(), 1);
  if (options.cupti) setenv("GPUTRACE_CUPTI", cupti_setting(true).c_str(), 1);
  const std::string run = choose_run_id();
  setenv("GPUTRACE_RUN_ID", run.c_str(), 1);

  sigset_t signals, before;
  sigemptyset(&signals);
  for (const int signal : {SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2}) sigaddset(&signals, signal);
  std::signal(SIGCHLD, SIG_DFL);
  sigprocmask(SIG_BLOCK, &signals, &before);
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  posix_spawnattr_setsigmask(&attributes, &before);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSIGMASK);
  std::vector<char*> arguments;
  arguments.reserve(command.size() + 1);
  for (const std::string& argument : command) arguments.push_back(const_cast<char*>(argument.c_str()));
  arguments.push_back(nullptr);
  pid_t child = 0;
  const int error = posix_spawnp(&child, arguments[0], nullptr, &attributes, arguments.data(), environ);
  posix_spawnattr_destroy(&attributes);
  if (error != 0) {
    fputs(fmt::format("gputrace: cannot run {}: {}\n", printable(command[0]), strerror(error)).c_str(), stderr);
    return error == ENOENT ? 127 : 126;
  }

  wire::Identity self{};
  identify_rank(self);
  HangWatcher watcher(
      {{{trace_folder()}, run}, child, options.hang_timeout_seconds, self.rank <= 0 || self.world_size < 2});
  FrameworkLookout lookout(child);
  const int status = supervise(child, signals);
  constexpr int kTimedOut = 124;  // As timeout(1) has it.
  if (watcher.finish()) return kTimedOut;
  report_if_wrong(run, status != 0, lookout.finish());
  if (WIFEXITED(status)) return WEXITSTATUS(status);
  // Die in the same way, but leave the core dump to the command.
  const rlimit no_core{0, 0};
  setrlimit(RLIMIT_CORE, &no_core);
  std::signal(WTERMSIG(status), SIG_DFL);
  sigemptyset(&signals);
  sigaddset(&signals, WTERMSIG(status));
  sigprocmask(SIG_UNBLOCK, &signals, nullptr);
  raise(WTERMSIG(status));
  return 128 + WTERMSIG(status);
}

}  // namespace gputrace
