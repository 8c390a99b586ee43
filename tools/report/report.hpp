// A diagnosed run, and the forms that it is shown in.
#pragma once

#include "analyzers/diagnose.hpp"
#include "tools/report/reading.hpp"
#include "tools/report/source_locator.hpp"
#include "tools/report/verdict.hpp"

namespace gputrace {

struct ReportOptions {
  Choice choice;
  std::string format = "text";
  std::string output;
  std::string fail_on = "error";
  std::vector<std::string> ignore;
  std::vector<std::string> user_code;
  bool list = false;
  bool full_stacks = false;
  bool explains_restart = true;  // That takes a diagnosis of the attempt before.
  Effort effort = Effort::kBySize;
  SightingCache* sightings = nullptr;  // For one who follows a live job.
};

// How the attempt before this one ended.
struct Restart {
  int attempt;
  Ending ending;
  std::string rule;  // Of its first error or warning, as are the next two. Empty if it had none.
  std::string summary;
  std::vector<int> culprit_ranks;
};

struct Report : Verdict {
  // Throws InputError.
  explicit Report(const ReportOptions& options) : Report(options, select(options.choice)) {}
  Report(const ReportOptions& options, Selection chosen);

  ReportOptions options;
  Selection selection;
  std::unique_ptr<Job> job;
  mutable SourceLocator locator;
  std::optional<WaitGraph> waits;
  Ending ending = Ending::kUnknown;
  std::optional<Restart> restart;
};

std::string_view ending_name(Ending ending);
// "train.py"
std::string program_of(const Process& process);

std::string render_text(const Report& report, bool colour);
std::string render_brief(const Report& report);
std::string render_json(const Report& report);
std::string render_json_error(std::string_view message);

}  // namespace gputrace
