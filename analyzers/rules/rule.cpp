#include "analyzers/rules/rule.hpp"

#include <algorithm>

namespace gputrace {

std::vector<Failing> Analysis::own_incidents() const {
  std::vector<Failing> own;
  for (const auto& process : job.processes) {
    for (const Incident& incident : process->incidents) {
      if (incident.kind == Incident::Kind::kOwn) own.push_back({*process, incident});
    }
  }
  return own;
}

bool Analysis::timed_out(const std::vector<Waiter>& waiters) const {
  return job.was_timed_out() ||
         std::ranges::any_of(waiters, [](const Waiter& waiter) { return waiter.process->gave_up_ns.has_value(); });
}

Explains everything_on(const Communicator& communicator) {
  Explains explains{.standstills = processes_of(communicator.members)};
  for (const Member* member : communicator.members) {
    for (const Incident& incident : member->process->incidents) {
      if (incident.time_ns >= member->began_ns) explains.incidents.push_back(&incident);
    }
  }
  return explains;
}

Finding about(const Failing& failing, Finding finding, int ordinal) {
  const auto& [process, incident] = failing;
  finding.severity = std::max(finding.severity, incident.severity);
  if (incident.call != nullptr && !incident.call_is_certain) finding.confidence = Confidence::kProbable;
  // A rank answers for its loader workers.
  const bool serves_rank = incident.relayed && !process.rank && process.parent != nullptr && process.parent->rank;
  const Process* answerable = serves_rank ? process.parent : &process;
  if (finding.culprits.empty()) finding.culprits = {{answerable, ordinal}};
  if (finding.place.process == nullptr) finding.place = {&process, incident.site()};
  if (!finding.merge_key) finding.merge_key = "";
  finding.explains.incidents.push_back(&incident);
  if (finding.severity == Severity::kError && !incident.survived) finding.explains.standstills = {&process, answerable};

  const Exception* outer = incident.wrapper != nullptr ? incident.wrapper : incident.exception;
  if (outer != nullptr && outer->how == Raised::kShown) {
    finding.shown_ns = incident.time_ns;
    finding.cell = outer->cell;
    finding.data.emplace_back("cell", outer->cell);
  }
  return finding;
}

}  // namespace gputrace
