// The last events of the processes that matter most.
#include <algorithm>

#include "tools/html/sections.hpp"
#include "tools/report/timeline.hpp"
#include "tracer/format/agreement.hpp"

namespace gputrace {
namespace {

constexpr size_t kMostProcesses = 8, kMostSlices = 600, kMostTracks = 10;

// Culprits first, but with room for two other ranks to compare them with.
Processes chosen_processes(const Job& job, const Roles& roles, size_t& candidates) {
  Processes culprits, others;
  for (const auto& process : job.processes) {
    if (process->is_launcher || (process->calls.empty() && process->exceptions.empty())) continue;
    (roles.culprits.contains(process.get()) ? culprits : others).push_back(process.get());
  }
  candidates = culprits.size() + others.size();
  std::stable_partition(others.begin(), others.end(),
                        [&](const Process* process) { return roles.waiters.contains(process); });
  culprits.resize(std::min(culprits.size(), kMostProcesses - std::min<size_t>(others.size(), 2)));
  others.resize(std::min(others.size(), kMostProcesses - culprits.size()));
  culprits.insert(culprits.end(), others.begin(), others.end());
  return culprits;
}

bool failed(const Slice& slice) { return slice.span == nullptr && slice.call != nullptr && slice.call->failed(); }

// Watchdogs poll for as long as a job hangs, and each collective comes with a dozen calls of bookkeeping.
bool is_noise(const Slice& slice) {
  constexpr int64_t kNoticeable = kSecond / 20;
  if (slice.open || failed(slice) || slice.span != nullptr || slice.call == nullptr) return false;
  const bool is_bookkeeping =
      slice.activity == SliceKind::kPoll || slice.activity == SliceKind::kOther || slice.call->has(wire::kInsideNccl);
  return is_bookkeeping && slice.end_ns - slice.begin_ns < kNoticeable;
}

// Whether this is the process's call in a grid's marked column.
bool is_marked(const Process& process, const Slice& slice, const std::vector<Grid>& grids) {
  if (slice.activity != SliceKind::kCollective) return false;
  const wire::Collective& call = slice.call->payload<wire::Collective>();
  if (wire::is_transfer(call.operation)) return false;
  return std::any_of(grids.begin(), grids.end(), [&](const Grid& grid) {
    return (grid.mark == Mark::kDiffers || grid.mark == Mark::kMissing) && grid.marked == call.sequence &&
           std::any_of(process.members.begin(), process.members.end(), [&](const Member& member) {
             return member.id == call.communicator && member.communicator == grid.communicator;
           });
  });
}

void keep_last(std::vector<Track>& tracks) {
  std::vector<int64_t> ends;
  for (Track& track : tracks) {
    std::erase_if(track.slices, is_noise);
    for (const Slice& slice : track.slices) ends.push_back(slice.end_ns);
  }
  std::sort(ends.rbegin(), ends.rend());
  const int64_t since_ns = ends.size() > kMostSlices ? ends[kMostSlices - 1] : INT64_MIN;
  for (Track& track : tracks) {
    std::erase_if(track.slices, [&](const Slice& slice) { return slice.end_ns < since_ns; });
    // Ranges that were never closed all end at the same moment.
    if (track.slices.size() > kMostSlices) track.slices.erase(track.slices.begin(), track.slices.end() - kMostSlices);
  }
  std::erase_if(tracks, [](const Track& track) { return track.slices.empty(); });
  while (tracks.size() > kMostTracks) {
    tracks.erase(std::min_element(tracks.begin(), tracks.end(), [](const Track& a, const Track& b) {
      return a.slices.back().end_ns < b.slices.back().end_ns;
    }));
  }
}

std::string remark_on(const TraceView& view, const Slice& slice) {
  if (slice.open) return slice.activity == SliceKind::kRange ? "never closed" : "has not returned";
  if (failed(slice)) return result_name(view.call_of(*slice.call));
  if (slice.activity != SliceKind::kCollective) return "";
  const uint64_t sequence = slice.call->payload<wire::Collective>().sequence;
  return sequence != 0 ? fmt::format("number {} on its communicator", sequence) : "not run";
}

}  // namespace

Json moments_json(const Report& report, const Roles& roles, const std::vector<Grid>& grids) {
  size_t candidates = 0;
  Dictionary labels;
  Places places(report);
  Json shown = Json::array(), problems = Json::array();
  for (const Process* process : chosen_processes(*report.job, roles, candidates)) {
    if (!process->provenance.is_traced) continue;
    std::optional<Trace> trace;
    try {
      trace = source_of(report.selection, *process).read();
    } catch (const InputError& error) {
      problems.push_back(error.what());
      continue;
    }
    const TraceView view(*trace);
    std::vector<Track> tracks = tracks_of(*process, *trace);
    keep_last(tracks);
    Json listed = Json::array();
    for (const Track& track : tracks) {
      Json slices = Json::array();
      for (const Slice& slice : track.slices) {
        const size_t label = labels.index({slice_name(view, slice), places.of(view.process, slice.site),
                                           std::string(slice_kind_name(slice.activity)), remark_on(view, slice),
                                           slice.open                          ? "open"
                                           : failed(slice)                     ? "failed"
                                           : is_marked(*process, slice, grids) ? "marked"
                                                                               : "done"});
        // Times are relative, since JavaScript's numbers cannot hold nanoseconds since 1970.
        slices.push_back({slice.begin_ns - report.job->last_seen_ns, slice.end_ns - slice.begin_ns, label});
      }
      listed.push_back({{"name", track.name}, {"slices", slices}});
    }
    shown.push_back({{"name", name_of(*process)},
                     {"host", process->host},
                     {"role", roles.of(*process)},
                     {"ending", ending_of(*process)},
                     {"tracks", listed}});
  }
  return {{"total", candidates}, {"shown", shown}, {"labels", labels.entries}, {"problems", problems}};
}

}  // namespace gputrace
