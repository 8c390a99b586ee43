#include "tools/run/witness.hpp"

#include <poll.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include <csignal>
#include <utility>

#include "tools/attach/target.hpp"
#include "tools/run/process_title.hpp"

namespace gputrace {
namespace {

// The wrapper asks a witness to catch up by sending one byte. The witness sends its pending signals, and then this.
constexpr Arrival kThatIsAll{};

void set_up(Witness::Place place, const std::vector<std::string>& command) {
  if (place == Witness::Place::kApart) setpgid(0, 0);
  // `pkill -f train.py` reaches the wrapper and the job, so it must reach a witness. `pkill gputrace` must not.
  retitle_process("sig-witness", command);
  // This hides its executable, by which pidof would find it.
  prctl(PR_SET_DUMPABLE, 0);
  // A stopped witness still has to notice the wrapper's end.
  prctl(PR_SET_PDEATHSIG, SIGCONT);
}

// A witness must hold none of the job's pipes or locks.
void close_all_but(int socket) {
  for (const int descriptor : numbered_entries("/proc/self/fd")) {
    if (descriptor != socket) close(descriptor);
  }
}

void tell(int socket, const Arrival& arrival) { send(socket, &arrival, sizeof arrival, MSG_NOSIGNAL); }

// Returns once the wrapper has gone.
void serve(Witness::Place place, int socket, Tether& tether) {
  const int wrapper = getppid();
  // Only the witness outside the group can do this, since the other is stopped along with the group.
  const bool keeps_in_step = place == Witness::Place::kApart;
  SignalInbox inbox;
  for (;;) {
    pollfd sources[] = {{socket, POLLIN}, {inbox.descriptor(), POLLIN}};
    poll(sources, std::size(sources), keeps_in_step ? Tether::kLookPeriod.count() : -1);
    if ((sources[0].revents & POLLHUP) != 0) return;
    char question = 0;
    const bool is_asked = sources[0].revents != 0 && recv(socket, &question, 1, 0) == 1;
    while (const std::optional<Arrival> arrival = inbox.take()) {
      if (arrival->sender != wrapper) tell(socket, *arrival);
    }
    if (is_asked) tell(socket, kThatIsAll);
    if (keeps_in_step) tether.keep_in_step();
  }
}

[[noreturn]] void become_witness(Witness::Place place, const std::vector<std::string>& command, int socket,
                                 Tether& tether) {
  try {
    close_all_but(socket);
    set_up(place, command);
    serve(place, socket, tether);
    tether.end_job();
  } catch (const std::exception&) {
    _exit(1);
  }
  _exit(0);
}

}  // namespace

Witness::Witness(Place place, const std::vector<std::string>& command, Tether& tether) {
  int ends[2];
  if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) != 0) return;
  socket_.emplace(ends[0]);
  sigset_t all, before;
  sigfillset(&all);
  pthread_sigmask(SIG_BLOCK, &all, &before);
  const int pid = fork();
  if (pid == 0) become_witness(place, command, ends[1], tether);
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
  close(ends[1]);
  if (pid > 0) process_ = ProcessId::of(pid);
  // The witness's first answer shows that it has set its process group and its title.
  catch_up();
}

void Witness::catch_up() {
  if (!socket_) return;
  if (send(socket_->get(), "?", 1, MSG_NOSIGNAL | MSG_DONTWAIT) == 1) ++open_questions_;
  // A witness that a debugger holds must not keep signals from the job for good.
  constexpr int kPauseMs = 20, kMostPauses = 250;
  read_messages();
  for (int pauses = 0; socket_ && open_questions_ > 0 && pauses < kMostPauses; ++pauses) {
    pollfd answer{socket_->get(), POLLIN};
    if (poll(&answer, 1, kPauseMs) == 0 && is_stopped(pid())) process_.signal(SIGCONT);
    read_messages();
  }
}

std::vector<Arrival> Witness::take() {
  read_messages();
  return std::exchange(told_, {});
}

void Witness::read_messages() {
  while (socket_) {
    Arrival arrival;
    const ssize_t size = recv(socket_->get(), &arrival, sizeof arrival, MSG_DONTWAIT);
    if (size < 0 && errno == EAGAIN) return;
    if (size != sizeof arrival)
      socket_.reset();
    else if (arrival.signal == kThatIsAll.signal)
      --open_questions_;
    else
      told_.push_back(arrival);
  }
}

void Witness::dismiss() {
  if (pid() == 0) return;
  // Kill the witness first, since it would take a closed socket for the wrapper's death.
  process_.signal(SIGKILL);
  waitpid(pid(), nullptr, 0);
  process_ = {};
  socket_.reset();
}

}  // namespace gputrace
