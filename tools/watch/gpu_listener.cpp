#include "tools/watch/gpu_listener.hpp"

#include <dlfcn.h>
#include <poll.h>
#include <sys/prctl.h>
#include <sys/socket.h>

#include <csignal>

#include "tools/attach/target.hpp"
#include "tools/run/process_title.hpp"
#include "tracer/inspect/gpu_inventory.hpp"
#include "tracer/writer/clock.hpp"
#include "tracer/writer/settings.hpp"

namespace gputrace {
namespace {

using News = GpuListener::News;

constexpr int kLookPeriodMs = 100;

void tell(int socket, const News& news) { send(socket, &news, sizeof news, MSG_NOSIGNAL); }

void tell_health(int socket, const Nvml& nvml) {
  for (int index = 0; index < nvml.count(); ++index) {
    News news{.kind = News::Kind::kHealth, .health = nvml.health(index)};
    news.health.time_ns = clock_ns(CLOCK_REALTIME);
    tell(socket, news);
  }
}

// Returns whether there were any.
bool tell_xids(int socket, const Nvml& nvml, int patience_ms) {
  constexpr int kMostAtOnce = 64;
  int count = 0;
  for (std::optional<KernelEvent> xid; count < kMostAtOnce && (xid = nvml.next_xid(count == 0 ? patience_ms : 0));
       ++count) {
    xid->time_ns = clock_ns(CLOCK_REALTIME);
    tell(socket, {.kind = News::Kind::kXid, .xid = *xid});
  }
  return count != 0;
}

// About once a second, and only of a GPU that has been slowed.
void tell_clocks(int socket, const Nvml& nvml, std::vector<GpuClocks>& gpus) {
  const int64_t now_ns = clock_ns(CLOCK_REALTIME);
  if (std::abs(now_ns - gpus.front().time_ns) < 1'000'000'000) return;
  for (int index = 0; GpuClocks & gpu : gpus) {
    const uint32_t reasons = nvml.slowdown_reasons(index);
    gpu = {now_ns, gpu.looks + 1, gpu.slowed_looks + (reasons != 0 ? 1 : 0), gpu.reasons | reasons, index++};
    if (gpu.slowed_looks != 0) tell(socket, {.kind = News::Kind::kClocks, .clocks = gpu});
  }
}

void listen(int socket) {
  Nvml nvml(dlsym);
  if (nvml.count() <= 0) return;
  const bool hears_xids = nvml.listen_for_xids();
  tell_health(socket, nvml);
  for (std::vector<GpuClocks> clocks(nvml.count());;) {
    tell_clocks(socket, nvml, clocks);
    const bool has_heard = hears_xids && tell_xids(socket, nvml, kLookPeriodMs);
    if (has_heard) tell_health(socket, nvml);
    // A storm of Xids must not keep a core busy.
    pollfd wrapper{socket, POLLIN};
    if (poll(&wrapper, 1, hears_xids && !has_heard ? 0 : kLookPeriodMs) == 0) continue;
    if (char question = 0; recv(socket, &question, 1, 0) != 1) return;
    if (hears_xids) tell_xids(socket, nvml, 0);
    tell_health(socket, nvml);
    tell(socket, {News::Kind::kThatIsAll});
  }
}

// NVML reads the environment, whose room a new title takes.
void take_own_name() {
  for (char** entry = environ; *entry != nullptr; ++entry) *entry = strdup(*entry);
  char** variables = environ;
  retitle_process("xid-listener", {});
  environ = variables;
}

[[noreturn]] void become_listener(int socket) {
  try {
    // It must hold none of the job's pipes, and take no part in its signals.
    for (const int descriptor : numbered_entries("/proc/self/fd")) {
      if (descriptor != socket) close(descriptor);
    }
    setpgid(0, 0);
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    // This hides its executable, by which pidof would take it for the wrapper.
    prctl(PR_SET_DUMPABLE, 0);
    take_own_name();
    listen(socket);
  } catch (const std::exception&) {
    _exit(1);
  }
  _exit(0);
}

}  // namespace

GpuListener::GpuListener() {
  int ends[2];
  if (recording_disabled() || !read_settings().uses_nvml ||
      socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) != 0)
    return;
  socket_.emplace(ends[0]);
  sigset_t all, before;
  sigfillset(&all);
  pthread_sigmask(SIG_BLOCK, &all, &before);
  if (fork() == 0) become_listener(ends[1]);
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
  close(ends[1]);
}

void GpuListener::ask_for_health() const {
  if (socket_) send(socket_->get(), "?", 1, MSG_NOSIGNAL | MSG_DONTWAIT);
}

std::optional<News> GpuListener::next(std::chrono::milliseconds patience) const {
  if (!socket_) return std::nullopt;
  pollfd listener{socket_->get(), POLLIN};
  News news{};
  const bool has_come = poll(&listener, 1, static_cast<int>(patience.count())) == 1 &&
                        recv(listener.fd, &news, sizeof news, MSG_DONTWAIT) == sizeof news;
  return has_come ? std::optional(news) : std::nullopt;
}

}  // namespace gputrace
