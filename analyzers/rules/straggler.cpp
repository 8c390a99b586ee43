#include <algorithm>
#include <cmath>

#include "analyzers/rules/shared/lost_time.hpp"

namespace gputrace::rules::straggler {
namespace {

constexpr int64_t kNoticeable = kSecond / 50;
constexpr int64_t kMostDrift = 10'000;  // Two hosts' clocks differ in rate by one part in this many at most.
constexpr size_t kSamples = 200;
constexpr size_t kEnough = 8;

// For a trace without step times, or a job without steps.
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
    const bool may_be_drift = last.second->process->host != second.second->process->host;
    if (last.first - second.first < kNoticeable + (may_be_drift ? last.first / kMostDrift : 0)) continue;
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

Finding describe_loss(const Analysis& analysis, const Loss& loss) {
  Finding finding = finding_for(analysis, loss);
  const bool in_turn = loss.who == Loss::Who::kRanksInTurn;
  const std::string who = in_turn ? "now one rank and now another" : names_of(loss.culprits);
  const std::string host = loss.culprits.size() == 1 ? " on " + loss.shown->host : "";
  finding.summary = fmt::format("{}{} {} up the others for {} of the time, by {}", who, host,
                                loss.culprits.size() > 1 ? "hold" : "holds", share_words(loss), cause_words(loss));
  if (in_turn) {
    finding.evidence.push_back(fmt::format("some rank was late in {:.0f} of those steps, by {} on average",
                                           loss.late_steps, fine_duration(loss.ns * loss.steps / loss.late_steps)));
  }
  finding.data.emplace_back("in_turn", in_turn);
  finding.data.emplace_back("median_delay_ms", std::llround(loss.ns * loss.steps / loss.late_steps / 1e6));
  finding.data.emplace_back("late_collectives", std::llround(loss.late_steps));
  return finding;
}

Findings check(const Analysis& analysis) {
  Findings found;
  for (const Loss& loss : analysis.losses()) {
    if (loss.who != Loss::Who::kAll) found.push_back(describe_loss(analysis, loss));
  }
  for (const Communicator& communicator : analysis.job.communicators) {
    const Process* first = communicator.members.front()->process;
    const bool spans_processes = first != communicator.members.back()->process;
    if (spans_processes && first->time.measured_steps == 0 && check_communicator(communicator, found)) break;
  }
  return found;
}

}  // namespace

extern const Rule kRule{
    .name = "straggler",
    .meaning =
        "Some ranks are late in most steps, or different ones in turn, and the others wait for them. The cause is on "
        "their host, with the line, or on their GPU. It is a warning if a fifth of the time or more is lost, and "
        "otherwise a note. Only durations are compared, so the hosts' clocks need not agree.",
    .example = "Rank 3 reads its share of the data from a slow disk, and 63 GPUs wait for it at every step.",
    .fix = "It depends on the cause, which the finding names. `gputrace steps` compares the ranks.",
    .data =
        "median_delay_ms, late_collectives; if the trace has step times, also in_turn, cause (as for slow-step), "
        "lost_percent, lost_ms, step_ms, steps, since_step",
    .depth = Depth::kObservation,
    .may_be_the_machines = true,
    .check = check};

}  // namespace gputrace::rules::straggler
