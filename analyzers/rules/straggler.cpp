#include <algorithm>

#include "analyzers/rules/rule.hpp"

namespace gputrace {
namespace {

constexpr int64_t kNoticeable = kSecond / 50;
constexpr size_t kSamples = 200;
constexpr size_t kEnough = 8;

// Creation returns on all ranks at about the same moment, so times since then can be compared across hosts.
bool check_communicator(const Communicator& communicator, Findings& found) {
  const Members& members = communicator.members;
  uint64_t latest = UINT64_MAX;
  for (const Member* member : members) {
    if (member->created_ns == 0) return false;
    latest = std::min(latest, member->collective_count);
  }
  std::map<const Member*, std::vector<int64_t>> delays;
  size_t uneven = 0;
  for (uint64_t sequence = latest; sequence > 1 && latest - sequence < kSamples; --sequence) {
    std::pair<int64_t, const Member*> last{INT64_MIN, nullptr}, second = last;
    for (const Member* member : members) {
      const Operation* operation = member->collective(sequence);
      if (operation == nullptr) return false;
      second = std::max(second, {operation->called_ns - member->created_ns, member});
      if (second > last) std::swap(second, last);
    }
    if (last.first - second.first < kNoticeable) continue;
    ++uneven;
    delays[last.second].push_back(last.first - second.first);
  }
  for (auto& [member, late] : delays) {
    if (late.size() < kEnough || late.size() * 10 < uneven * 9) continue;
    std::sort(late.begin(), late.end());
    found.push_back(
        {.severity = Severity::kNote,
         .category = Category::kUnknown,
         .summary = fmt::format("{} on {} was the last to reach {} of {} uneven collectives, typically by {}",
                                name_of(*member->process), member->process->host, late.size(), uneven,
                                duration(late[late.size() / 2])),
         .fix = "compare its data loading, logging and CPU load with the other ranks'",
         .data = {{"median_delay_ms", late[late.size() / 2] / 1'000'000}, {"late_collectives", late.size()}},
         .culprits = {{member->process, member->device}}});
    return true;
  }
  return false;
}

Findings check(const Analysis& analysis) {
  Findings found;
  for (const Communicator& communicator : analysis.job.communicators) {
    const bool spans_processes = communicator.members.front()->process != communicator.members.back()->process;
    if (spans_processes && check_communicator(communicator, found)) break;
  }
  return found;
}

}  // namespace

extern const Rule kStraggler{
    .name = "straggler",
    .meaning =
        "One rank's host reaches the collectives last nearly every time, by 20 ms or more, so the others wait for it.",
    .example = "Rank 0 writes a log line to a slow file system at every step.",
    .fix = "Find what that rank's CPU does that the others' do not.",
    .data = "median_delay_ms, late_collectives",
    .depth = Depth::kObservation,
    .check = check};

}  // namespace gputrace
