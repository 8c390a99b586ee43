// A diagnosed run, and the forms that it is shown in.
#pragma once

#include "analyzers/diagnose.hpp"
#include "tools/report/selection.hpp"
#include "tools/report/source_locator.hpp"

namespace gputrace {

enum ExitStatus { kClean = 0, kFindings = 1, kToolFailed = 2, kInconclusive = 3 };

struct ReportOptions {
  Choice choice;
  std::string format = "text";
  std::string output;
  std::string fail_on = "error";
  std::vector<std::string> ignore;
  std::vector<std::string> user_code;
  bool list = false;
  bool full_stacks = false;
};

struct Report {
  // Throws InputError.
  explicit Report(const ReportOptions& options) : Report(options, select(options.choice)) {}
  Report(const ReportOptions& options, Selection chosen);

  size_t count(Severity severity) const;
  bool has_problems() const { return count(Severity::kError) + count(Severity::kWarning) != 0; }
  bool is_inconclusive() const;
  ExitStatus exit_status() const;

  ReportOptions options;
  Selection selection;
  std::unique_ptr<Job> job;
  mutable SourceLocator locator;
  std::vector<Finding> findings;
  std::vector<Gap> gaps;
};

std::string_view severity_name(Severity severity);
// "train.py"
std::string program_of(const Trace& trace);

std::string render_text(const Report& report, bool colour);
std::string render_brief(const Report& report);
std::string render_json(const Report& report);
std::string render_json_error(std::string_view message);

}  // namespace gputrace
