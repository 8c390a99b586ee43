#include "analyzers/diagnose.hpp"

#include <algorithm>

#include "analyzers/blame/outcome.hpp"
#include "analyzers/rules/printed_errors.hpp"

namespace gputrace {

// clang-format off
#define RULES(X) \
  X(capture_violation) X(group_mismatch) X(launch_limit) X(unsynchronized_gradients) X(host_limit) X(memory_growth) \
  X(straggler) X(slow_step) X(collective_mismatch) X(cpu_only_build) X(dead_rank) X(deadlock) X(delayed_error) \
  X(device_assert) X(driver_too_old) X(duplicate_gpu) X(fork_after_init) X(gpu_fault) X(idle_gpu) X(invalid_ordinal) \
  X(jit_fallback) X(library_conflict) X(mask_malformed) X(mask_set_too_late) X(missing_rank) X(network_error) \
  X(no_kernel_image) X(ordinal_remap) X(out_of_memory) X(p2p_mismatch) X(ptx_too_new) X(replica_shape_mismatch) \
  X(stalled_collective) X(stalled_job) X(stalled_kernel) X(stray_context) X(unexplained_failure) \
  X(wrong_device_operand) X(wrong_device_stream) X(cuda_unavailable)
// clang-format on

#define DECLARE(name)      \
  namespace rules::name {  \
  extern const Rule kRule; \
  }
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
#define ADDRESS(name) &rules::name::kRule,
  static const std::vector<const Rule*> sorted = [] {
    std::vector<const Rule*> listed{RULES(ADDRESS)};
    std::ranges::stable_sort(listed, {}, &Rule::depth);
    return listed;
  }();
  return sorted;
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
      finding.may_be_the_machines |= rule->may_be_the_machines;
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
