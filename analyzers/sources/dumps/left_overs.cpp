#include <algorithm>
#include <set>

#include "analyzers/sources/dumps/recording.hpp"

namespace gputrace {
namespace {

// Hosts' clocks are trusted this far.
constexpr int64_t kSkew = 60 * kSecond;

// Whether the dump ended so long before the newest that, in the same job, the other ranks would have timed out sooner.
bool ended_long_before(const Recording& dump, const Recording& newest) {
  if (dump.entries.empty()) return false;
  const int64_t timeout_ns = std::max(dump.entries.back().timeout_ns, newest.entries.back().timeout_ns);
  return dump.last_call_ns() + 2 * timeout_ns + kSkew < newest.last_call_ns();
}

// No rank finishes an all_reduce before the others have called it, so a dump that shows this is from another job.
bool finished_a_call_too_soon(const Recording& dump, const Recording& newest) {
  const auto done = std::find_if(dump.entries.rbegin(), dump.entries.rend(), [](const Recording::Entry& entry) {
    return entry.operation.progress == Progress::kFinished && entry.operation.kind == OperationKind::kAllReduce &&
           !entry.is_only_retired;
  });
  if (done == dump.entries.rend()) return false;
  const Recording::Group& group = dump.groups[done->group];
  // The call had ended by its timeout at the latest, and also by the time that the dump was written.
  int64_t over_ns = done->operation.called_ns + done->timeout_ns + kSkew;
  if (dump.written_ns + kSecond > dump.last_call_ns()) over_ns = std::min(over_ns, dump.written_ns + 2 * kSecond);
  return std::ranges::any_of(newest.entries, [&](const Recording::Entry& entry) {
    const Recording::Group& its = newest.groups[entry.group];
    return entry.operation.sequence <= done->operation.sequence && !is_transfer(entry.operation.kind) &&
           entry.operation.called_ns > over_ns && its.name == group.name && its.ranks == group.ranks &&
           its.backend == group.backend;
  });
}

}  // namespace

std::vector<std::string> remove_left_overs(std::vector<Recording>& dumps) {
  std::ranges::stable_sort(dumps, std::greater(), &Recording::last_call_ns);
  std::vector<Recording> kept;
  std::vector<std::string> removed;
  std::set<int> ranks;
  for (Recording& dump : dumps) {
    const Recording* newest = kept.empty() ? nullptr : &kept.front();
    const bool has_other_size =
        newest != nullptr && newest->world_size() != 0 &&
        (dump.world_size() != 0 ? dump.world_size() != newest->world_size() : dump.rank >= newest->world_size());
    const bool is_older =
        newest != nullptr && (ended_long_before(dump, *newest) || finished_a_call_too_soon(dump, *newest));
    if (has_other_size || is_older || !ranks.insert(dump.rank).second)
      removed.push_back(dump.path);
    else
      kept.push_back(std::move(dump));
  }
  std::ranges::sort(kept, {}, &Recording::rank);
  dumps = std::move(kept);
  return removed;
}

}  // namespace gputrace
