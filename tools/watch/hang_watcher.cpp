#include "tools/watch/hang_watcher.hpp"

#include <algorithm>
#include <csignal>

#include "tools/attach/target.hpp"
#include "tools/report/terminal.hpp"
#include "tools/watch/live_job.hpp"

namespace gputrace {
namespace {

using namespace std::chrono_literals;

// False if it was told to stop.
bool sleep_for(const std::stop_token& stop, std::chrono::duration<double> time) {
  std::mutex mutex;
  std::unique_lock lock(mutex);
  std::condition_variable_any().wait_for(lock, stop, std::chrono::ceil<std::chrono::milliseconds>(time),
                                         [] { return false; });
  return !stop.stop_requested();
}

}  // namespace

HangWatcher::HangWatcher(Settings settings) : settings_(std::move(settings)) {
  if (settings_.announces || settings_.timeout_seconds > 0)
    thread_ = std::jthread([this](const std::stop_token& stop) { watch(stop); });
}

bool HangWatcher::finish() {
  thread_.request_stop();
  if (thread_.joinable()) thread_.join();
  // A launcher's own traceback has pushed the report off the screen by now.
  fputs(cause_.c_str(), stderr);
  return ended_job_;
}

void HangWatcher::watch(const std::stop_token& stop) {
  // A closed stderr must not end gputrace, and with it the passing on of signals.
  sigset_t all;
  sigfillset(&all);
  pthread_sigmask(SIG_BLOCK, &all, nullptr);
  ReadingPace pace(2s);
  Announcer announcer;
  while (sleep_for(stop, pace.pause())) {
    const std::unique_ptr<Report> report = pace.read(settings_.choice);
    const int64_t hang_ns = report ? hang_duration_ns(*report) : 0;
    // A job that fails without hanging gets its report when it ends.
    if (report && settings_.announces && (hang_ns >= kSecond || !report->has_problems()))
      fputs(announcer.news(*report).c_str(), stderr);
    if (settings_.timeout_seconds <= 0 || static_cast<double>(hang_ns) / kSecond < settings_.timeout_seconds) continue;
    if (settings_.announces) {
      fputs(fmt::format("\n{}", render_text(*report, wants_colour(STDERR_FILENO))).c_str(), stderr);
      cause_ = cause_of_hang(*report);
    }
    fputs(fmt::format("gputrace: ending the job, which has waited {} (--hang-timeout)\n", duration(hang_ns)).c_str(),
          stderr);
    return end_job(stop);
  }
}

// The launcher gets the chance to end its workers. Those that outlive it, or the grace period, are killed.
void HangWatcher::end_job(const std::stop_token& stop) {
  std::vector<int> pids = descendants_of(settings_.child);
  pids.push_back(settings_.child);
  std::map<int, uint64_t> starts;
  for (const int pid : pids) {
    if (const auto status = process_status(pid)) starts[pid] = status->start;
  }
  const auto signal_all = [&](int signal) {
    std::erase_if(starts, [](const auto& entry) {
      const auto status = process_status(entry.first);
      return !status || status->start != entry.second || status->state == 'Z';
    });
    for (const auto& [pid, start] : starts) kill(pid, signal);
  };
  ended_job_ = true;
  const auto deadline = std::chrono::steady_clock::now() + 10s;
  kill(getpid(), SIGTERM);
  if (!sleep_for(stop, 10s)) signal_all(SIGTERM);
  for (; !starts.empty() && std::chrono::steady_clock::now() < deadline; signal_all(0))
    std::this_thread::sleep_for(50ms);
  signal_all(SIGKILL);
}

}  // namespace gputrace
