#include "analyzers/diagnose.hpp"

#include <algorithm>

#include "analyzers/model/threads.hpp"
#include "tracer/format/hash.hpp"

namespace gputrace {

// clang-format off
#define RULES(X) \
  X(kGpuFault) X(kForkAfterInit) X(kWrongDeviceOperand) X(kDelayedError) \
  X(kCpuOnlyBuild) X(kDriverTooOld) X(kPtxTooNew) X(kNoKernelImage) X(kLibraryConflict) \
  X(kMaskSetTooLate) X(kMaskMalformed) X(kInvalidOrdinal) X(kWrongDeviceStream) \
  X(kReplicaShapeMismatch) X(kDeviceAssert) X(kDuplicateGpu) X(kOutOfMemory) \
  X(kCollectiveMismatch) X(kP2pMismatch) X(kDeadRank) X(kNetworkError) \
  X(kMissingRank) X(kDeadlock) X(kStalledCollective) X(kUnexplainedFailure) \
  X(kStrayContext) X(kIdleGpu) X(kStraggler) X(kJitFallback) \
  X(kOrdinalRemap)
// clang-format on

#define DECLARE(name) extern const Rule name;
RULES(DECLARE)

namespace {

// These judge only what they see: a call's own result, or stacks. The others also reason from what did not happen.
bool needs_no_history(const Rule* rule) {
  return rule == &kGpuFault || rule == &kDeviceAssert || rule == &kNetworkError || rule == &kMissingRank;
}

// One finding for all the processes that went wrong in the same way.
std::vector<Finding> merge_alike(std::vector<Finding> findings, const Job& job) {
  std::vector<Finding> merged;
  std::map<std::string, size_t> index_of;
  for (Finding& finding : findings) {
    const std::string place = finding.location ? fmt::format("{}:{}:{}", finding.location->file, finding.location->line,
                                                             finding.location->function)
                                               : "";
    const std::string key = fmt::format("{}|{}|{}|{}", finding.rule, static_cast<int>(finding.severity), place,
                                        finding.merge_key.value_or(""));
    const size_t index = finding.merge_key ? index_of.emplace(key, merged.size()).first->second : merged.size();
    if (index == merged.size())
      merged.push_back(std::move(finding));
    else
      merged[index].culprits.insert(merged[index].culprits.end(), finding.culprits.begin(), finding.culprits.end());
  }
  const auto workers = std::count_if(job.processes.begin(), job.processes.end(),
                                     [](const auto& process) { return !process->is_launcher; });
  for (Finding& finding : merged) {
    if (!finding.merge_key || finding.culprits.empty() || (workers < 2 && job.world_size < 2)) continue;
    Processes others;
    for (const Culprit& culprit : finding.culprits) {
      if (culprit.process != finding.culprits.front().process) others.push_back(culprit.process);
    }
    finding.summary = fmt::format("{}: {}", name_of(*finding.culprits.front().process), finding.summary);
    if (!others.empty()) finding.summary += fmt::format("; likewise {}", names_of(others));
  }
  return merged;
}

}  // namespace

std::span<const Rule* const> all_rules() {
#define ADDRESS(name) &name,
  static const Rule* const rules[] = {RULES(ADDRESS)};
  return rules;
}

const Rule* rule_named(std::string_view name) {
  for (const Rule* rule : all_rules()) {
    if (rule->name == name) return rule;
  }
  return nullptr;
}

std::vector<Finding> diagnose(const Job& job, Locator& locator) {
  Diagnosis diagnosis(job, locator);
  const bool lacks_history = std::any_of(job.processes.begin(), job.processes.end(),
                                         [](const auto& process) { return started_late(process->trace); });
  for (const Rule* rule : all_rules()) {
    if (lacks_history && !needs_no_history(rule)) continue;
    diagnosis.current_rule = rule;
    rule->check(diagnosis);
  }
  for (Finding& finding : diagnosis.findings) {
    if (finding.place.process != nullptr)
      finding.location = locator.location(*finding.place.process, finding.place.site);
    // Stable across runs, hosts and edits elsewhere in the file.
    const std::string place =
        finding.location ? fmt::format("{}:{}", base_name(finding.location->file), finding.location->function) : "";
    finding.fingerprint = fmt::format("{:016x}", hash_text(place, hash_text(finding.rule)));
    if (finding.confidence == Confidence::kProbable && !mentions(finding.summary, {"probably"}))
      finding.evidence.emplace_back("this is probably the cause, but the trace does not prove it");
  }
  std::vector<Finding> findings = merge_alike(std::move(diagnosis.findings), job);
  std::stable_sort(findings.begin(), findings.end(), [](const Finding& a, const Finding& b) {
    return std::pair(a.severity, b.shown_ns) < std::pair(b.severity, a.shown_ns);
  });
  return findings;
}

}  // namespace gputrace
