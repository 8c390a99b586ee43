#include <sys/ioctl.h>

#include <thread>

#include "tools/commands/commands.hpp"
#include "tools/report/terminal.hpp"
#include "tools/watch/live_job.hpp"

namespace gputrace {
namespace {

// Redraws the screen from the top. What does not fit is cut from the table, never from the news.
std::string screen(std::string_view table, std::string_view news) {
  winsize size{};
  const int height = ioctl(STDOUT_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_row != 0 ? size.ws_row : 24;
  std::string text = fmt::format("\033[H\033[J{}", news);
  for (auto room = std::max<ptrdiff_t>(height - 2 - 2 * std::count(news.begin(), news.end(), '\n'), 2);
       room > 0 && !table.empty(); --room)
    text += fmt::format("{}\n", take_until(table, '\n'));
  return table.empty() ? text : text + fmt::format("and {} more\n", std::count(table.begin(), table.end(), '\n'));
}

}  // namespace

int watch_command(const WatchOptions& options) {
  const bool on_terminal = isatty(STDOUT_FILENO) != 0;
  ReadingPace pace(std::chrono::duration<double>{options.interval_seconds});
  Announcer announcer;
  RankTable table;
  while (true) {
    const std::unique_ptr<Report> report = pace.read(options.choice);
    if (!report) throw InputError(pace.problem + "; `gputrace attach PID` looks at a job that has no trace");
    if (report->job->all_ended) return show_report(*report);
    const std::string rows = table.render(*report);
    write_output("", on_terminal ? screen(rows, Announcer().news(*report)) : rows + announcer.news(*report) + '\n');
    std::this_thread::sleep_for(pace.pause());
  }
}

}  // namespace gputrace
