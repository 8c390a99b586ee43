// A dump does not say what the rank's threads were doing, but its watchdog waits for each unfinished operation.
#include <fmt/core.h>

#include <algorithm>

#include "analyzers/sources/dumps/teams.hpp"

namespace gputrace {
namespace {

using Entry = Recording::Entry;

// For each communicator, the last collective that some member has finished and that all have called.
std::map<uint64_t, uint64_t> settled_collectives(std::span<const RecordedRank> ranks) {
  std::map<uint64_t, uint64_t> settled, called;
  for (const RecordedRank& rank : ranks) {
    for (const Member& member : rank.process->members) {
      uint64_t& by_all = called.try_emplace(member.identity, UINT64_MAX).first->second;
      by_all = std::min(by_all, member.collective_count);
      const auto last = std::find_if(member.collectives.rbegin(), member.collectives.rend(), [](const Operation& one) {
        return one.progress == Progress::kFinished && needs_everyone(one.kind);
      });
      if (last != member.collectives.rend())
        settled[member.identity] = std::max(settled[member.identity], last->sequence);
    }
  }
  for (auto& [identity, sequence] : settled) sequence = std::min(sequence, called[identity]);
  return settled;
}

void cite(const Recording& dump, const Entry* entry, Process& process) {
  if (!dump.is_dump) return;
  std::string text = fmt::format("rank {} has nothing unfinished", dump.rank);
  if (entry != nullptr)
    text = fmt::format("entry {} is the oldest that rank {} has not finished", entry->record, dump.rank);
  else if (!dump.entries.empty())
    text += fmt::format(", up to its last entry, {}", dump.entries.back().record);
  process.provenance.citations.push_back({Citation::Topic::kWait, dump.path, 0, text});
}

// Returns the oldest unfinished entry. A stream is taken to run them in the order of their calls.
const Entry* add_batches(const RecordedRank& rank) {
  constexpr size_t kMostBatches = 256;
  Process& process = *rank.process;
  const Entry* oldest = nullptr;
  for (const Entry& entry : rank.recording->entries) {
    const Member* member = process.member(rank.member_ids[entry.group]);
    if (entry.operation.progress == Progress::kFinished || member == nullptr) continue;
    if (oldest == nullptr) oldest = &entry;
    if (!entry.is_understood || process.batches.size() == kMostBatches) continue;
    if (!entry.joins_previous || process.batches.empty()) {
      process.batches.emplace_back();
      if (process.batches.size() > 1) process.batches.back().behind = {process.batches.size() - 2};
    } else if (!is_transfer(entry.operation.kind)) {
      continue;
    }
    const Operation* listed =
        is_transfer(entry.operation.kind) ? nullptr : member->collective(entry.operation.sequence);
    process.batches.back().items.push_back({member->id, listed != nullptr ? *listed : entry.operation});
  }
  return oldest;
}

// A copied file has lost its time of writing. Then assume the whole timeout, after which most dumps are written.
int64_t length_of_wait(const Recording& recording, const Entry& oldest) {
  const int64_t until_written_ns = recording.written_ns - oldest.operation.called_ns;
  return until_written_ns < -kSecond ? oldest.timeout_ns : std::clamp<int64_t>(until_written_ns, 0, oldest.timeout_ns);
}

}  // namespace

void add_recorded_waits(std::span<const RecordedRank> ranks) {
  std::map<uint64_t, uint64_t> settled = settled_collectives(ranks);
  for (const RecordedRank& rank : ranks) {
    if (rank.recording == nullptr) continue;
    Process& process = *rank.process;
    const Entry* oldest = add_batches(rank);
    cite(*rank.recording, oldest, process);
    process.progress_ns[0] = rank.recording->last_call_ns();
    process.last_seen_ns = std::max(process.last_seen_ns, rank.recording->last_call_ns());
    if (oldest == nullptr) continue;
    const Operation& operation = oldest->operation;
    const int64_t length_ns = length_of_wait(*rank.recording, *oldest);
    Wait wait{.kind = process.batches.empty() ? WaitKind::kInLibrary : WaitKind::kGpu,
              .site = operation.site,
              .since_ns = operation.called_ns,
              .seen_ns = operation.called_ns + length_ns,
              .is_open = false};
    // If other ranks have finished this rank's oldest unfinished collective, its own GPU has stopped, and the
    // operations queued behind do not matter.
    const bool has_stopped = !is_transfer(operation.kind) &&
                             operation.sequence <= settled[process.member(rank.member_ids[oldest->group])->identity];
    for (size_t i = 1; has_stopped && i < process.batches.size(); ++i) process.batches[i].behind = {0};
    if (!process.batches.empty()) wait.batches = {has_stopped ? 0 : process.batches.size() - 1};
    process.waits.push_back(wait);
    process.last_seen_ns = std::max(process.last_seen_ns, wait.seen_ns);
    // A file's time is coarse, so 95 % of the timeout is enough.
    if (length_ns >= oldest->timeout_ns / 20 * 19 && process.exceptions.empty()) process.gave_up_ns = wait.seen_ns;
  }
}

}  // namespace gputrace
