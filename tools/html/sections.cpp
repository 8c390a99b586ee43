#include "tools/html/sections.hpp"

#include <algorithm>

#include "analyzers/describe/ranks.hpp"

namespace gputrace {

const Unfinished* awaited_by(const Process& process) {
  const auto found = std::find_if(process.unfinished.begin(), process.unfinished.end(),
                                  [](const Unfinished& operation) { return operation.awaited; });
  return found != process.unfinished.end() && !process.succeeded() ? &*found : nullptr;
}

Roles::Roles(const Report& report) {
  // A picture accuses nobody whom the findings do not.
  if (!report.has_problems()) return;
  waits = find_waits(*report.job);
  for (const Wait& wait : waits) {
    for (const Process* process : waiters_of(wait)) waiters.insert(process);
  }
  for (const auto& process : report.job->processes) {
    if (awaited_by(*process) != nullptr) waiters.insert(process.get());
  }
  for (const Finding& finding : report.findings) {
    if (finding.suppressed || finding.severity == Severity::kNote) continue;
    for (const Culprit& culprit : finding.culprits) {
      culprits.insert(culprit.process);
      if (culprit.ordinal >= 0) blamed_gpus.emplace(culprit.process, culprit.ordinal);
    }
  }
}

std::string_view Roles::of(const Process& process) const {
  if (culprits.contains(&process)) return "culprit";
  if (waiters.contains(&process)) return "waiting";
  return process.ended() && !process.succeeded() ? "failed" : "fine";
}

const std::string& Places::of(const Process& process, const Trace& trace, wire::Site site) {
  const auto [known, is_new] = known_.try_emplace({&process, site.native, site.python});
  if (const auto frame = is_new ? locator_.location(trace, site) : std::nullopt)
    known->second = short_location(process, *frame);
  return known->second;
}

}  // namespace gputrace
