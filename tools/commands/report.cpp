#include <algorithm>
#include <filesystem>

#include "analyzers/sources/trace_view.hpp"
#include "tools/commands/commands.hpp"
#include "tools/html/html.hpp"
#include "tools/report/inputs.hpp"
#include "tools/report/json.hpp"
#include "tools/report/terminal.hpp"

namespace gputrace {
namespace {

// A launcher may call CUDA too, but has no rank.
bool is_less_a_worker(const Source& one, const Source& other) {
  const auto signs = [](const wire::Header& header) {
    return std::pair((header.flags & wire::kUsedGpu) != 0, header.identity.rank >= 0);
  };
  return signs(one.header) < signs(other.header);
}

std::string list_runs(const ReportOptions& options) {
  if (options.format == "html") throw InputError("--list has no HTML form; write text, or JSON with --format json");
  std::vector<std::vector<std::string>> rows{{"run", "started", "program", "processes", "attempts"}};
  Json runs = Json::array();
  for (const Run& run : catalogue_of(options.choice).runs) {
    const std::string program = program_of(
        TraceView(std::max_element(run.sources.begin(), run.sources.end(), is_less_a_worker)->read()).process);
    rows.push_back({run.id, friendly_time(run.started_ns), program, fmt::format("{}", run.sources.size()),
                    ranges(run.attempts())});
    runs.push_back({{"id", run.id},
                    {"started", iso_time(run.started_ns)},
                    {"program", program},
                    {"processes", run.sources.size()},
                    {"attempts", run.attempts()}});
  }
  return options.format == "json" ? json_text({{"runs", runs}}, 1) : table_text(rows, "");
}

std::string rendered(const Report& report) {
  const ReportOptions& options = report.options;
  if (options.format == "json") return render_json(report);
  if (options.format == "html") return render_html(report);
  if (options.format == "brief") return render_brief(report);
  return render_text(report, options.output.empty() && wants_colour(STDOUT_FILENO));
}

}  // namespace

int show_report(const Report& report) {
  const ReportOptions& options = report.options;
  // A page is no use on a terminal.
  const bool needs_file = options.format == "html" && options.output.empty() && isatty(STDOUT_FILENO) != 0;
  if (needs_file)
    throw InputError("an HTML report goes in a file; add --output report.html, and open that in a browser");
  write_output(options.output, rendered(report));
  return report.exit_status(options.fail_on);
}

int report_command(const ReportOptions& options) {
  refuse_to_overwrite_trace(options.output);
  for (const std::string& path : options.choice.paths) {
    if (std::error_code error; std::filesystem::equivalent(path, options.output, error))
      throw InputError(fmt::format("{} is one of the inputs; choose another name for the output", path));
  }
  try {
    if (options.list) return write_output(options.output, list_runs(options)), kClean;
    return show_report(Report(options, select_with_logs(options.choice)));
  } catch (const InputError& error) {
    if (options.format == "json") write_output(options.output, render_json_error(error.what()));
    throw;
  }
}

}  // namespace gputrace
