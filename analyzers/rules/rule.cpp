#include "analyzers/rules/rule.hpp"

#include <algorithm>

#include "analyzers/knowledge/installed_code.hpp"

namespace gputrace {
namespace {

// The message's last line, or the end of that line if it is long.
std::string_view end_of(std::string_view message) {
  constexpr size_t kLongest = 240;
  message = slice(message, 0, message.find("\nException raised from "));
  message = slice(message, 0, message.find_last_not_of(" \n") + 1);
  const std::string_view line = slice(message, message.rfind('\n') + 1);
  if (line.size() <= kLongest) return line;
  const std::string_view end = slice(line, line.size() - kLongest);
  return slice(end, end.find(' ') + 1);
}

std::vector<Failing> own_incidents_of(const Job& job, bool traced) {
  std::vector<Failing> own;
  for (const auto& process : job.processes) {
    for (const Incident& incident : process->incidents) {
      if (incident.kind == Incident::Kind::kOwn && process->provenance.is_traced == traced)
        own.push_back({*process, incident});
    }
  }
  return own;
}

}  // namespace

std::vector<Failing> Analysis::own_incidents() const { return own_incidents_of(job, true); }

std::vector<Failing> Analysis::logged_incidents() const { return own_incidents_of(job, false); }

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

void add_traceback(const Analysis& analysis, const Failing& failing, Finding& finding) {
  const auto& [process, incident] = failing;
  if (incident.exception == nullptr) return;
  const auto tell = [&](std::string_view lead, std::string_view text) {
    const std::string told = finding.summary + join(finding.evidence, "\n", SIZE_MAX);
    if (!text.empty() && !contains(told, text)) finding.evidence.push_back(fmt::format("{}{}", lead, text));
  };
  // CUDA's and NCCL's error messages end in generic advice, which is not worth quoting.
  const bool is_cited = !process.provenance.is_traced && (incident.exception->printed_result || incident.nccl_cause);
  if (incident.call == nullptr && !is_cited) tell("the message ends: ", end_of(incident.message()));

  const Place caller = incident.wrapper != nullptr      ? Place{&process, incident.wrapper->site}
                       : incident.relayed_as != nullptr ? Place{incident.relayed_by, incident.relayed_as->site}
                                                        : Place{};
  if (caller.process == nullptr) return;
  const Exception& outer = incident.wrapper != nullptr ? *incident.wrapper : *incident.relayed_as;
  tell(fmt::format("it came to light at {}, as: ", analysis.where(*caller.process, caller.site)),
       first_line(outer.message));
  const std::optional<Frame> own = analysis.locator.location(*finding.place.process, finding.place.site);
  const std::optional<Frame> callers = analysis.locator.location(*caller.process, caller.site);
  if ((!own || is_installed(own->file)) && callers && !is_installed(callers->file)) finding.place = caller;
}

Finding about(const Failing& failing, Finding finding, int ordinal) {
  const auto& [process, incident] = failing;
  finding.severity = std::max(finding.severity, incident.severity);
  if (incident.call != nullptr && !incident.call_is_certain) finding.confidence = Confidence::kProbable;
  // A DataLoader worker's failure is blamed on the rank that owns the worker.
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
