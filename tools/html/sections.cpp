#include "tools/html/sections.hpp"

#include <algorithm>

#include "analyzers/describe/ranks.hpp"

namespace gputrace {

const Wait* wait_of(const Process& process) {
  const auto found = std::ranges::min_element(process.waits, {}, &Wait::grip);
  return found != process.waits.end() && !is_gone(process) ? &*found : nullptr;
}

Roles::Roles(const Report& report) {
  // Pictures show no culprits or waiters unless the report has found a problem.
  if (!report.has_problems()) return;
  for (const Gathering* gathering : report.waits->missed_gatherings()) waited_on.insert(gathering->communicator);
  for (const auto& process : report.job->processes) {
    if (report.waits->any_wait_ns(*process) > 0) waiters.insert(process.get());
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

const std::string& Places::of(const Process& process, Site site) {
  const auto [known, is_new] = known_.try_emplace({process.provenance.token, process.pid, site.native, site.python});
  if (const auto frame = is_new ? locator_.location(process, site) : std::nullopt)
    known->second = short_location(process, *frame);
  return known->second;
}

}  // namespace gputrace
