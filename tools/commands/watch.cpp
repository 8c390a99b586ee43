#include <thread>

#include "tools/commands/commands.hpp"
#include "tools/report/other_runs.hpp"
#include "tools/report/terminal.hpp"
#include "tools/watch/live_job.hpp"
#include "tools/watch/screen.hpp"

namespace gputrace {

int watch_command(const WatchOptions& options) {
  const bool on_terminal = isatty(STDOUT_FILENO) != 0;
  ReadingPace pace(std::chrono::duration<double>{options.interval_seconds});
  Announcer announcer;
  RankTable table;
  bool is_first_reading = true;
  while (true) {
    const std::unique_ptr<Report> report = pace.read(options.choice);
    if (!report) throw InputError(pace.problem + "; `gputrace attach PID` looks at a job that has no trace");
    if (report->job->all_ended) return show_report(Report(ReportOptions{.choice = options.choice}));
    const Rows rows = table.rows(*report);
    if (on_terminal) {
      constexpr std::string_view kClearScreen = "\033[H\033[J";
      const Selection& selection = report->selection;
      const std::string others = selection.other_runs.empty() ? "" : printable(other_runs_text(selection)) + '\n';
      write_output("", std::string(kClearScreen) +
                           screen_text(others + Announcer().news(*report), rows, size_of_terminal(STDOUT_FILENO)));
    } else {
      if (std::exchange(is_first_reading, false)) mention_other_runs(report->selection);
      write_output("", table_text(rows, "") + announcer.news(*report) + '\n');
    }
    std::this_thread::sleep_for(pace.pause());
  }
}

}  // namespace gputrace
