// The start and end of the process, and of its children. A killed rank and its victims stop at the same moment;
// only their parent knows which was which. These hooks may run in signal handlers.
#include <sys/wait.h>

#include <csignal>

#include "shim/core/session.hpp"
#include "shim/process/own_stack.hpp"
#include "shim/python/audit_hook.hpp"
#include "shim/stacks/site.hpp"
#include "tracer/writer/copier_start.hpp"
#include "tracer/writer/settings.hpp"

namespace gputrace::shim {
namespace {

constinit Next<void(int)> next_exit("_exit");
constinit Next<void()> next_abort("abort");
constinit Next<int(pid_t, int)> next_kill("kill");
constinit Next<int(pid_t, int)> next_killpg("killpg");
constinit Next<pid_t(int*)> next_wait("wait");
constinit Next<pid_t(pid_t, int*, int)> next_waitpid("waitpid");
constinit Next<pid_t(pid_t, int*, int, rusage*)> next_wait4("wait4");
constinit Next<int(idtype_t, id_t, siginfo_t*, int)> next_waitid("waitid");

void note_child(pid_t pid, wire::ChildAction action, int signal) {
  if (pid <= 1 || pid == getpid() || session.phase == Phase::kOff) return;
  on_own_stack([&] {
    if (!child_has_trace(pid)) return;
    const Note note;
    note.persist();
    if (!note) return;
    session.writer.define(wire::ChildEvent{{}, ticks(), pid, action, signal});
    session.writer.update_clock();
  });
}

void note_signal(pid_t target, int signal) {
  if (signal != SIGTERM && signal != SIGKILL && signal != SIGINT && signal != SIGHUP && signal != SIGQUIT &&
      signal != SIGABRT)
    return;
  // A launcher that signals a process group made its worker the group's leader.
  note_child(target < 0 ? -target : target, wire::ChildAction::kSignalSent, signal);
}

// A loop that waits until no child is left must end, although the copier stays for as long as the process.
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

[[gnu::constructor]] void on_load() {
  const Restore keep_errno(errno);
  // Looking these up is not safe in a signal handler.
  next_exit.get(), next_abort.get(), next_kill.get(), next_killpg.get();
  next_wait.get(), next_waitpid.get(), next_wait4.get(), next_waitid.get();
  if (recording_disabled()) {
    session.phase = Phase::kOff;
    return;
  }
  initialise_process();
  on_exit([](int status, void*) { note_ending(wire::Ending::kExited, status & 0xff); }, nullptr);
  watch_starting_python();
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
  if (recording()) {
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
  note_signal(group, signal);
  return next_killpg.get()(group, signal);
}

[[gnu::visibility("default")]] pid_t wait(int* status) {
  return wait_with_status(-1, status, [&](int* target) { return next_wait.get()(target); });
}

[[gnu::visibility("default")]] pid_t waitpid(pid_t pid, int* status, int options) {
  return wait_with_status(pid, status, [&](int* target) { return next_waitpid.get()(pid, target, options); });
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
