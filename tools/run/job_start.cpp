#include "tools/run/job_start.hpp"

#include <sys/socket.h>
#include <sys/time.h>
#include <sys/wait.h>

#include <array>
#include <cerrno>

namespace gputrace {
namespace {

// A launcher may call alarm() before exec, as a time limit. A child does not inherit that by itself.
class Timers {
 public:
  static Timers take_from_this_process() {
    Timers timers;
    const itimerval none{};
    for (const auto kind : kKinds) setitimer(kind, &none, &timers.values_[kind]);
    return timers;
  }

  void start() const {
    for (const auto kind : kKinds) setitimer(kind, &values_[kind], nullptr);
  }

 private:
  static constexpr std::array kKinds = {ITIMER_REAL, ITIMER_VIRTUAL, ITIMER_PROF};
  std::array<itimerval, kKinds.size()> values_{};
};

[[noreturn]] void become_job(const std::vector<char*>& arguments, int gate, const Timers& timers) {
  if (char word = 0; recv(gate, &word, 1, 0) == 1) {
    timers.start();
    execvp(arguments[0], arguments.data());
    const int error = errno;
    send(gate, &error, sizeof error, MSG_NOSIGNAL);
  }
  _exit(1);
}

}  // namespace

JobStart::JobStart(const std::vector<std::string>& command) {
  std::vector<char*> arguments;
  arguments.reserve(command.size() + 1);
  for (const std::string& argument : command) arguments.push_back(const_cast<char*>(argument.c_str()));
  arguments.push_back(nullptr);

  int ends[2];
  if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) != 0) {
    error_ = errno;
    return;
  }
  gate_.emplace(ends[0]);
  const Descriptor far_end(ends[1]);
  const Timers timers = Timers::take_from_this_process();
  const int pid = fork();
  if (pid == 0) {
    gate_.reset();
    become_job(arguments, far_end.get(), timers);
  }
  if (pid < 0)
    error_ = errno;
  else
    process_ = ProcessId::of(pid);
}

int JobStart::release() {
  if (error_ != 0) return error_;
  send(gate_->get(), "!", 1, MSG_NOSIGNAL);
  // A successful exec closes the far end.
  if (recv(gate_->get(), &error_, sizeof error_, 0) == sizeof error_) waitpid(process_.pid, nullptr, 0);
  gate_.reset();
  return error_;
}

void fill_closed_standard_streams() {
  for (const int stream : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) {
    // open() returns the lowest free descriptor, which is the one that was found closed.
    if (fcntl(stream, F_GETFD) < 0) open("/dev/null", O_RDWR | O_CLOEXEC);
  }
}

}  // namespace gputrace
