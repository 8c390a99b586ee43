// gputrace and gputrace-report: the command line.
#include <CLI/CLI.hpp>

#include <filesystem>
#include "tools/cli/completion.hpp"
#include "tools/cli/examples.hpp"
#include "tools/commands/check.hpp"
#include "tools/commands/commands.hpp"
#include "tools/commands/export.hpp"
#include "tools/commands/kernel.hpp"
#include "tools/commands/preload.hpp"
#include "tools/commands/profile.hpp"
#include "tools/commands/summary.hpp"
#include "tools/report/terminal.hpp"

namespace gputrace {
namespace {

void add_choice(CLI::App& command, Choice& choice) {
  command.add_option("PATH", choice.paths,
                     "Trace files, folders or packs (default: trace.bin, or else GPUTRACE_OUTPUT)");
  command.add_option("--run", choice.run, "This run, not the latest")->type_name("ID");
  command
      .add_option_function<int>(
          "--attempt", [&](int number) { choice.attempt = number; }, "This attempt of a restarted job, not the latest")
      ->type_name("N");
}

// An option that may be repeated or list values with commas, and that leaves PATH alone.
template <class T>
CLI::Option* add_list(CLI::App& command, const char* name, std::vector<T>& values, const char* description) {
  return command.add_option(name, values, description)->allow_extra_args(false)->delimiter(',');
}

std::string format_for_file(const std::string& path) {
  const std::string extension = CLI::detail::to_lower(std::filesystem::path(path).extension());
  if (extension == ".html" || extension == ".htm") return "html";
  return extension == ".json" ? "json" : "text";
}

template <class Options>
void add_outcome(CLI::App& command, Options& options) {
  const auto set_output = [&](const std::string& path) {
    options.output = path == "-" ? "" : path;
    if (command.count("--format") == 0) options.format = format_for_file(path);
  };
  command
      .add_option_function<std::string>("-o,--output", set_output, "Write to a file; .html and .json choose the format")
      ->type_name("FILE");
  command.add_option("--fail-on", options.fail_on, "What gives exit status 1 (default: error)")
      ->check(CLI::IsMember({"error", "warning", "never"}));
  add_list(command, "--ignore", options.ignore, "Suppress a rule's findings")->type_name("RULE");
  command.footer("Exit status: 0 nothing found, 1 findings, 2 the tool could not do its job, 3 inconclusive.");
}

void add_presentation(CLI::App& command, ReportOptions& options) {
  command.add_option("--format", options.format, "brief is five lines for a chat; html is one page with pictures")
      ->check(CLI::IsMember({"text", "brief", "json", "html"}));
  add_outcome(command, options);
  add_list(command, "--user-code", options.user_code, "Count this installed code as your own")->type_name("PATH");
  command.add_flag("--stack", options.full_stacks, "Show each finding's whole Python and native stack");
}

// The options outlive this call, in the command's callback.
template <class Options>
Options& run_with(CLI::App& command, int (*run)(const Options&), int& status) {
  const auto options = std::make_shared<Options>();
  command.callback([options, run, &status] { status = run(*options); });
  return *options;
}

void add_report(CLI::App& command, int& status) {
  ReportOptions& options = run_with(command, report_command, status);
  add_choice(command, options.choice);
  add_presentation(command, options);
  command.add_flag_callback(
      "--all-calls", [&] { options.effort = Effort::kWhole; }, "Read all of each trace, however large the job");
  command.add_flag("--list", options.list, "List the runs that are here");
}

// Takes the job's command out of `arguments`: it starts after our options, and keeps its own.
void add_run(CLI::App& app, std::vector<std::string>& arguments, int& status) {
  CLI::App& command =
      *app.add_subcommand("run", "Run a command under the shim, and report if anything is wrong: run [--] CMD...");
  RunOptions& options = run_with(command, run_command, status);
  command
      .add_option("--hang-timeout", options.hang_timeout_seconds,
                  "Report and end the job once a thread has waited this long in NCCL")
      ->type_name("SECONDS")
      ->check(CLI::Range(1.0, 1e9));
  command
      .add_option("--stall-timeout", options.stall_timeout_seconds,
                  "Report and end the job once it has made no progress of any kind for this long")
      ->type_name("SECONDS")
      ->check(CLI::Range(1.0, 1e9));
  command.add_flag("--cupti", options.cupti, "Also record when kernels really ran; this costs more");
  if (arguments.empty() || arguments[0] != "run") return;
  auto word = arguments.begin() + 1;
  while (word != arguments.end() && word->starts_with('-') && *word != "--") {
    const bool takes_next = *word == "--hang-timeout" || *word == "--stall-timeout";
    ++word;
    if (takes_next && word != arguments.end()) ++word;
  }
  options.command.assign(word != arguments.end() && *word == "--" ? word + 1 : word, arguments.end());
  arguments.erase(word, arguments.end());
}

void add_attach(CLI::App& app, int& status) {
  CLI::App& command = *app.add_subcommand("attach", "Diagnose running processes, traced or not");
  AttachOptions& options = run_with(command, attach_command, status);
  command.add_option("PID", options.pids, "A launcher or its workers (default under Slurm: the job's processes)");
  command.add_option("--save", options.save, "Also write a pack, to merge with other nodes'; %h is the host")
      ->type_name("PATH");
  CLI::Option* inject = command.add_flag("--inject", options.inject, "Load the shim into the job and record its calls");
  command.add_option("--duration", options.duration_seconds, "How long to record (default: until Ctrl-C)")
      ->type_name("SECONDS")
      ->check(CLI::Range(0.001, 1e9))
      ->needs(inject);
  command.add_flag("--cupti", options.cupti, "Also record calls that cannot be redirected, and when kernels ran")
      ->needs(inject);
  add_presentation(command, options.report);
}

void add_watch(CLI::App& app, int& status) {
  CLI::App& command = *app.add_subcommand("watch", "Show each rank of a traced job live, and announce a hang");
  WatchOptions& options = run_with(command, watch_command, status);
  add_choice(command, options.choice);
  command.add_option("--interval", options.interval_seconds, "Between readings (default: 1)")
      ->type_name("SECONDS")
      ->check(CLI::Range(0.1, 3600.0));
}

void add_profile(CLI::App& command, int (*run)(const ProfileOptions&), int& status) {
  ProfileOptions& options = run_with(command, run, status);
  add_choice(command, options.choice);
  command.add_option("--format", options.format)->check(CLI::IsMember({"text", "json"}));
  command
      .add_option_function<int>(
          "--rank", [&](int rank) { options.rank = rank; }, "Show this rank")
      ->type_name("N");
  add_list(command, "--user-code", options.user_code, "Count this installed code as your own")->type_name("PATH");
}

void add_steps(CLI::App& app, int& status) {
  add_profile(*app.add_subcommand("steps", "Show step times, and where they went, by rank and line"), steps_command,
              status);
}

void add_memory(CLI::App& app, int& status) {
  add_profile(*app.add_subcommand("memory", "Show who holds each GPU's memory, by process, library and line"),
              memory_command, status);
}

void add_diff(CLI::App& app, int& status) {
  CLI::App& command = *app.add_subcommand("diff", "Show what differs between a good run and a bad one");
  DiffOptions& options = run_with(command, diff_command, status);
  command.add_option("GOOD", options.good, "A trace, folder or pack, or the id of a run in this folder")->required();
  command.add_option("BAD", options.bad, "The same, of the other run")->required();
  command.add_option("--format", options.format)->check(CLI::IsMember({"text", "json"}));
  add_list(command, "--user-code", options.user_code, "Count this installed code as your own")->type_name("PATH");
  command.footer("Exit status: 0 no difference that matters, 1 differences, 2 the tool could not do its job.");
}

void add_summary(CLI::App& app, int& status) {
  CLI::App& command = *app.add_subcommand("summary", "Show many runs, and the hosts, GPUs and jobs that keep failing");
  SummaryOptions& options = run_with(command, summary_command, status);
  command.add_option("FOLDER", options.paths, "Traces and packs, up to eight levels down (default: this folder)");
  command.add_option("--format", options.format)->check(CLI::IsMember({"text", "json"}));
  command.add_flag("--reports", options.with_reports, "Add the report of each run that did not go well");
  add_outcome(command, options);
  command.get_option("--output")->description("Write to a file; .json chooses the format");
}

void add_check(CLI::App& app, int& status) {
  CLI::App& command = *app.add_subcommand("check", "Say whether packages hold code for a GPU, without running them");
  CheckOptions& options = run_with(command, check_command, status);
  command.add_option("PATH", options.paths,
                     "Libraries, executables, wheels or folders (default: the active Python environment)");
  add_list(command, "--gpu", options.gpus, "Models or compute capabilities (default: this machine's GPUs)")
      ->type_name("GPU");
  command.add_option("--driver", options.driver, "As nvidia-smi shows it: 550.54.15, or its CUDA version, 12.4")
      ->type_name("VERSION");
  command.add_option("--format", options.format, "brief is five lines for a chat")
      ->check(CLI::IsMember({"text", "brief", "json"}));
  add_outcome(command, options);
}

void add_dump(CLI::App& app, int& status) {
  CLI::App& command = *app.add_subcommand("dump", "Print the recorded events");
  DumpOptions& options = run_with(command, dump_command, status);
  add_choice(command, options.choice);
  command.add_option("--format", options.format, "json and jsonl both give JSON Lines")
      ->check(CLI::IsMember({"text", "json", "jsonl"}));
  add_list(command, "--rank", options.ranks, "Only these ranks");
  add_list(command, "--device", options.devices, "Only these ordinals");
  add_list(command, "--kind", options.kinds, "Only these kinds, such as launch or collective");
  command.add_option("--kernel", options.kernel, "Only kernels whose name contains this");
}

void add_export(CLI::App& app, int& status) {
  CLI::App& command = *app.add_subcommand("export", "Write a timeline that Perfetto opens");
  ExportOptions& options = run_with(command, export_command, status);
  add_choice(command, options.choice);
  command.add_option("-o,--output", options.output, "- is stdout (default: timeline.json)")->type_name("FILE");
  add_list(command, "--rank", options.ranks, "Only these ranks");
  command.add_option("--last", options.last_seconds, "Only the end of the job")
      ->type_name("SECONDS")
      ->check(CLI::Range(1e-6, 1e9));
}

void add_pack(CLI::App& app, int& status) {
  CLI::App& command = *app.add_subcommand("pack", "Reduce a run, or under srun or mpirun each node, to one small file");
  PackOptions& options = run_with(command, pack_command, status);
  add_choice(command, options.choice);
  command.add_option("-o,--output", options.output, "A file or folder; %h is the host (default: trace.pack)")
      ->type_name("PATH");
  command.add_flag("--redact", options.redact, "Leave out messages, source lines and folder names");
  command.add_flag("--all", options.all_runs, "Every run that is there, not just one")->excludes("--run", "--attempt");
  command.add_flag("--remove", options.removes, "Then delete the packed traces of processes that have ended");
  command
      .add_option("--slurm-output", options.slurm_output, "The job's output file, which tells when Slurm stopped it")
      ->type_name("FILE");
}

void add_devices(CLI::App& app, int& status) {
  CLI::App& command = *app.add_subcommand("devices", "Show which GPU each CUDA ordinal is in this environment");
  command.add_option("--format", run_with(command, devices_command, status))->check(CLI::IsMember({"text", "json"}));
}

void add_explain(CLI::App& app, int& status) {
  CLI::App& command = *app.add_subcommand("explain", "Say what a rule means, or list the rules");
  ExplainOptions& options = run_with(command, explain_command, status);
  command.add_option("RULE", options.rule);
  command.add_flag("--markdown", options.as_markdown, "All rules, as a manual page");
}

void add_kernel(CLI::App& app, int& status) {
  CLI::App& command = *app.add_subcommand("kernel", "Record notebooks")
                           ->require_subcommand(1)
                           ->add_subcommand("install", "Install a recorded Jupyter kernel, with the %gputrace magic");
  KernelOptions& options = run_with(command, kernel_install_command, status);
  command.add_option("--python", options.python, "Its interpreter (default: the active environment's)")
      ->type_name("FILE");
  command.add_option("--name", options.name, "Its folder's name (default: gputrace)");
  command.add_option("--display-name", options.display_name, "Its name in Jupyter's menu");
  command.add_option("--prefix", options.prefix, "Install under PATH/share/jupyter, not for this user alone")
      ->type_name("PATH");
}

void add_completion(CLI::App& app, int& status) {
  CLI::App& command = *app.add_subcommand("completion", "Print a shell's completion script");
  const auto print = +[](const std::string& shell) { return write_output("", completion_script(shell)), int{kClean}; };
  command.add_option("SHELL", run_with(command, print, status))
      ->required()
      ->check(CLI::IsMember({"bash", "zsh", "fish"}));
}

void add_examples(CLI::App& command) {
  for (CLI::App* inner : command.get_subcommands([](CLI::App*) { return true; })) add_examples(*inner);
  const std::string name = command.get_name() == "gputrace-report" ? "report" : command.get_name();
  std::vector<std::vector<std::string>> rows;
  for (const Example& example : kExamples) {
    if (example.command == name) rows.push_back({std::string(example.line), fmt::format("# {}", example.meaning)});
  }
  if (rows.empty()) return;
  std::string footer = "Examples:\n" + table_text(rows, "  ");
  if (command.get_footer().empty()) footer.pop_back();
  command.footer(command.get_footer().empty() ? footer : footer + '\n' + command.get_footer());
}

// CLI11 would only say that a subcommand is required.
void refuse_unknown_command(const CLI::App& app, const std::string& word) {
  std::vector<std::string> names;
  for (const CLI::App* command : app.get_subcommands([](const CLI::App*) { return true; }))
    names.push_back(command->get_name());
  if (word.starts_with('-') || std::find(names.begin(), names.end(), word) != names.end()) return;
  throw InputError(word.ends_with(".bin") || word.ends_with(".pack")
                       ? fmt::format("to diagnose a trace, write: gputrace report {}", word)
                       : fmt::format("there is no command `{0}`; the commands are {1}. To record a program, write: "
                                     "gputrace run {0} ...",
                                     word, join(names)));
}

void add_commands(CLI::App& app, std::vector<std::string>& arguments, int& status) {
  app.require_subcommand(1);
  app.add_flag_callback(
      "--preload-path",
      [] {
        print_preload_path();
        throw CLI::Success();
      },
      "Print the shim's path, for LD_PRELOAD");
  add_run(app, arguments, status);
  add_report(*app.add_subcommand("report", "Diagnose a job from its traces, logs or dumps (also: gputrace-report)"),
             status);
  for (const auto add : {add_attach, add_watch, add_steps, add_memory, add_diff, add_summary, add_check, add_dump,
                         add_export, add_pack, add_devices, add_explain, add_kernel, add_completion})
    add(app, status);
}

int parse_and_run(std::vector<std::string> arguments, bool report_only) {
  CLI::App app("Finds out why a GPU job failed, hangs or uses the wrong card.",
               report_only ? "gputrace-report" : "gputrace");
  app.set_version_flag("--version", "gputrace " GPUTRACE_VERSION);
  int status = kClean;
  if (report_only)
    add_report(app, status);
  else
    add_commands(app, arguments, status);
  add_examples(app);
  if (!arguments.empty() && arguments[0] == kCompletionRequest)
    return write_output("", complete(app, std::span(arguments).subspan(1))), kClean;
  if (!report_only) {
    if (arguments.empty()) return write_output("", app.help()), kToolFailed;
    if (arguments[0] == "help") {
      arguments.erase(arguments.begin());
      arguments.emplace_back("--help");
    }
    refuse_unknown_command(app, arguments[0]);
  }
  try {
    app.parse(std::vector<std::string>(arguments.rbegin(), arguments.rend()));
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? kClean : kToolFailed;
  }
  return status;
}

}  // namespace
}  // namespace gputrace

int main(int count, char** arguments) {
  try {
    return gputrace::parse_and_run({arguments + 1, arguments + count},
                                   gputrace::base_name(arguments[0]) == "gputrace-report");
  } catch (const std::exception& error) {
    fprintf(stderr, "gputrace: %s\n", gputrace::printable(error.what()).c_str());
    return gputrace::kToolFailed;
  }
}
