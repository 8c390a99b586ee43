#include "tools/run/supervisor.hpp"

#include <sys/wait.h>

#include <algorithm>
#include <utility>

#include "tools/run/departure.hpp"
#include "tracer/inspect/process_status.hpp"

namespace gputrace {
namespace {

// A job that signals its own process group reaches the wrapper too.
bool comes_from_outside(const Arrival& arrival) {
  constexpr int kDeepestFamily = 64;
  int sender = arrival.sender;
  for (int depth = 0; sender > 0 && depth < kDeepestFamily; ++depth) {
    if (sender == getpid()) return false;
    sender = process_status(sender).value_or(ProcessStatus{}).parent;
  }
  return true;
}

}  // namespace

int Supervisor::await_end() {
  for (;;) {
    const bool was_known_stopped = stop_signal_.has_value();
    take_signals();
    take_job_changes();
    if (end_status_) break;
    // A held signal may be about to continue the job. So may one that came after take_signals(), if the wrapper was
    // itself stopped there. Stopping again would discard that SIGCONT, so a stop that is news takes one more turn.
    if (!stop_signal_ || parts_.relay.holds_signals())
      parts_.relay.wait();
    else if (was_known_stopped)
      stop_with_job();
  }
  parts_.relay.note_job_has_ended();
  take_signals();
  if (WIFSIGNALED(*end_status_)) note_fatal_signal(WTERMSIG(*end_status_));
  parts_.relay.finish();
  return *end_status_;
}

void Supervisor::take_signals() {
  for (const Arrival& arrival : parts_.relay.advance()) {
    const bool is_from_outside = comes_from_outside(arrival);
    if (is_from_outside) signals_from_outside_.insert(arrival.signal);
    was_asked_to_suspend_ |= asks_to_suspend(arrival.signal);
    if (!asks_to_end(arrival.signal)) continue;
    parts_.sightings.expect_shutdown();
    if (is_from_outside) parts_.record.note(wire::ChildAction::kPassedOn, arrival.signal);
    parts_.record.note(wire::ChildAction::kSignalSent, arrival.signal);
    if (parts_.sightings.has_found_trace()) parts_.record.save();
  }
}

void Supervisor::take_job_changes() {
  int status = 0;
  // As the first process of a container, the wrapper also has the job's orphans to wait for.
  for (int child = 0; !end_status_ && (child = waitpid(-1, &status, WNOHANG | WUNTRACED | WCONTINUED)) > 0;) {
    if (child != job_) continue;
    if (WIFSTOPPED(status)) {
      stop_signal_ = WSTOPSIG(status);
    } else if (WIFCONTINUED(status)) {
      stop_signal_.reset();
      was_asked_to_suspend_ = false;
    } else {
      end_status_ = status;
    }
  }
}

void Supervisor::stop_with_job() {
  const int signal = *std::exchange(stop_signal_, std::nullopt);
  // If only the job got SIGSTOP, keep running: the timeout is meant to catch a frozen rank, and cannot fire in a
  // stopped wrapper.
  if (has_timeout_ && signal == SIGSTOP && !was_asked_to_suspend_) return;
  parts_.tether.note_wrapper_stops_with_job();
  take_default_action(signal);
}

void Supervisor::note_fatal_signal(int signal) {
  const bool came_from_outside = signals_from_outside_.contains(signal);
  // Many jobs handle signals that do not ask them to end, so such a signal counts as a stop from outside only if the
  // job dies of it.
  if (came_from_outside && !asks_to_end(signal)) parts_.record.note(wire::ChildAction::kPassedOn, signal);
  parts_.record.note(wire::ChildAction::kDiedOfSignal, signal);
  if (!came_from_outside && signal != SIGKILL && comes_late_from_outside(signal))
    parts_.record.note(wire::ChildAction::kPassedOn, signal);
}

// A scheduler may have signalled the job first, with the wrapper's copy still to come.
bool Supervisor::comes_late_from_outside(int signal) {
  const auto is_copy = [&](const Arrival& arrival) { return arrival.signal == signal && comes_from_outside(arrival); };
  for (const auto deadline = SignalRelay::Clock::now() + SignalRelay::kHold; SignalRelay::Clock::now() < deadline;) {
    parts_.relay.wait(SignalRelay::kHold / 10);
    if (std::ranges::any_of(parts_.relay.advance(), is_copy)) return true;
  }
  return false;
}

}  // namespace gputrace
