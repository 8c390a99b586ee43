#include "tools/commands/summary.hpp"

#include "analyzers/compare/fleet.hpp"
#include "analyzers/describe/ranks.hpp"
#include "tools/report/json.hpp"
#include "tools/report/terminal.hpp"
#include "tools/report/text.hpp"

namespace gputrace {
namespace {

using Table = std::vector<std::vector<std::string>>;

struct SummedRun {  // NOLINT(bugprone-exception-escape): destroying a Json allocates.
  Json row;         // Null if the run could not be read.
  std::vector<Outing> outings;
  std::string reports;
  ExitStatus status = kClean;
};

Json cause_json(const Report& report, const Finding& cause) {
  return {{"attempt", report.selection.attempt},
          {"rule", cause.rule},
          {"severity", severity_name(cause.severity)},
          {"summary", cause.summary},
          {"fingerprint", cause.fingerprint},
          {"culprit_ranks", ranks_of(cause.culprit_processes())},
          {"location", cause.location ? location_json(*cause.place.process, cause.location, report.locator) : Json()}};
}

Json row_json(const Report& report, const Outing& outing) {
  std::set<std::string> hosts;
  for (const Machine& machine : outing.machines) hosts.insert(machine.host);
  const auto slurm_job = report.job->processes.front()->variable("SLURM_JOB_ID");
  const Finding* cause = report.first_problem();
  return {{"id", report.selection.run},
          {"slurm_job", or_null(slurm_job.value_or(""))},
          {"path", report.selection.sources.front().path},
          {"started", iso_time(report.selection.started_ns)},
          {"program", summarise_run(report).program},
          {"job", outing.job},
          {"world_size", report.job->rank_count() > 0 ? Json(report.job->rank_count()) : Json()},
          {"hosts", hosts},
          {"attempts", report.selection.attempts},
          {"ending", ending_name(report.ending)},
          {"step", or_null(report.job->step())},
          {"verdict", report.verdict_name()},
          {"action", action_name(cause != nullptr ? action_of(*cause) : Action::kNone)},
          {"cause", nullptr}};
}

// The row shows the last attempt. Failures of earlier attempts still count against their machines, and supply the cause
// if the last attempt has none.
SummedRun sum_up(const Run& run, const SummaryOptions& options) {
  SummedRun summed;
  Json cause;
  for (const int attempt : run.attempts()) {
    const Report report({.ignore = options.ignore,
                         .explains_restart = false,
                         .effort = options.with_reports ? Effort::kBySize : Effort::kGlance},
                        selection_of(run, attempt));
    Findings counted = report.findings;
    std::erase_if(counted, [](const Finding& finding) { return finding.suppressed; });
    summed.outings.push_back(outing_of(run.id, *report.job, report.ending, counted));
    summed.row = row_json(report, summed.outings.back());
    summed.status = report.exit_status(options.fail_on);
    if (const Finding* first = report.first_problem()) cause = cause_json(report, *first);
    const bool has_something_to_say =
        report.has_problems() || report.is_inconclusive() || report.ending != Ending::kSucceeded;
    if (options.with_reports && has_something_to_say) summed.reports += '\n' + render_text(report, false);
  }
  summed.row["cause"] = std::move(cause);
  return summed;
}

void add_fleet(const Fleet& fleet, Json& document) {
  Json &machines = document["failing_machines"], &jobs = document["failing_jobs"];
  for (const FailingMachine& one : fleet.machines) {
    machines.push_back({{"host", one.machine.host},
                        {"gpu_uuid", or_null(one.machine.gpu)},
                        {"evidence", one.is_proven ? "hardware" : "frequency"},
                        {"action", action_name(one.action)},
                        {"rules", one.rules},
                        {"failed_runs", one.failed_runs},
                        {"failed_jobs", one.failed_jobs},
                        {"runs", one.run_count}});
  }
  for (const FailingJob& one : fleet.jobs) {
    jobs.push_back({{"job", one.job},
                    {"rule", one.mishap.rule},
                    {"summary", one.mishap.summary},
                    {"fingerprint", one.mishap.fingerprint},
                    {"action", action_name(Action::kFixJob)},
                    {"failed_runs", one.failed_runs},
                    {"hosts", one.hosts},
                    {"runs", one.run_count}});
  }
}

std::string cause_text(const Json& row) {
  const Json& cause = row["cause"];
  if (cause.is_null()) return row["verdict"] == "inconclusive" ? "inconclusive" : "-";
  const std::string when =
      cause["attempt"] != row["attempts"].back() ? fmt::format("attempt {}: ", cause["attempt"].get<int>()) : "";
  return fmt::format("{}{}: {}", when, cause["rule"].get<std::string>(),
                     first_line(cause["summary"].get<std::string>(), 90));
}

std::string failures_text(const Json& entry) {
  return fmt::format("{} of {}", entry["failed_runs"].size(), counted(entry["runs"].get<size_t>(), "run"));
}

Table table_of_runs(const Json& rows) {
  std::map<std::string, std::set<std::string>> jobs_by_program;
  for (const Json& row : rows) jobs_by_program[row["program"]].insert(row["job"].get<std::string>());
  Table runs{{"run", "started", "program", "ranks", "on", "ending", "action", "cause"}};
  for (const Json& row : rows) {
    // Different people's programs are often all called train.py.
    const bool needs_path = jobs_by_program[row["program"]].size() > 1;
    const Json& hosts = row["hosts"];
    runs.push_back({row["id"], row["started"], row[needs_path ? "job" : "program"],
                    row["world_size"].is_null() ? "-" : row["world_size"].dump(),
                    hosts.size() == 1 ? hosts[0].get<std::string>() : counted(hosts.size(), "host"), row["ending"],
                    row["action"], cause_text(row)});
  }
  return runs;
}

std::string summary_text(const Json& document) {
  Table machines{{"host", "GPU", "failed", "under", "with", "action"}}, jobs{{"job", "failed", "on", "with"}};
  for (const Json& entry : document["failing_machines"]) {
    machines.push_back({entry["host"], entry["gpu_uuid"].is_null() ? "-" : entry["gpu_uuid"].get<std::string>(),
                        failures_text(entry), counted(entry["failed_jobs"].size(), "job"), join(entry["rules"]),
                        entry["evidence"] == "hardware" ? entry["action"].get<std::string>()
                                                        : "none yet: check it, since jobs fail here far more often"});
  }
  for (const Json& entry : document["failing_jobs"])
    jobs.push_back({entry["job"], failures_text(entry), counted(entry["hosts"].size(), "host"), entry["rule"]});

  std::string text = table_text(table_of_runs(document["runs"]), "");
  if (machines.size() > 1) text += "\nHosts and GPUs that fail:\n" + table_text(machines, "  ");
  if (jobs.size() > 1) text += "\nJobs that fail wherever they run:\n" + table_text(jobs, "  ");
  const auto failed = std::count_if(document["runs"].begin(), document["runs"].end(),
                                    [](const Json& row) { return row["action"] != "none"; });
  if (machines.size() == 1 && jobs.size() == 1 && failed > 1)
    text += "\nThese runs single out no host or GPU, and no job that fails wherever it runs.\n";
  for (const Json& problem : document["unreadable"])
    text += printable("left out: " + problem.get<std::string>()) + '\n';
  return text;
}

int summarise(const SummaryOptions& options) {
  Catalogue catalogue =
      find_traces(options.paths.empty() ? std::vector<std::string>{"."} : options.paths, Search::kEverywhere);
  std::ranges::reverse(catalogue.runs);
  std::vector<std::string> names;
  std::ranges::transform(catalogue.runs, std::back_inserter(names), &Run::id);
  std::vector<SummedRun> runs(names.size());
  std::vector<std::string> problems = read_in_parallel(
      "reading run", names, [&](size_t index) { runs[index] = sum_up(catalogue.runs[index], options); });
  std::erase_if(runs, [](const SummedRun& run) { return run.row.is_null(); });
  if (runs.empty()) throw InputError(problems.front());
  std::ranges::copy(catalogue.unreadable, std::back_inserter(problems));

  Json document = document_head();
  for (const char* list : {"runs", "failing_machines", "failing_jobs"}) document[list] = Json::array();
  document["unreadable"] = problems;
  std::vector<Outing> outings;
  std::string reports;
  for (SummedRun& run : runs) {
    document["runs"].push_back(std::move(run.row));
    std::ranges::move(run.outings, std::back_inserter(outings));
    reports += run.reports;
  }
  add_fleet(judge_fleet(outings), document);
  write_output(options.output, options.format == "json" ? json_text(document, 1) : summary_text(document) + reports);

  if (std::ranges::count(runs, kFindings, &SummedRun::status) != 0) return kFindings;
  const bool is_incomplete = !problems.empty() && options.fail_on != "never";
  return is_incomplete || std::ranges::count(runs, kInconclusive, &SummedRun::status) != 0 ? kInconclusive : kClean;
}

}  // namespace

int summary_command(const SummaryOptions& options) {
  require_known_rules(options.ignore);
  refuse_to_overwrite_trace(options.output);
  if (options.format == "html") throw InputError("a summary has no HTML form; write text, or JSON with --format json");
  if (options.format == "json" && options.with_reports) throw InputError("--reports adds text; it has no JSON form");
  try {
    return summarise(options);
  } catch (const InputError& error) {
    if (options.format == "json") write_output(options.output, render_json_error(error.what()));
    throw;
  }
}

}  // namespace gputrace
