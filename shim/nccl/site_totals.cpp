#include "shim/nccl/site_totals.hpp"

#include "shim/recording/steps.hpp"
#include "tracer/format/hash.hpp"

namespace gputrace::shim {
namespace {

constexpr uint32_t kMostSites = 2048;

struct SiteTotals {
  WordMap<wire::CollectiveSite*, size_t{2} * kMostSites> by_place;
  std::atomic<uint32_t> count;
};
PER_TRACE(SiteTotals, totals);

wire::CollectiveSite* total_of(wire::Site site, wire::Operation operation) {
  const wire::Id place = site.python != 0 ? site.python : site.native;
  const uint64_t key = mix(place, static_cast<uint64_t>(operation));
  if (wire::CollectiveSite* known = totals.by_place.find(key)) return known;
  if (wire::is_late(place) || totals.count.load(kRelaxed) >= kMostSites) return nullptr;
  ++totals.count;
  auto* made =
      session.writer.find<wire::CollectiveSite>(session.writer.try_define(wire::CollectiveSite{{}, site, operation}));
  totals.by_place.set(key, made);
  return made;
}

}  // namespace

void count_at_site(const wire::Event& event, const wire::Collective& call) {
  wire::CollectiveSite* total = total_of(event.site, call.operation);
  if (total == nullptr) return;
  if (call.count > load_acquire(total->largest_count)) {
    store_release(total->largest_count, call.count);
    store_release(total->type, call.type);
  }
  store_release(total->last_ticks, event.begin);
  store_release(total->last_step, training_steps());
  std::atomic_ref(total->calls).fetch_add(1, kRelaxed);
}

}  // namespace gputrace::shim
