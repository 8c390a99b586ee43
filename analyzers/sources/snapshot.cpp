#include "analyzers/sources/snapshot.hpp"

#include <algorithm>

#include "analyzers/sources/trace_view.hpp"
#include "tracer/format/snapshot.hpp"

namespace gputrace {
namespace {

// So that sums and differences of times cannot overflow.
int64_t plausible(int64_t nanoseconds) { return std::clamp<int64_t>(nanoseconds, 0, 2'000'000'000 * kSecond); }

}  // namespace

void import_snapshot(const Trace& trace, Process& process) {
  const auto snapshots = trace.all<wire::Snapshot>();
  const auto sightings = trace.all<wire::Sighting>();
  if (snapshots.empty() && sightings.empty()) return;
  Sighting& sighting = process.sighting.emplace();
  for (const auto& thread : trace.all<wire::ThreadStack>()) {
    sighting.threads.push_back({thread.thread, std::string(thread.tail), thread.is_main != 0, site_of(thread.site),
                                plausible(thread.still_ns),
                                thread.occupation <= Occupation::kLast ? thread.occupation : Occupation::kUnknown});
  }
  if (snapshots.empty()) {
    sighting.taken_ns = plausible(sightings.back().taken_ns);
    sighting.idle_ns = plausible(sightings.back().idle_ns);
    sighting.is_stopped = sightings.back().is_stopped != 0;
    return;
  }

  const auto& snapshot = snapshots.front();
  sighting.taken_ns = trace.read_ns;
  sighting.by_attach = true;
  sighting.longest_pause_ns = snapshot.longest_pause_ns;
  for (const auto& gpu : trace.all<wire::HeldGpu>())
    sighting.gpus.push_back({gpu.smi_index, gpu.bytes, std::string(gpu.tail)});
  process.provenance.shows_calls = snapshot.traced != 0;
  if (!snapshot.tail.empty()) {
    const bool shows_nothing = snapshot.traced == 0 && sighting.main_thread() == nullptr;
    process.provenance.blind_spots.push_back({"no-stacks", std::string(snapshot.tail), shows_nothing});
  }
}

}  // namespace gputrace
