#include "tools/watch/sightings.hpp"

#include <algorithm>
#include <thread>

#include "tools/attach/additions.hpp"
#include "tools/watch/process_observer.hpp"
#include "tools/watch/saved_samples.hpp"
#include "tracer/format/snapshot.hpp"
#include "tracer/reader/gzip.hpp"

namespace gputrace {
namespace {

using namespace std::chrono_literals;

// Longer than `gputrace run` takes to renew a sighting, also on a network file system.
constexpr std::chrono::nanoseconds kFresh = 20s;
constexpr std::chrono::nanoseconds kLongQuiet = 4s;

// Unlike frees and synchronisations, these are no part of shutting down.
bool starts_work(const wire::Event& event) {
  return event.kind == wire::Kind::kLaunch || event.kind == wire::Kind::kGraphLaunch ||
         event.kind == wire::Kind::kCollective;
}

int64_t time_of_latest(const Trace& trace, bool (*counts)(const wire::Event&)) {
  uint64_t latest = trace.header.clock.origin_ticks;
  for (const std::vector<const Event*>* events : {&trace.calls, &trace.collectives}) {
    for (const Event* event : *events) {
      if (counts(*event)) latest = std::max({latest, event->begin, event->end});
    }
  }
  return trace.time_ns(latest);
}

std::optional<SightedProcess> saved_sighting(const Trace& trace, const std::string& path, const Descriptor& file) {
  std::optional<SightedProcess> saved =
      load_sighting(SideFile(kSightingFile, path, file.get(), trace.header.identity.nonce));
  if (!saved) return std::nullopt;
  const bool is_alive = trace.liveness == Liveness::kAlive;
  const bool got_further = time_of_latest(trace, is_alive ? shows_activity : starts_work) > saved->taken_ns;
  const bool is_stale = is_alive && trace.read_on_own_host && trace.read_ns - saved->taken_ns > kFresh.count();
  if (got_further || is_stale) return std::nullopt;
  return saved;
}

std::optional<SightedProcess> look_twice(const Trace& trace) {
  const wire::Identity& identity = trace.header.identity;
  const auto observer = ProcessObserver::open({identity.pid, identity.process_start});
  if (!observer || observer->calls().header().identity.nonce != identity.nonce) return std::nullopt;
  // The first two checks only catch up with the calls made so far: first those in the newest chunks, and then the rest.
  observer->check_for_calls();
  observer->check_for_calls();
  const ProcessTree tree;
  const auto look = [&]() -> std::optional<SightedProcess> {
    if (observer->check_for_calls()) return std::nullopt;
    IdleMeter::Excused excused;
    observer->look(excused);
    return observer->sighting(tree, excused);
  };
  if (!look()) return std::nullopt;
  std::this_thread::sleep_for(50ms);
  const std::optional<SightedProcess> second = look();
  return observer->is_present() ? second : std::nullopt;
}

std::optional<SightedProcess> quick_sighting(const Trace& trace, SightingCache* cache) {
  if (trace.liveness != Liveness::kAlive || !trace.read_on_own_host) return std::nullopt;
  const int64_t active_ns = time_of_latest(trace, shows_activity);
  if (trace.read_ns - active_ns < kLongQuiet.count()) return std::nullopt;
  if (cache == nullptr) return look_twice(trace);

  std::unique_lock lock(cache->mutex);
  SightingCache::Look& look = cache->by_nonce[trace.header.identity.nonce];
  if (look.taken_ns < active_ns) look = {};
  // With many processes, each has its turn less often.
  const int64_t period_ns =
      static_cast<int64_t>(cache->by_nonce.size() / SightingCache::kLooksInOneReading) * 1'000'000'000;
  if (trace.read_ns - look.taken_ns < period_ns || cache->looks_left-- <= 0) return look.seen;
  lock.unlock();
  look = {trace.read_ns, look_twice(trace)};
  return look.seen;
}

}  // namespace

void add_sighting(Trace& trace, const std::string& path, SightingCache* cache) {
  if (!trace.has(wire::kUsedGpu) || !trace.all<wire::ThreadStack>().empty()) return;
  // Only the file tells a pack from the copy of a live trace, which is read as if it were one.
  const Descriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  char start[sizeof wire::kMagic];
  if (read_content_start(file.get(), start) != std::string_view(wire::kMagic, sizeof wire::kMagic)) return;
  if (cache == nullptr) add_samples(trace, SideFile(kSamplesFile, path, file.get(), trace.header.identity.nonce));
  std::optional<SightedProcess> sighting = saved_sighting(trace, path, file);
  if (!sighting) sighting = quick_sighting(trace, cache);
  if (!sighting) return;
  Additions additions(trace);
  for (const SightedThread& thread : sighting->threads) {
    const wire::Site site{.python = additions.python_stack(thread.python)};
    additions.define(wire::ThreadStack{{}, site, thread.still_ns, thread.id, thread.is_main, thread.occupation},
                     thread.name);
  }
  if (sighting->exception) add_exception_in_flight(trace, additions, *sighting->exception, sighting->taken_ns);
  additions.define(wire::Sighting{{}, sighting->taken_ns, sighting->idle_ns, sighting->is_stopped});
  trace.add_definitions(additions.bytes);
}

}  // namespace gputrace
