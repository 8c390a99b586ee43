// The start and end of the process, and of its children. A killed rank and its victims stop at the same moment;
// only their parent knows which was which. These hooks may run in signal handlers.
#include <sys/wait.h>

#include <csignal>

#include "shim/base/glibc.hpp"
#include "shim/base/own_stack.hpp"
#include "shim/hooks/absent_driver.hpp"
#include "shim/process/missing_imports.hpp"
#include "shim/python/audit_hook.hpp"
#include "shim/recording/child_events.hpp"
#include "shim/recording/host_evidence.hpp"
#include "shim/recording/session.hpp"
#include "shim/stacks/site.hpp"
#include "tracer/copy/copier_start.hpp"
#include "tracer/writer/settings.hpp"

namespace gputrace::shim {
namespace {

constinit Next<void(int)> next_exit("_exit");
constinit Next<void()> next_abort("abort");
constinit Next<int(pid_t, int)> next_kill("kill");
constinit Next<int(pid_t, int)> next_killpg("killpg");
constinit Next<int(int)> next_raise("raise");
constinit Next<pid_t(int*)> next_wait("wait");
constinit Next<pid_t(pid_t, int*, int)> next_waitpid("waitpid");
constinit Next<pid_t(pid_t, int*, int, rusage*)> next_wait4("wait4");
constinit Next<int(idtype_t, id_t, siginfo_t*, int)> next_waitid("waitid");

void note_child(pid_t pid, wire::ChildAction action, int signal) {
  if (pid <= 1 || pid == getpid() || session.phase == Phase::kOff) return;
  on_own_stack([&] {
    const bool has_trace = child_has_trace(pid);
    const Note note;
    if (has_trace) note.persist();
    if (has_trace && note) record_child_event(pid, action, signal);
    // These are how the kernel ends a process that has run out of memory, or of shared memory.
    if (action == wire::ChildAction::kDiedOfSignal && (signal == SIGKILL || signal == SIGBUS))
      note_host_after_failure(note, pid, signal);
  });
}

bool asks_to_end(int signal) {
  return signal == SIGTERM || signal == SIGKILL || signal == SIGINT || signal == SIGHUP || signal == SIGQUIT ||
         signal == SIGABRT;
}

// A crash handler ends by raising its signal again, with the default action restored.
bool is_fatal_here(int signal) {
  const bool is_crash = signal == SIGSEGV || signal == SIGBUS || signal == SIGILL || signal == SIGFPE;
  if (!is_crash && !asks_to_end(signal)) return false;
  const Restore keep_errno(errno);
  struct sigaction action {};
  return sigaction(signal, nullptr, &action) == 0 && action.sa_handler == SIG_DFL;
}

// Does not create a trace file just for this, or every shell script that ends in `kill 0` would leave one.
void note_own_signal(int signal) {
  if (session.phase == Phase::kOff || session.phase == Phase::kIdle) return;
  on_own_stack([&] {
    const Note note;
    if (!note || session.writer.extent() == Extent::kNoFile) return;
    record_child_event(getpid(), wire::ChildAction::kSignalSent, signal);
  });
}

// `target` is as kill() has it: zero is the caller's process group, and a negative number names a group.
void note_signal(pid_t target, int signal) {
  if (signal == 0) return;
  // A launcher that signals a process group made its worker the group's leader.
  if (asks_to_end(signal)) note_child(target < 0 ? -target : target, wire::ChildAction::kSignalSent, signal);
  const bool to_own_group = target == 0 || (target < -1 && -target == getpgrp());
  const bool ends_group = to_own_group && asks_to_end(signal);
  const bool ends_itself = (to_own_group || target == getpid()) && is_fatal_here(signal);
  if (ends_group || ends_itself) note_own_signal(signal);
}

// The copier lives as long as the process, so hide it, or a loop that waits until no child is left would never end.
bool has_no_child_to_wait_for() {
  if (!has_adopted_copier()) return false;
  const NoCancellation no_cancellation;
  bool none = false;
  on_own_stack([&] { none = copier_is_only_child(); });
  if (none) errno = ECHILD;
  return none;
}

template <class Wait>
pid_t wait_with_status(pid_t which, int* status, Wait wait) {
  if (which == -1 && has_no_child_to_wait_for()) return -1;
  int own_status = 0;
  int* target = status != nullptr ? status : &own_status;
  const pid_t pid = wait(target);
  if (pid > 0 && WIFSIGNALED(*target) && WTERMSIG(*target) != SIGPIPE)
    note_child(pid, wire::ChildAction::kDiedOfSignal, WTERMSIG(*target));
  return pid;
}

void at_exit(int status, void*) {
  note_if_driver_was_absent();
  note_ending(wire::Ending::kExited, status & 0xff);
}

[[gnu::constructor]] void on_load() {
  const Restore keep_errno(errno);
  // Looking these up is not safe in a signal handler.
  next_exit.get(), next_abort.get(), next_kill.get(), next_killpg.get(), next_raise.get();
  next_wait.get(), next_waitpid.get(), next_wait4.get(), next_waitid.get();
  if (!runs_on_glibc() || recording_disabled()) {
    session.phase = Phase::kOff;
    return;
  }
  initialise_process();
  on_exit(at_exit, nullptr);
  watch_starting_python();
  look_for_missing_imports();
}

}  // namespace

extern "C" {

[[gnu::visibility("default")]] void _exit(int status) {
  note_ending(wire::Ending::kExited, status & 0xff);
  next_exit.get()(status);
  __builtin_unreachable();
}

[[gnu::visibility("default")]] void _Exit(int status) noexcept { _exit(status); }

[[gnu::visibility("default")]] void abort() noexcept {
  if (has_called_cuda()) {
    on_own_stack([] {
      if (const Note note; note)
        note.write_failure({.kind = wire::FailureKind::kAbort, .site = exact_site()}, {}, {}, {});
    });
  }
  note_ending(wire::Ending::kAborted, 0);
  next_abort.get()();
  __builtin_unreachable();
}

[[gnu::visibility("default")]] int kill(pid_t pid, int signal) noexcept {
  note_signal(pid, signal);
  return next_kill.get()(pid, signal);
}

[[gnu::visibility("default")]] int killpg(pid_t group, int signal) noexcept {
  if (group >= 0) note_signal(-group, signal);
  return next_killpg.get()(group, signal);
}

[[gnu::visibility("default")]] int raise(int signal) noexcept {
  if (is_fatal_here(signal)) note_own_signal(signal);
  return next_raise.get()(signal);
}

[[gnu::visibility("default")]] pid_t wait(int* status) {
  return wait_with_status(-1, status, [&](int* target) { return next_wait.get()(target); });
}

[[gnu::visibility("default")]] pid_t waitpid(pid_t pid, int* status, int options) {
  return wait_with_status(pid, status, [&](int* target) { return next_waitpid.get()(pid, target, options); });
}

// dash, which is /bin/sh on Debian and Ubuntu, waits with this.
[[gnu::visibility("default")]] pid_t wait3(int* status, int options, rusage* usage) noexcept {
  return wait_with_status(-1, status, [&](int* target) { return next_wait4.get()(-1, target, options, usage); });
}

[[gnu::visibility("default")]] pid_t wait4(pid_t pid, int* status, int options, rusage* usage) noexcept {
  return wait_with_status(pid, status, [&](int* target) { return next_wait4.get()(pid, target, options, usage); });
}

[[gnu::visibility("default")]] int waitid(idtype_t type, id_t id, siginfo_t* child, int options) {
  if (type == P_ALL && has_no_child_to_wait_for()) return -1;
  const int result = next_waitid.get()(type, id, child, options);
  if (result == 0 && child != nullptr && child->si_pid > 0 &&
      (child->si_code == CLD_KILLED || child->si_code == CLD_DUMPED)) {
    note_child(child->si_pid, wire::ChildAction::kDiedOfSignal, child->si_status);
  }
  return result;
}
}

}  // namespace gputrace::shim
