#include "tools/run/crash_notice.hpp"

#include <cerrno>
#include <csignal>

namespace gputrace {
namespace {

// The handler stays for as long as the process, so the pipe is never closed.
int pipe_writer = -1;
std::atomic<bool>* crash_flag = nullptr;

void on_fault(int signal, siginfo_t* info, void*) {
  const bool is_own = info->si_code > 0 || info->si_pid == getpid();
  if (is_own) {
    *crash_flag = true;
    std::signal(signal, SIG_DFL);
    raise(signal);
    return;
  }
  const int error = errno;
  const Arrival arrival{.signal = signal,
                        .code = info->si_code,
                        .sender = info->si_pid,
                        .user = info->si_uid,
                        .value = reinterpret_cast<uint64_t>(info->si_value.sival_ptr)};
  if (write(pipe_writer, &arrival, sizeof arrival) < 0) errno = error;
}

}  // namespace

CrashNotice::CrashNotice(std::atomic<bool>& has_crashed) {
  int ends[2];
  if (pipe2(ends, O_CLOEXEC | O_NONBLOCK) != 0) return;
  reader_ = ends[0];
  pipe_writer = ends[1];
  crash_flag = &has_crashed;

  struct sigaction action {};
  action.sa_sigaction = on_fault;
  action.sa_flags = SA_SIGINFO | SA_RESTART;
  sigset_t faults;
  sigemptyset(&faults);
  for (const int signal : {SIGSEGV, SIGBUS, SIGILL, SIGFPE, SIGTRAP, SIGSYS, SIGABRT}) {
    sigaction(signal, &action, nullptr);
    sigaddset(&faults, signal);
  }
  pthread_sigmask(SIG_UNBLOCK, &faults, nullptr);
}

std::optional<Arrival> CrashNotice::take() const {
  Arrival arrival;
  if (read(reader_, &arrival, sizeof arrival) != sizeof arrival) return std::nullopt;
  return arrival;
}

}  // namespace gputrace
