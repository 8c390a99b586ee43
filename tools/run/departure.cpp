#include "tools/run/departure.hpp"

#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <optional>

namespace gputrace {
namespace {

using Clock = std::chrono::steady_clock;

constexpr std::array kEndings = {SIGHUP, SIGINT, SIGQUIT, SIGTERM};

sigset_t only(int signal) {
  sigset_t set;
  sigemptyset(&set);
  sigaddset(&set, signal);
  return set;
}

// The terminating signals that are not ignored, as some are under nohup or in the background of a script.
sigset_t heeded_endings() {
  sigset_t heeded;
  sigemptyset(&heeded);
  for (const int signal : kEndings) {
    struct sigaction action {};
    if (sigaction(signal, nullptr, &action) == 0 && action.sa_handler != SIG_IGN) sigaddset(&heeded, signal);
  }
  return heeded;
}

// Waits for a terminating signal. Returns false if `stop` was requested first.
bool await_interruption(const std::stop_token& stop, std::chrono::seconds grace) {
  constexpr timespec kTick{0, 10'000'000};
  const sigset_t suspension = only(SIGTSTP), endings = heeded_endings();
  pthread_sigmask(SIG_UNBLOCK, &suspension, nullptr);
  std::optional<Clock::time_point> deadline;
  while (!stop.stop_requested()) {
    if (siginfo_t info{}; sigtimedwait(&endings, &info, &kTick) > 0) {
      const bool is_from_keyboard = info.si_code == SI_KERNEL && info.si_signo != SIGHUP;
      if (is_from_keyboard) return true;
      if (!deadline) deadline = Clock::now() + grace;
    }
    if (deadline && Clock::now() >= *deadline) return true;
  }
  return false;
}

}  // namespace

bool asks_to_end(int signal) { return std::ranges::count(kEndings, signal) != 0; }

void take_default_action(int signal) {
  const sigset_t set = only(signal);
  sigset_t before;
  std::signal(signal, SIG_DFL);
  raise(signal);
  pthread_sigmask(SIG_UNBLOCK, &set, &before);
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
}

int leave_like(int wait_status) {
  if (WIFEXITED(wait_status)) return WEXITSTATUS(wait_status);
  // Only the job should leave a core dump, not the wrapper.
  prctl(PR_SET_DUMPABLE, 0);
  take_default_action(WTERMSIG(wait_status));
  // The first process of a container cannot die of its own signal.
  return 128 + WTERMSIG(wait_status);
}

Interruptible::Interruptible(int wait_status, std::chrono::seconds grace)
    : thread_([=](const std::stop_token& stop) {
        if (await_interruption(stop, grace)) _exit(leave_like(wait_status));
      }) {}

}  // namespace gputrace
