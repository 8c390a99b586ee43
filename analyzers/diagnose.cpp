#include "analyzers/diagnose.hpp"

#include <algorithm>

#include "analyzers/blame/outcome.hpp"
#include "analyzers/rules/printed_errors.hpp"

namespace gputrace {

// clang-format off
#define RULES(X) \
  X(kCaptureViolation) X(kGroupMismatch) X(kLaunchLimit) X(kUnsynchronizedGradients) X(kHostLimit) \
  X(kMemoryGrowth) X(kStraggler) X(kSlowStep) \
  X(kCollectiveMismatch) X(kCpuOnlyBuild) X(kDeadRank) X(kDeadlock) X(kDelayedError) X(kDeviceAssert) \
  X(kDriverTooOld) X(kDuplicateGpu) X(kForkAfterInit) X(kGpuFault) X(kIdleGpu) X(kInvalidOrdinal) X(kJitFallback) \
  X(kLibraryConflict) X(kMaskMalformed) X(kMaskSetTooLate) X(kMissingRank) X(kNetworkError) X(kNoKernelImage) \
  X(kOrdinalRemap) X(kOutOfMemory) X(kP2pMismatch) X(kPtxTooNew) X(kReplicaShapeMismatch) X(kStalledCollective) \
  X(kStalledJob) X(kStalledKernel) X(kStrayContext) X(kUnexplainedFailure) X(kWrongDeviceOperand) \
  X(kWrongDeviceStream) X(kCudaUnavailable)
// clang-format on

#define DECLARE(name) extern const Rule name;
RULES(DECLARE)

namespace {

void add_gaps_of_history(const Job& job, std::vector<Gap>& gaps) {
  Processes untraced, late;
  for (const auto& process : job.processes) {
    if (!process->provenance.shows_calls && process->provenance.is_traced) untraced.push_back(process.get());
    if (!process->provenance.shows_history) late.push_back(process.get());
  }
  std::vector<std::string> checked;
  for (const Rule* rule : all_rules()) {
    if (!rule->needs_history) checked.emplace_back(rule->name);
  }
  if (!late.empty()) {
    gaps.push_back(
        {"late-start", ranks_of(late),
         fmt::format("{}: recorded only during injection, and only calls to imported functions; earlier allocations, "
                     "modules, communicators and exceptions are unknown, so only {} were checked",
                     names_of(late), join(checked))});
  }
  if (untraced.empty()) return;
  gaps.push_back({"untraced", ranks_of(untraced),
                  fmt::format("{}: no call was recorded, so only stacks were judged; `gputrace run` records calls",
                              names_of(untraced))});
}

}  // namespace

std::span<const Rule* const> all_rules() {
#define ADDRESS(name) &name,
  static const std::vector<const Rule*> rules = [] {
    std::vector<const Rule*> listed{RULES(ADDRESS)};
    std::ranges::stable_sort(listed, {}, &Rule::depth);
    return listed;
  }();
  return rules;
}

const Rule* rule_named(std::string_view name) {
  const auto found = std::ranges::find(all_rules(), name, &Rule::name);
  return found != all_rules().end() ? *found : nullptr;
}

Diagnosis diagnose(const Job& job, Locator& locator) {
  Diagnosis diagnosis{WaitGraph(job)};
  const Analysis analysis{job, diagnosis.waits, locator};
  const bool has_history =
      std::ranges::all_of(job.processes, [](const auto& process) { return process->provenance.shows_history; });
  const bool has_traces = job.has_traces();
  std::vector<Proposal> proposals;
  for (const Rule* rule : all_rules()) {
    if (rule->needs_history && !has_history) continue;
    Findings found = rule->reads_logs || has_traces ? rule->check(analysis) : Findings();
    std::ranges::move(printed_errors(analysis, rule->name), std::back_inserter(found));
    for (Finding& finding : found) {
      finding.rule = rule->name;
      proposals.push_back({std::move(finding), rule->depth});
    }
  }
  diagnosis.findings = resolve(job, diagnosis.waits, locator, std::move(proposals));

  const bool is_stuck_for_good = std::ranges::any_of(diagnosis.findings, [](const Finding& finding) {
    return finding.severity == Severity::kError && !finding.explains.standstills.empty();
  });
  diagnosis.ending = ending_of(job, diagnosis.waits, is_stuck_for_good);
  diagnosis.gaps = find_gaps(job, diagnosis.waits, diagnosis.findings, diagnosis.ending);
  add_gaps_of_history(job, diagnosis.gaps);
  return diagnosis;
}

}  // namespace gputrace
