#include "tools/commands/check.hpp"

#include <algorithm>

#include "analyzers/check/target_names.hpp"
#include "tools/check/check_report.hpp"
#include "tools/check/python_environment.hpp"
#include "tools/check/this_machine.hpp"
#include "tools/report/report.hpp"
#include "tools/report/terminal.hpp"

namespace gputrace {
namespace {

Targets targets_of(const CheckOptions& options) {
  // A named GPU is in another machine, so this one's driver says nothing about it.
  Targets targets = options.gpus.empty() ? targets_here() : Targets{};
  if (!options.gpus.empty()) targets.gpus = gpus_named(join(options.gpus, ",", options.gpus.size()));
  if (!options.driver.empty()) targets.driver = driver_named(options.driver);
  return targets;
}

std::vector<Gap> gaps_of(const CheckReport& report) {
  std::vector<Gap> gaps;
  if (!report.found.unreadable.empty()) gaps.push_back({"unreadable", {}, join(report.found.unreadable, "; ", 3)});
  if (report.found.packages.empty() && report.found.cpu_only.empty()) {
    gaps.push_back({"no-device-code",
                    {},
                    "no compiled GPU code was found. If it comes from other libraries or another environment, check "
                    "those; code that is compiled at run time cannot be checked"});
  }
  for (const TargetGpu& gpu : report.targets.gpus) {
    if (gpu.sm == 53 || gpu.sm == 62 || gpu.sm == 72 || gpu.sm == 87) {
      gaps.push_back({"tegra",
                      {},
                      fmt::format("{} is a Tegra GPU, and code for desktop GPUs is not supported there; "
                                  "use builds made for that board",
                                  gpu.label())});
    }
  }
  for (Gap& gap : gaps) gap.is_decisive = true;
  return gaps;
}

CheckReport check(const CheckOptions& options) {
  require_known_rules(options.ignore);
  CheckReport report;
  report.targets = targets_of(options);
  report.paths = options.paths.empty() ? active_folders() : options.paths;
  report.subject = options.paths.empty() ? "the environment " + report.paths.front() : join(report.paths, ", ", 3);
  report.found = survey(report.paths);
  report.findings = assess(report.found.packages, report.found.cpu_only, report.targets);
  // Only a CPU-only build has the same answer for every GPU.
  if (report.targets.gpus.empty() && report.count(Severity::kError) == 0) {
    throw InputError(
        "this machine has no NVIDIA GPU, or no driver. Name the GPU that the job will get, as in --gpu A100, "
        "--gpu \"RTX 5090\" or --gpu sm_120");
  }
  report.suppress(options.ignore);
  report.gaps = gaps_of(report);
  return report;
}

// "--gpu RTX 5090", unquoted, leaves the number among the paths.
void refuse_split_name(const CheckOptions& options) {
  for (const std::string& path : options.paths) {
    if (!options.gpus.empty() && access(path.c_str(), F_OK) != 0 && path.find_first_of("/.") == std::string::npos) {
      throw InputError(fmt::format("there is no {0}; if it is part of the GPU's name, write --gpu \"{1} {0}\"", path,
                                   options.gpus.back()));
    }
  }
}

}  // namespace

int check_command(const CheckOptions& options) {
  if (options.format == "html")
    throw InputError(fmt::format("check has no HTML form; name a .txt or .json file in place of {}", options.output));
  refuse_to_overwrite_trace(options.output);
  for (const std::string& path : options.paths) {
    if (std::error_code error; std::filesystem::equivalent(path, options.output, error))
      throw InputError(fmt::format("{} is being checked; choose another name for the output", path));
  }
  try {
    refuse_split_name(options);
    const CheckReport report = check(options);
    write_output(options.output, options.format == "json" ? check_json(report)
                                 : options.format == "brief"
                                     ? check_brief(report)
                                     : check_text(report, options.output.empty() && wants_colour(STDOUT_FILENO)));
    return report.exit_status(options.fail_on);
  } catch (const InputError& error) {
    if (options.format == "json") write_output(options.output, render_json_error(error.what()));
    throw;
  }
}

}  // namespace gputrace
