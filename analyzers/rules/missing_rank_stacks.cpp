#include "analyzers/rules/missing_rank_stacks.hpp"

#include "analyzers/model/threads.hpp"

namespace gputrace {
namespace {

using ByPlace = std::map<std::string, Processes>;

// "ranks 0, 2-3 wait at train.py:33"
std::string clauses(const ByPlace& groups, std::string_view singular, std::string_view plural) {
  std::vector<std::string> parts;
  for (const auto& [place, processes] : groups)
    parts.push_back(fmt::format("{} {} at {}", names_of(processes), processes.size() == 1 ? singular : plural, place));
  return join(parts, "; ", 3);
}

}  // namespace

void add_present_place(const Diagnosis& diagnosis, const Process& process, Finding& finding) {
  const auto thread = main_thread(process.trace);
  if (!thread || !diagnosis.locator.location(process, thread->site)) return;
  finding.place = {&process, thread->site};
  finding.evidence.push_back(fmt::format("{} is now at {}", name_of(process), diagnosis.where(process, thread->site)));
}

void check_waiting_stacks(Diagnosis& diagnosis) {
  ByPlace waiting, elsewhere;
  Processes waiters;
  Finding finding{.severity = Severity::kWarning, .confidence = Confidence::kProbable};
  std::vector<Place> others;
  for (const auto& process : diagnosis.job.processes) {
    if (!process->rank || process->state != State::kRunning) continue;
    if (!is_snapshot_only(process->trace) && !started_late(process->trace)) continue;
    if (const auto thread = waiting_thread(process->trace); thread && thread->still_ns >= kLongWait) {
      waiting[diagnosis.where(*process, thread->site)].push_back(process.get());
      waiters.push_back(process.get());
    } else if (const auto main = main_thread(process->trace)) {
      others.push_back({process.get(), main->site});
    }
  }
  for (const Place& other : others) {
    const std::string place = diagnosis.where(*other.process, other.site);
    // It has reached the same line, only later.
    if (waiting.contains(place)) continue;
    elsewhere[place].push_back(other.process);
    finding.culprits.push_back({other.process});
    if (finding.place.process == nullptr) finding.place = other;
  }
  if (waiting.empty() || elsewhere.empty()) return;
  finding.summary = fmt::format("{}; {}, and probably what the wait is for", clauses(waiting, "waits", "wait"),
                                clauses(elsewhere, "is", "are"));
  finding.evidence = {fmt::format("{} stayed inside CUDA, NCCL or torch.distributed, without progress, for at least {}",
                                  names_of(waiters), duration(kLongWait)),
                      "this comes from stacks alone; under `gputrace run` the collective would be known too"};
  finding.fix =
      "find out what keeps it at that line (a branch that only it takes, slow data, a lock); every rank must reach "
      "every collective";
  finding.data.emplace_back("last_seen_at", diagnosis.where(*finding.place.process, finding.place.site));
  finding.data.emplace_back("waiting_ranks", ranks_of(waiters));
  diagnosis.report(finding);
}

}  // namespace gputrace
