#include "tools/run/signal_relay.hpp"

#include <poll.h>

#include <algorithm>
#include <csignal>

#include "tools/attach/target.hpp"

namespace gputrace {
namespace {

using namespace std::chrono_literals;

constexpr auto kLongestHold = 1s;
constexpr auto kTick = 10ms;

// Whether the sender is running or runnable, and so may not have signalled the other processes yet.
bool is_busy(int pid) {
  if (pid <= 0) return false;
  return std::ranges::any_of(numbered_entries(proc_path(pid, "task").c_str()), [](int thread) {
    const char state = process_status(thread).value_or(ProcessStatus{}).state;
    return state == 'R' || state == 'D';
  });
}

// Other signals merge while they are pending, so their copies cannot be counted.
bool is_queued(int signal) { return signal >= SIGRTMIN; }

// The sender is not compared, since a script may start one `kill` for each process.
bool are_alike(const Arrival& one, const Arrival& other) {
  return one.signal == other.signal && (!is_queued(one.signal) || one.value == other.value);
}

// The kernel drops a pending SIGCONT when a stop signal is sent, and a pending stop signal when SIGCONT is sent.
bool cancels(int later, int earlier) {
  return (later == SIGCONT && asks_to_suspend(earlier)) || (asks_to_suspend(later) && earlier == SIGCONT);
}

}  // namespace

bool asks_to_suspend(int signal) { return signal == SIGTSTP || signal == SIGTTIN || signal == SIGTTOU; }

bool SignalRelay::Copy::has_waited_enough(Clock::time_point now) const {
  const Clock::duration age = now - taken;
  return age >= kHold && (is_paired || age >= kLongestHold || !is_busy(arrival.sender));
}

bool SignalRelay::Testimony::pair_with(const Arrival& arrival) {
  const auto copy = std::ranges::find_if(copies, [&](const Copy& one) { return are_alike(one.arrival, arrival); });
  if (copy == copies.end()) return false;
  if (is_queued(arrival.signal)) {
    copies.erase(copy);
    return true;
  }
  for (Copy& one : copies) one.is_paired |= are_alike(one.arrival, arrival);
  return true;
}

SignalRelay::SignalRelay(ProcessId job, Witness& in_group, Witness& apart, Tether& tether)
    : job_(job), tether_(tether), crash_notice_(tether.crash_flag()), in_group_{in_group}, apart_{apart} {
  // If SIGCHLD were ignored, the kernel would discard the job's status.
  std::signal(SIGCHLD, SIG_DFL);
  tether.tie(job, in_group.pid());
}

void SignalRelay::wait(std::optional<Clock::duration> patience) {
  if (!held_.empty() || !in_group_.copies.empty() || !apart_.copies.empty()) patience = kTick;
  pollfd sources[] = {{inbox_.descriptor(), POLLIN},
                      {crash_notice_.descriptor(), POLLIN},
                      {in_group_.witness.descriptor(), POLLIN},
                      {apart_.witness.descriptor(), POLLIN}};
  poll(sources, std::size(sources), patience ? std::chrono::ceil<std::chrono::milliseconds>(*patience).count() : -1);
}

// Decides which signals are due before collecting the witnesses' copies, so that no copy that was sent in time is
// missed.
std::vector<Arrival> SignalRelay::advance() {
  tether_.note_wrapper_runs();
  const Clock::time_point now = Clock::now();
  const auto mark_due = [&](auto& copies) {
    for (Copy& copy : copies) {
      if (!copy.has_waited_enough(now)) break;
      copy.is_due = true;
    }
  };
  mark_due(held_);
  for (Testimony* testimony : testimonies()) {
    mark_due(testimony->copies);
    if (!held_.empty() && held_.front().is_due) testimony->witness.catch_up();
  }
  std::vector<Arrival> arrivals = take_arrivals();
  pair_copies();

  // A SIGCONT is held for the full time, because the job may get its copy last and still look stopped until then.
  const bool job_is_in_group = getpgid(job_.pid) == getpgrp();
  std::erase_if(
      held_, [&](const Held& held) { return held.reached_group && job_is_in_group && held.arrival.signal != SIGCONT; });
  for (; !held_.empty() && held_.front().is_due; held_.pop_front()) settle(held_.front());
  for (Testimony* testimony : testimonies()) std::erase_if(testimony->copies, std::mem_fn(&Copy::is_due));
  return arrivals;
}

void SignalRelay::finish() {
  if (!held_.empty()) in_group_.witness.catch_up();
  pair_copies();
  for (const Held& held : held_) settle(held);
  held_.clear();
  for (Testimony* testimony : testimonies()) testimony->witness.dismiss();
}

std::vector<Arrival> SignalRelay::take_arrivals() {
  std::vector<Arrival> arrivals;
  for (;;) {
    const std::optional<Arrival> queued = inbox_.take();
    // The handler has run by now for any signal that was sent before that one, so its notices go first.
    while (const std::optional<Arrival> handled = crash_notice_.take()) arrivals.push_back(*handled);
    if (!queued) break;
    arrivals.push_back(*queued);
  }
  std::erase_if(arrivals, [&](const Arrival& arrival) { return is_wrappers_own(arrival); });
  for (const Arrival& arrival : arrivals) hold(arrival);
  return arrivals;
}

// Signals that are not for the job: those about the wrapper's own children, CPU time or writes, and a witness's
// SIGCONT.
bool SignalRelay::is_wrappers_own(const Arrival& arrival) const {
  const bool is_from_kernel = arrival.code > 0;
  if (is_from_kernel) return arrival.signal == SIGCHLD || arrival.signal == SIGXCPU;
  return arrival.sender == getpid() || (arrival.sender != 0 && arrival.sender == apart_.witness.pid());
}

void SignalRelay::hold(const Arrival& arrival) {
  if (!is_queued(arrival.signal))
    std::erase_if(held_, [&](const Held& held) { return cancels(arrival.signal, held.arrival.signal); });
  held_.push_back({{arrival}});
}

void SignalRelay::pair_copies() {
  for (Testimony* testimony : testimonies()) {
    for (const Arrival& arrival : testimony->witness.take()) testimony->copies.push_back({arrival});
  }
  for (Held& held : held_) {
    // With no witness to ask, the best guess is that the kernel's signal is the terminal's, for the whole group.
    const bool seems_from_terminal = !in_group_.witness.is_present() && held.arrival.code == SI_KERNEL;
    held.reached_group = held.reached_group || in_group_.pair_with(held.arrival) || seems_from_terminal;
    held.reached_all = held.reached_all || apart_.pair_with(held.arrival);
  }
}

void SignalRelay::settle(const Held& held) {
  const Arrival& arrival = held.arrival;
  const bool reached_wrapper_alone = !held.reached_group && !held.reached_all;
  if (reached_wrapper_alone && arrival.sender == job_.pid) {
    // The job meant the signal for its parent, so pass it to ours. getppid() is 0 if that is outside this PID
    // namespace.
    if (const int parent = getppid(); parent > 0 && in_group_.witness.is_present()) kill(parent, arrival.signal);
    return;
  }
  if (job_has_ended_) return;
  const bool undoes_stop_by_witness = arrival.signal == SIGCONT && tether_.take_stop_by_witness();
  // The job has left the wrapper's group for one of its own. Without the wrapper it would have been the leader, and
  // stayed, so the signal would have reached it and its children.
  const int job_group = getpgid(job_.pid);
  const bool job_has_moved_group = getpgrp() == getpid() && job_group == job_.pid;
  if (held.reached_group && !held.reached_all && job_has_moved_group)
    killpg(job_group, arrival.signal);
  else if (reached_wrapper_alone || (undoes_stop_by_witness && is_stopped(job_.pid)))
    send_to_job(arrival);
}

void SignalRelay::send_to_job(const Arrival& arrival) const {
  if (arrival.code == SI_QUEUE) {
    // Unlike sigqueue(), this keeps the original sender's pid and uid.
    siginfo_t info{};
    info.si_signo = arrival.signal;
    info.si_code = SI_QUEUE;
    info.si_pid = arrival.sender;
    info.si_uid = arrival.user;
    info.si_value.sival_ptr = reinterpret_cast<void*>(arrival.value);
    if (syscall(SYS_rt_sigqueueinfo, job_.pid, arrival.signal, &info) == 0) return;
  }
  kill(job_.pid, arrival.signal);
}

}  // namespace gputrace
