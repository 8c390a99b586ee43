// What a rule is, and what it works with. A new rule is a file in this folder and a name in diagnose.cpp.
#pragma once

#include <span>

#include "analyzers/blame/resolver.hpp"
#include "analyzers/blame/time.hpp"
#include "analyzers/describe/ranks.hpp"
#include "analyzers/profile/losses.hpp"

namespace gputrace {

// An incident with its process.
struct Failing {
  const Process& process;
  const Incident& incident;
};

// All that a rule may look at. It sees no other rule's findings.
struct Analysis {
  const Job& job;
  const WaitGraph& waits;
  Locator& locator;

  // The incidents that traced processes caused themselves: no timeouts, and nothing second-hand.
  std::vector<Failing> own_incidents() const;
  // Likewise of the processes that left no trace, and so have only their messages.
  std::vector<Failing> logged_incidents() const;
  // "train.py:33", or "an unknown place".
  std::string where(const Process& process, Site site) const { return gputrace::where(locator, process, site); }
  // Whether waits have been ended by a timeout, which makes them a hang and not just long.
  bool timed_out(const std::vector<Waiter>& waiters) const;
  // Where steps lose time. That is slow to work out for a large job, so the rules share one answer.
  const std::vector<Loss>& losses() const {
    if (!known_losses) known_losses = losses_of(job, locator);
    return *known_losses;
  }

  mutable std::optional<std::vector<Loss>> known_losses{};
};

// The latest incident that the process caused itself.
inline const Incident* own_incident(const Process& process) { return process.incident_of(Incident::Kind::kOwn); }

// Marks the finding as explaining the incident, and takes the culprit and place from the incident if it has none.
Finding about(const Failing& failing, Finding finding, int ordinal = kNoDevice);

// Adds the traceback's details that the finding lacks. If the finding's place is not in user code, moves it to the
// caller.
void add_traceback(const Analysis& analysis, const Failing& failing, Finding& finding);

// What a failed creation of the communicator explains: its members' standstill, and their failures since it began.
Explains everything_on(const Communicator& communicator);

struct Rule {
  std::string_view name;
  // These four are what `gputrace explain` and docs/rules.md show.
  std::string_view meaning;
  std::string_view example;
  std::string_view fix;
  std::string_view data;

  Depth depth;
  bool means_hang = false;         // Ranks are waiting for as long as the rule's finding holds.
  bool foretells_failure = false;  // If set, the rule's warning is printed while the job still runs.
  // The rule also reasons from what did not happen, which evidence that starts in the middle of a job cannot show.
  bool needs_history = true;
  bool lists_evidence_of_notes = false;
  bool reads_logs = false;  // `check` works without a trace. Other rules may have a row in printed_errors.cpp.
  // The rule asks for a fix of the job, but a faulty or misconfigured host gives the same finding. `gputrace summary`
  // counts these.
  bool may_be_the_machines = false;
  Findings (*check)(const Analysis&);
};

}  // namespace gputrace
