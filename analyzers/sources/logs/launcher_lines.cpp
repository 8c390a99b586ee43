// How launchers and schedulers say that workers have ended.
#include <csignal>

#include "analyzers/knowledge/printed_names.hpp"
#include "analyzers/sources/logs/heard_line.hpp"
#include "tracer/format/text.hpp"
#include "tracer/reader/limits.hpp"

namespace gputrace {
namespace {

constexpr size_t kLongestName = 200;

WorkerEnd& add_end(const HeardLine& line, WorkerEnd end) {
  end.at = line.said();
  const size_t bytes = end.at.text.size() + end.host.size();
  return keep_latest(line.logs, line.stream.ends, std::move(end), limits::kRanks, bytes);
}

// Python gives a signal as a negative status.
void set_status(const Match& match, WorkerEnd& end) {
  const int code = match.small_number("code", 0);
  if (code > 0) end.exit_code = code;
  end.signal = code < 0 ? -code : match.small_number("signal", signal_named(match.text("signal")));
  end.signal = std::clamp(end.signal, 0, SIGRTMAX);
}

int rank_in(const Match& match, std::string_view name) {
  const int rank = match.small_number(name);
  return rank >= 0 && rank < limits::kRanks ? rank : -1;
}

// torchrun reports one failure for each attempt.
void read_worker_end(const HeardLine& line, const Match& match) {
  Stream& stream = line.stream;
  WorkerEnd end{.rank = rank_in(match, "rank"),
                .local_rank = rank_in(match, "local"),
                .pid = match.small_number("pid", 0),
                .host = std::string(slice(match.text("host"), 0, kLongestName))};
  set_status(match, end);
  stream.has_launcher |= end.host.empty();
  // Several nodes may report failures in one file. A second failure means a restart only if the job made progress after
  // the first.
  const bool is_again = end.local_rank >= 0 && std::ranges::any_of(stream.ends, [&](const WorkerEnd& earlier) {
                          return earlier.at.line == stream.failed_at_line && earlier.at.output_after().progress != 0;
                        });
  if (is_again) stream.attempt_line = stream.failed_at_line + 1;
  if (end.local_rank >= 0) stream.failed_at_line = line.number;
  add_end(line, std::move(end));
}

// "task 4", or "tasks 0-2,5".
bool read_tasks(const HeardLine& line, const Match& match) {
  const std::string_view how = match.text("how");
  WorkerEnd end{.host = std::string(slice(match.text("host"), 0, kLongestName)),
                .signal = signal_named(how),
                .is_of_task = true,
                .met_memory_killer = how.starts_with("Out Of Memory")};
  if (const auto exit = find_wording("exit code {#code}", how)) set_status(*exit, end);
  if (end.met_memory_killer) end.signal = SIGKILL;
  if (end.signal == 0 && !end.exit_code) return false;
  // One such line may stand for a whole job.
  constexpr int kMostTasks = 1024;
  int added = 0;
  for (std::string_view tasks = match.text("tasks"); !tasks.empty();) {
    std::string_view range = take_until(tasks, ',');
    const int first = parse_integer(take_until(range, '-')).value_or(-1);
    const int last = std::min(parse_integer(range).value_or(first), limits::kRanks - 1);
    for (end.rank = first; end.rank >= 0 && end.rank <= last && added < kMostTasks; ++end.rank, ++added)
      add_end(line, end);
  }
  return true;
}

bool read_summary_line(const HeardLine& line, const Match& match) {
  Stream& stream = line.stream;
  const std::string_view before = slice(line.parts.text, 0, match.start);
  if (match.kind == LogLine::kSummaryTitle) {
    if (!before.ends_with(".py") || contains(before, " ")) return false;
    stream.program = slice(before, 0, kLongestName);
  } else if (match.kind == LogLine::kSummaryHost) {
    stream.host = slice(match.text("host"), 0, std::min(match.text("host").find(' '), kLongestName));
  } else if (match.kind == LogLine::kSummaryRank) {
    add_end(line, {.rank = rank_in(match, "rank"), .local_rank = rank_in(match, "local"), .host = stream.host});
    stream.has_launcher = true;
  } else if (!stream.ends.empty() && stream.ends.back().pid == 0 && !stream.ends.back().is_of_task) {
    WorkerEnd& end = stream.ends.back();
    end.at = line.said();
    end.pid = match.small_number("pid", 0);
    set_status(match, end);
  }
  return true;
}

}  // namespace

bool read_launcher_line(const HeardLine& line, const Match& match) {
  switch (match.kind) {
    case LogLine::kWorkerEnded:
      read_worker_end(line, match);
      return true;
    case LogLine::kWorkerStopped:
      add_end(line, {.pid = match.small_number("pid", 0), .was_stopped = true});
      line.stream.has_launcher = true;
      return true;
    case LogLine::kCrash:
      if (signal_named(match.text("signal")) == 0) return false;
      line.voice().crash = WorkerEnd{.at = line.said(), .signal = signal_named(match.text("signal"))};
      return true;
    case LogLine::kLauncherStarted:
      line.stream.has_launcher = true;
      return true;
    case LogLine::kRestart:
      line.stream.attempt_line = line.stream.failed_at_line = line.number;
      return true;
    case LogLine::kSuccess:
      line.stream.has_succeeded = true;
      return true;
    case LogLine::kSummaryTitle:
    case LogLine::kSummaryHost:
    case LogLine::kSummaryRank:
    case LogLine::kSummaryExit:
      return read_summary_line(line, match);
    case LogLine::kMemoryKill:
      line.logs.memory_kill = line.said();
      return true;
    case LogLine::kLauncherStopped:
    case LogLine::kCancelled:
      // Prefer a line with "DUE TO", since only that says why the job was cancelled.
      if (!line.logs.stop || (contains(match.text("why"), "DUE") && !contains(line.logs.stop->text, "DUE")))
        line.logs.stop = line.said();
      return true;
    case LogLine::kTasksEnded:
      return read_tasks(line, match);
    case LogLine::kKernelAssertion:
      if (!contains(line.parts.text, "thread: [")) return false;
      if (!line.logs.assertion) line.logs.assertion = line.said();
      return true;
    default:
      return false;
  }
}

}  // namespace gputrace
