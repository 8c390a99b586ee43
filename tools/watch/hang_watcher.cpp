#include "tools/watch/hang_watcher.hpp"

#include <algorithm>
#include <csignal>

#include "tools/report/terminal.hpp"
#include "tools/watch/background.hpp"
#include "tools/watch/live_job.hpp"

namespace gputrace {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

bool has_reached(int64_t duration_ns, double timeout_seconds) {
  return static_cast<double>(duration_ns) / kSecond >= timeout_seconds;
}

std::unique_ptr<Report> full_report(const Choice& choice) try {
  return std::make_unique<Report>(ReportOptions{.choice = choice, .explains_restart = false});
} catch (const std::exception&) {
  return nullptr;
}

}  // namespace

HangWatcher::HangWatcher(Settings settings, ChildRecord& record, SightingKeeper& sightings, HostWatcher& host)
    : settings_(std::move(settings)), record_(record), sightings_(sightings), host_(host) {
  if (settings_.announces || has_timeout())
    thread_ = std::jthread([this](const std::stop_token& stop) { watch(stop); });
}

void HangWatcher::finish() {
  thread_.request_stop();
  if (thread_.joinable()) thread_.join();
  // A launcher's own traceback has pushed the report off the screen by now.
  fputs(cause_.c_str(), stderr);
}

void HangWatcher::watch(const std::stop_token& stop) {
  ReadingPace pace(1s);
  Announcer announcer;
  for (auto slept = Clock::now(); sleep_for(stop, pace.pause()); slept = Clock::now()) {
    // Suspended along with the job, by Ctrl-Z or a scheduler. Its open waits look old until it has run again.
    if (Clock::now() - slept > pace.pause() + 10s) continue;
    const std::unique_ptr<Report> report = pace.read(settings_.choice);
    if (!report) continue;
    // A job that fails without hanging gets its report when it ends.
    if (settings_.announces && (hang_duration_ns(*report) >= kSecond || report->count(Severity::kError) == 0))
      fputs(announcer.news(*report).c_str(), stderr);
    const std::optional<Timeout> timeout = has_timeout() ? due_timeout(*report) : std::nullopt;
    if (!timeout || stop.stop_requested()) continue;
    // First the record, and then the report that reads it: a wait that was ended for its length is an error.
    sightings_.flush();
    host_.look_closely();
    record_.note(timeout->action, SIGTERM);
    record_.save();
    if (settings_.should_report()) {
      const std::unique_ptr<Report> last = full_report(settings_.choice);
      print_report(last ? *last : *report);
    }
    fputs(fmt::format("gputrace: ending the job, {}\n", timeout->reason).c_str(), stderr);
    return end_job(stop);
  }
}

std::optional<HangWatcher::Timeout> HangWatcher::due_timeout(const Report& report) const {
  if (const double limit = settings_.hang_timeout_seconds; limit > 0) {
    if (const int64_t hang_ns = hang_duration_ns(report); has_reached(hang_ns, limit))
      return Timeout{wire::ChildAction::kEndedForHang,
                     fmt::format("which has waited {} (--hang-timeout)", duration(hang_ns))};
  }
  if (const double limit = settings_.stall_timeout_seconds; limit > 0) {
    if (const int64_t stall_ns = stall_duration_ns(report); has_reached(stall_ns, limit))
      return Timeout{wire::ChildAction::kEndedForStall,
                     fmt::format("which has made no progress for {} (--stall-timeout)", duration(stall_ns))};
  }
  return timeout_elsewhere(report.selection);
}

// Once another `gputrace run` has ended the ranks that waited, the rank that they waited for shows no hang any more.
std::optional<HangWatcher::Timeout> HangWatcher::timeout_elsewhere(const Selection& selection) const {
  for (const Source& source : selection.all_sources) {
    if ((source.header.flags & wire::kUsedGpu) != 0 || source.header.clock.last_seen_ns < started_ns_) continue;
    try {
      const Trace trace = source.read();
      for (const wire::ChildEvent& event : trace.all<wire::ChildEvent>()) {
        const bool for_hang = event.action == wire::ChildAction::kEndedForHang;
        if (!for_hang && event.action != wire::ChildAction::kEndedForStall) continue;
        return Timeout{event.action, fmt::format("whose part on {} has timed out ({})",
                                                 printable(field_text(trace.header.identity.host)),
                                                 for_hang ? "--hang-timeout" : "--stall-timeout")};
      }
    } catch (const InputError&) {
      // It is read again in a moment.
      continue;
    }
  }
  return std::nullopt;
}

void HangWatcher::print_report(const Report& report) {
  fputs(fmt::format("\n{}", render_text(report, wants_colour(STDERR_FILENO))).c_str(), stderr);
  if (!report.findings.empty()) cause_ = cause_of_hang(report);
}

// The launcher gets the chance to end its workers. Those that outlive it, or the grace period, are killed.
void HangWatcher::end_job(const std::stop_token& stop) {
  std::vector<ProcessId> family = ProcessTree().family_of(settings_.child);
  ended_job_ = true;
  const auto deadline = Clock::now() + kGrace;
  sightings_.expect_shutdown();
  record_.note(wire::ChildAction::kSignalSent, SIGTERM);
  settings_.child.signal(SIGTERM);
  const bool child_has_ended = !sleep_for(stop, kGrace);
  if (child_has_ended) {
    for (const ProcessId& process : family) process.signal(SIGTERM);
  }
  while (std::ranges::any_of(family, &ProcessId::is_alive) && Clock::now() < deadline)
    std::this_thread::sleep_for(50ms);
  // A launcher may have answered by starting its workers again.
  const std::vector<ProcessId> present = ProcessTree().family_of(settings_.child);
  family.insert(family.end(), present.begin(), present.end());
  for (const ProcessId& process : family) process.signal(SIGKILL);
}

}  // namespace gputrace
