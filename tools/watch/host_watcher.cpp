#include "tools/watch/host_watcher.hpp"

#include "tools/watch/background.hpp"
#include "tracer/inspect/host_resources.hpp"

namespace gputrace {

using namespace std::chrono_literals;

HostWatcher::HostWatcher(const GpuListener& listener, ChildRecord& record, const SightingKeeper& sightings)
    : listener_(listener), record_(record), sightings_(sightings) {
  log_.skip_to_end();
  record_.note_host(sample_host());
  thread_ = std::jthread([this](const std::stop_token& stop) { watch(stop); });
}

void HostWatcher::watch(const std::stop_token& stop) {
  while (sleep_for(stop, 1s)) {
    const std::lock_guard lock(mutex_);
    look();
    if (!sightings_.has_found_trace()) continue;
    if (!knows_links_) look_at_links();
    record_.save_news_of_host();
  }
}

void HostWatcher::look() {
  record_.note_host(sample_host());
  while (const auto news = listener_.next(0ms)) note(*news);
  // The log's own clock drifts from all others, and these lines are a second old at most.
  KernelEvent events[16];
  for (KernelEvent& event : log_.read(events, 0)) {
    const int64_t now_ns = clock_ns(CLOCK_REALTIME);
    event.time_ns = std::clamp(event.time_ns, now_ns - 1'500'000'000, now_ns);
    record_.note_host(event);
  }
}

void HostWatcher::look_at_links() {
  Link links[kMostLinks];
  record_.note_host(std::span<const Link>(list_links(links)));
  knows_links_ = true;
}

void HostWatcher::note(const GpuListener::News& news) {
  if (news.kind == GpuListener::News::Kind::kXid) record_.note_host(news.xid);
  if (news.kind == GpuListener::News::Kind::kHealth) record_.note_host(news.health);
  if (news.kind == GpuListener::News::Kind::kClocks) record_.note_host(news.clocks);
}

void HostWatcher::look_closely() {
  using Clock = std::chrono::steady_clock;
  const std::lock_guard lock(mutex_);
  look();
  if (knows_links_) look_at_links();
  listener_.ask_for_health();
  for (const auto deadline = Clock::now() + 1s; Clock::now() < deadline;) {
    const auto news = listener_.next(
        std::chrono::ceil<std::chrono::milliseconds>(std::max<Clock::duration>(deadline - Clock::now(), 1ms)));
    if (!news || news->kind == GpuListener::News::Kind::kThatIsAll) return;
    note(*news);
  }
}

void HostWatcher::finish() {
  thread_.request_stop();
  if (thread_.joinable()) thread_.join();
  look();
}

}  // namespace gputrace
