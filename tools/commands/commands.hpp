// The commands. Each returns its exit status, and throws InputError if it cannot do its job.
#pragma once

#include "tools/report/report.hpp"

namespace gputrace {

int report_command(const ReportOptions& options);

// Writes the report as its options ask, and returns its exit status.
int show_report(const Report& report);

struct AttachOptions {
  std::vector<int> pids;
  std::string save;
  bool inject = false;
  bool cupti = false;
  double duration_seconds = 0;  // Zero records until Ctrl-C.
  ReportOptions report;
};
int attach_command(const AttachOptions& options);

struct WatchOptions {
  Choice choice;
  double interval_seconds = 1;
};
int watch_command(const WatchOptions& options);

struct RunOptions {
  std::vector<std::string> command;
  double hang_timeout_seconds = 0;  // For this and the next, zero never ends the job.
  double stall_timeout_seconds = 0;
  bool cupti = false;
};
int run_command(const RunOptions& options);

struct DumpOptions {
  Choice choice;
  std::string format = "text";
  std::vector<int> ranks;
  std::vector<int> devices;
  std::vector<std::string> kinds;
  std::string kernel;
};
int dump_command(const DumpOptions& options);

int devices_command(const std::string& format);

struct ExplainOptions {
  std::string rule;
  bool as_markdown = false;
};
int explain_command(const ExplainOptions& options);

struct PackOptions {
  Choice choice;
  std::string output;
  bool redact = false;
  bool all_runs = false;
  bool removes = false;
  std::string slurm_output;
};
int pack_command(const PackOptions& options);
// Returns the file's name and what it holds, in words. With `per_node`, the name has this host's in it.
std::string write_pack(const std::vector<Source>& sources, const PackOptions& options, bool per_node);

}  // namespace gputrace
