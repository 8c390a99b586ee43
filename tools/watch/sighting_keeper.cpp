#include "tools/watch/sighting_keeper.hpp"

#include <algorithm>

#include "tools/watch/background.hpp"
#include "tools/watch/process_observer.hpp"
#include "tracer/writer/clock.hpp"

namespace gputrace {
namespace {

using namespace std::chrono_literals;

constexpr auto kQuiet = 2s;
// Thousands of ranks may share one server.
constexpr auto kRemoteSavePeriod = 10s;
// A process that is still there after this long is stuck in its shutdown, or did not begin one.
constexpr auto kShutdown = 30s;
// A wait that ends by a timeout or by a launcher's signal is soon followed by the end of the process.
constexpr auto kAfterWait = 3s;

const SightedThread* main_thread_of(const SightedProcess& sighting) {
  return !sighting.threads.empty() && sighting.threads.front().is_main ? &sighting.threads.front() : nullptr;
}

}  // namespace

// One traced process, and which of its sightings is worth keeping: the last before it began to end.
class SightingKeeper::Watched {
 public:
  explicit Watched(std::unique_ptr<ProcessObserver> found)
      : observer(std::move(found)),
        file_(kSightingFile, observer->trace_path(), observer->calls().file(),
              observer->calls().header().identity.nonce) {}

  bool is_quiet() {
    if (!observer->check_for_calls()) return Clock::now() - called_ >= kQuiet;
    called_ = Clock::now();
    flush();
    latest_.reset();
    left_wait_.reset();
    return false;
  }

  void offer(SightedProcess sighting, Clock::time_point signalled) {
    const wire::Header& header = observer->calls().header();
    if (header.ending != wire::Ending::kNone || !observer->is_present()) return;
    const Clock::time_point now = Clock::now();
    const SightedThread* before = latest_ ? main_thread_of(*latest_) : nullptr;
    const SightedThread* after = main_thread_of(sighting);
    const bool can_compare = before != nullptr && after != nullptr;
    const bool python_has_ended = can_compare && !before->python.empty() && after->python.empty();
    if (!began_shutdown_ && (python_has_ended || (header.flags & wire::kUncaughtFailure) != 0)) began_shutdown_ = now;
    if (!left_wait_ && can_compare && after->still_ns < before->still_ns) left_wait_ = now;
    const bool may_be_ending = now < signalled + kShutdown || (began_shutdown_ && now < *began_shutdown_ + kShutdown) ||
                               (left_wait_ && now < *left_wait_ + kAfterWait);
    if (may_be_ending) return;
    left_wait_.reset();
    latest_ = std::move(sighting);
    is_saved_ = false;
    if (!file_.is_remote() || !saved_ || now - *saved_ >= kRemoteSavePeriod) flush();
  }

  void flush() {
    if (!latest_ || is_saved_) return;
    save_sighting(file_, *latest_);
    is_saved_ = true;
    saved_ = Clock::now();
  }

  // A process that succeeded leaves nothing behind, unless it was told to end.
  void finish(bool was_signalled) {
    observer->check_for_calls();
    const wire::Header& header = observer->calls().header();
    const bool succeeded = header.ending == wire::Ending::kExited && header.exit_code == 0;
    if (!succeeded || was_signalled) return flush();
    if (saved_) file_.remove();
  }

  std::unique_ptr<ProcessObserver> observer;

 private:
  SideFile file_;
  std::optional<SightedProcess> latest_;
  bool is_saved_ = false;
  Clock::time_point called_ = Clock::now();
  std::optional<Clock::time_point> saved_;
  std::optional<Clock::time_point> began_shutdown_;
  std::optional<Clock::time_point> left_wait_;
};

bool SightingKeeper::Backoff::is_due(Clock::duration longest_pause) {
  const Clock::time_point now = Clock::now();
  if (now < next) return false;
  next = now + std::min((now - since) / 16, longest_pause);
  return true;
}

SightingKeeper::SightingKeeper(ProcessId child)
    : child_(child), thread_([this](const std::stop_token& stop) { keep(stop); }) {}

SightingKeeper::~SightingKeeper() = default;

void SightingKeeper::expect_shutdown() { signalled_ = Clock::now(); }

void SightingKeeper::flush() {
  const std::lock_guard lock(mutex_);
  for (Watched& watched : watched_) watched.flush();
}

void SightingKeeper::finish() {
  thread_.request_stop();
  if (thread_.joinable()) thread_.join();
  const std::lock_guard lock(mutex_);
  for (Watched& watched : watched_) watched.finish(signalled_.load() != kNever);
  watched_.clear();
  sampler_.finish();
}

void SightingKeeper::keep(const std::stop_token& stop) {
  // A short job's steps are over unless it is found soon.
  constexpr auto kShortestPause = 250ms;
  Clock::time_point next_look;
  for (std::chrono::nanoseconds pause = kShortestPause; sleep_for(stop, pause);) {
    const std::lock_guard lock(mutex_);
    const int64_t cpu_before_ns = clock_ns(CLOCK_THREAD_CPUTIME_ID);
    try {
      watched_.remove_if([&](Watched& watched) {
        if (watched.observer->is_present()) return false;
        watched.finish(signalled_.load() != kNever);
        return true;
      });
      if (search_.is_due(4s)) find_traced_processes(ProcessTree());
      if (Clock::now() >= next_look) {
        look_at_quiet_processes();
        next_look = Clock::now() + 1s;
      }
    } catch (const std::exception&) {
      // Out of memory, most likely. The job must not lose its supervisor over that.
      continue;
    }
    // About 2 % of one core, however many processes the host has.
    const std::chrono::nanoseconds cost(clock_ns(CLOCK_THREAD_CPUTIME_ID) - cpu_before_ns);
    pause = std::clamp<std::chrono::nanoseconds>(50 * cost, kShortestPause, 4s);
  }
}

// Reading a process's mappings is slow, and data loader workers never get a trace. So untraced processes are checked
// less and less often.
void SightingKeeper::find_traced_processes(const ProcessTree& tree) {
  std::map<ProcessId, Backoff> still_untraced;
  for (const ProcessId& id : tree.family_of(child_)) {
    if (std::ranges::any_of(watched_, [&](const Watched& watched) { return watched.observer->id() == id; })) continue;
    Backoff backoff = untraced_[id];
    if (auto observer = backoff.is_due(30s) ? ProcessObserver::open(id) : nullptr) {
      sampler_.add(id, observer->trace_path(), observer->calls().header().identity.nonce);
      watched_.emplace_back(std::move(observer));
    } else {
      still_untraced.emplace(id, backoff);
    }
  }
  untraced_ = std::move(still_untraced);
  if (!watched_.empty()) has_found_trace_ = true;
}

void SightingKeeper::look_at_quiet_processes() {
  std::vector<Watched*> quiet;
  IdleMeter::Excused excused;
  for (Watched& watched : watched_) {
    if (!watched.is_quiet()) continue;
    watched.observer->look(excused);
    quiet.push_back(&watched);
  }
  if (quiet.empty()) return;
  const ProcessTree tree;
  for (Watched* watched : quiet) watched->offer(watched->observer->sighting(tree, excused), signalled_);
}

}  // namespace gputrace
