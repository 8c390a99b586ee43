#include "tools/run/signal_inbox.hpp"

#include <sys/signalfd.h>

#include <csignal>
#include <system_error>

namespace gputrace {
namespace {

int open_queue() {
  sigset_t all;
  sigfillset(&all);
  pthread_sigmask(SIG_BLOCK, &all, nullptr);
  const int queue = signalfd(-1, &all, SFD_CLOEXEC | SFD_NONBLOCK);
  if (queue < 0) throw std::system_error(errno, std::generic_category(), "cannot receive signals");
  return queue;
}

}  // namespace

SignalInbox::SignalInbox() : queue_(open_queue()) {}

std::optional<Arrival> SignalInbox::take() {
  signalfd_siginfo info{};
  if (read(queue_.get(), &info, sizeof info) != sizeof info) return std::nullopt;
  return Arrival{.signal = static_cast<int>(info.ssi_signo),
                 .code = info.ssi_code,
                 .sender = static_cast<int>(info.ssi_pid),
                 .user = info.ssi_uid,
                 .value = info.ssi_ptr};
}

}  // namespace gputrace
