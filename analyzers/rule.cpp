#include "analyzers/rule.hpp"

#include <algorithm>

#include "analyzers/model/incidents.hpp"

namespace gputrace {

std::vector<OpenIncident> Diagnosis::open_incidents() const {
  std::vector<OpenIncident> open;
  for (const auto& process : job.processes) {
    for (const Incident& incident : process->incidents) {
      if (!incident.second_hand && !is_claimed(incident)) open.push_back({*process, incident});
    }
  }
  return open;
}

const Incident* Diagnosis::open_incident(const Process& process) const {
  for (const Incident& incident : process.incidents) {
    if (!incident.second_hand && !is_claimed(incident)) return &incident;
  }
  return nullptr;
}

void Diagnosis::report(Finding finding) {
  finding.rule = current_rule->name;
  findings.push_back(std::move(finding));
}

void Diagnosis::report(const OpenIncident& open, Finding finding, int ordinal) {
  const Incident& incident = open.incident;
  claim(incident);
  finding.severity = std::max(finding.severity, incident.severity);
  if (incident.call != nullptr && !incident.call_is_certain) finding.confidence = Confidence::kProbable;
  // A rank answers for its loader workers.
  const bool serves_rank =
      incident.relayed && !open.process.rank && open.process.parent != nullptr && open.process.parent->rank;
  if (finding.culprits.empty()) finding.culprits = {{serves_rank ? open.process.parent : &open.process, ordinal}};
  if (finding.place.process == nullptr) finding.place = {&open.process, incident.site()};
  if (!finding.merge_key) finding.merge_key = "";
  if (const Failure* outer = incident.wrapper != nullptr ? incident.wrapper : incident.exception;
      outer != nullptr && outer->head.kind == wire::FailureKind::kShown) {
    finding.shown_ns = incident.time_ns;
    finding.cell = outer->cell;
    finding.data.emplace_back("cell", outer->cell);
  }
  report(std::move(finding));
}

void Diagnosis::account_for(const Process& process) {
  if (accounted_for.insert(&process).second && is_victim_of_wait(process)) claim(process.incidents.front());
}

bool Diagnosis::has_found(std::string_view rule) const {
  return std::any_of(findings.begin(), findings.end(), [&](const Finding& finding) { return finding.rule == rule; });
}

Finding* Diagnosis::error_blaming(const Process& process) {
  for (Finding& finding : findings) {
    const bool blames = std::any_of(finding.culprits.begin(), finding.culprits.end(),
                                    [&](const Culprit& culprit) { return culprit.process == &process; });
    if (finding.severity == Severity::kError && blames) return &finding;
  }
  return nullptr;
}

std::string Diagnosis::where(const Process& process, wire::Site site) const {
  const std::optional<Frame> frame = locator.location(process, site);
  return frame ? short_location(process, *frame) : "an unknown place";
}

std::string short_location(const Process& process, const Frame& frame) {
  if (frame.file.empty()) return fmt::format("{} in {}", bare_function_name(frame.function), base_name(frame.library));
  std::string_view file = frame.file;
  for (const auto& command : process.trace.all<wire::Command>()) {
    const std::string directory = fmt::format("{}/", process.trace.text(command.directory));
    if (file.starts_with(directory)) file.remove_prefix(directory.size());
  }
  if (contains(file, "/ipykernel_")) return fmt::format("cell line {}", frame.line);
  return fmt::format("{}:{}", file.size() > 32 ? base_name(file) : file, frame.line);
}

}  // namespace gputrace
