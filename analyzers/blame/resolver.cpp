#include "analyzers/blame/resolver.hpp"

#include <algorithm>
#include <csignal>
#include <span>

#include "analyzers/blame/citations.hpp"
#include "analyzers/blame/reasons.hpp"
#include "analyzers/describe/waits.hpp"
#include "tracer/format/hash.hpp"

namespace gputrace {
namespace {

bool was_cut_short(const Process& process) {
  const bool lost_its_peers = process.gave_up_ns || process.incident_of(Incident::Kind::kLostPeer) != nullptr;
  const bool was_stopped = process.fate == Fate::kStoppedByLauncher || process.fate == Fate::kStoppedFromOutside ||
                           process.fate == Fate::kVanished;
  return (process.rank || !process.members.empty()) && !process.was_replaced && (lost_its_peers || was_stopped);
}

// Identifies a fault across runs: by the GPU for a hardware fault, and otherwise by the user's file and function, which
// do not change with the host or with edits elsewhere in the file.
std::string subject_of(const Finding& finding) {
  if (finding.category == Category::kHardware && !finding.culprits.empty()) {
    const auto& [process, ordinal] = finding.culprits.front();
    const Device* device = process->device(ordinal);
    if (device != nullptr && !device->uuid.empty()) return device->uuid;
    return fmt::format("{}/{}", process->host, device != nullptr ? device->pci_bus_id : "");
  }
  return finding.location ? fmt::format("{}:{}", base_name(finding.location->file), finding.location->function) : "";
}

class Resolver {
 public:
  Resolver(const Job& job, const WaitGraph& waits, Locator& locator) : job_(job), waits_(waits), locator_(locator) {}

  Findings resolve(std::vector<Proposal> proposals) {
    std::ranges::stable_sort(proposals, {}, &Proposal::depth);
    Findings kept;
    for (auto first = proposals.begin(); first != proposals.end();) {
      const auto last = std::find_if(first, proposals.end(),
                                     [&](const Proposal& other) { return other.finding.rule != first->finding.rule; });
      for (Finding& finding : fold({first, last})) kept.push_back(std::move(finding));
      first = last;
    }
    for (Finding& finding : kept) add_citations(finding);
    // Of a notebook's errors, the latest is the one that its user is looking at.
    std::ranges::stable_sort(kept, {},
                             [](const Finding& finding) { return std::pair(finding.severity, -finding.shown_ns); });
    return kept;
  }

 private:
  // Merges the proposals of one rule, and drops those that explain nothing new.
  Findings fold(std::span<Proposal> proposals) {
    Findings merged;
    std::map<std::string, size_t> index_of;
    for (auto& [finding, depth] : proposals) {
      if (!is_news(finding, depth)) continue;
      explained_.insert(finding.explains.incidents.begin(), finding.explains.incidents.end());
      locate(finding);
      const size_t index =
          finding.merge_key ? index_of.emplace(key_of(finding), merged.size()).first->second : merged.size();
      if (index != merged.size()) {
        absorb(merged[index], finding);
        continue;
      }
      merged.push_back(std::move(finding));
      if (!merged.back().merge_key) name_victims(merged.back(), depth);
    }
    for (Finding& finding : merged) {
      if (finding.merge_key) {
        name_victims(finding, proposals.front().depth);
        head_with_ranks(finding);
      }
      if (finding.severity == Severity::kError)
        std::ranges::copy(finding.culprit_processes(), std::inserter(blamed_, blamed_.end()));
    }
    return merged;
  }

  bool is_news(const Finding& finding, Depth depth) const {
    const auto& [incidents, standstills] = finding.explains;
    const auto is_covered = [&](const Process* process) { return covered_.contains(process); };
    if (!incidents.empty())
      return !std::ranges::all_of(incidents, [&](const Incident* one) { return explained_.contains(one); });
    // Ranks that are out of step on one communicator are out of step on their others too, so report only the first.
    if (depth == Depth::kDisagreement && std::ranges::any_of(standstills, is_covered)) return false;
    if (!standstills.empty()) return !std::ranges::all_of(standstills, is_covered);
    // Drop a warning about processes that an error already blames.
    const auto is_blamed = [&](const Culprit& culprit) { return blamed_.contains(culprit.process); };
    return depth != Depth::kObservation || finding.severity != Severity::kWarning || finding.culprits.empty() ||
           !std::ranges::all_of(finding.culprits, is_blamed);
  }

  static std::optional<uint64_t> step_of(const Finding& finding) {
    const std::vector<const Incident*>& incidents = finding.explains.incidents;
    const Process* process = finding.place.process;
    if (process == nullptr || (incidents.empty() && finding.explains.standstills.empty())) return std::nullopt;
    const auto own = std::ranges::find_if(
        process->incidents, [&](const Incident& incident) { return std::ranges::count(incidents, &incident) != 0; });
    return gputrace::step_of(*process, finding.place.site, own != process->incidents.end() ? own->time_ns : kAtTheEnd);
  }

  void locate(Finding& finding) const {
    if (finding.place.process != nullptr)
      finding.location = locator_.location(*finding.place.process, finding.place.site);
    if (!finding.step) finding.step = step_of(finding);
    finding.fingerprint = fmt::format("{:016x}", hash_text(subject_of(finding), hash_text(finding.rule)));
    const bool is_from_logs = rests_on_logs(job_, finding);
    if (is_from_logs) finding.confidence = Confidence::kProbable;
    if (finding.confidence == Confidence::kProbable && !mentions(finding.summary, {"probably"})) {
      finding.evidence.push_back(fmt::format("this is probably the cause, but {} not prove it",
                                             is_from_logs ? "logs and dumps do" : "the trace does"));
    }
  }

  static std::string key_of(const Finding& finding) {
    const Frame place = finding.is_alike_anywhere ? Frame{} : finding.location.value_or(Frame{});
    return fmt::format("{}|{}:{}:{}|{}", static_cast<int>(finding.severity), place.file, place.line, place.function,
                       finding.merge_key.value_or(""));
  }

  // One finding for all the processes that went wrong in the same way.
  static void absorb(Finding& into, const Finding& alike) {
    std::ranges::copy(alike.culprits, std::back_inserter(into.culprits));
    std::ranges::copy(alike.explains.standstills, std::back_inserter(into.explains.standstills));
  }

  void head_with_ranks(Finding& finding) const {
    const auto workers =
        std::ranges::count_if(job_.processes, [](const auto& process) { return !process->is_launcher; });
    if (finding.culprits.empty() || (workers < 2 && job_.rank_count() < 2)) return;
    const Process& first = *finding.culprits.front().process;
    if (first.provenance.is_only_its_gpu || (!first.rank && first.pid == 0)) return;
    Processes others = finding.culprit_processes();
    std::erase(others, finding.culprits.front().process);
    finding.summary = fmt::format("{}: {}", name_of(*finding.culprits.front().process), finding.summary);
    if (!others.empty()) finding.summary += fmt::format("; likewise {}", names_of(others));
  }

  void name_victims(Finding& finding, Depth depth) {
    const Processes& standstills = finding.explains.standstills;
    if (standstills.empty()) return;
    const WaitGraph::Fallout fallout = waits_.waiting_for(standstills);
    const Processes culprits = finding.culprit_processes();
    const std::set<const Process*> guilty(culprits.begin(), culprits.end());
    Processes waiting = processes_of(fallout.waiters), ended;
    for (const Process* process : standstills) {
      if (waits_.any_wait_ns(*process) > 0 && !guilty.contains(process)) waiting.push_back(process);
    }
    // Once one process has ended because of this fault, launchers and broken connections end the others.
    const auto has_ended_badly = [](const Process* process) {
      return process->fate == Fate::kFailed || process->gave_up_ns || process->fate == Fate::kLostPeer;
    };
    const bool ended_the_job = finding.severity == Severity::kError &&
                               (std::ranges::any_of(standstills, has_ended_badly) ||
                                std::ranges::any_of(waiting, has_ended_badly) || depth == Depth::kDeath);
    for (const auto& process : job_.processes) {
      if (ended_the_job && was_cut_short(*process) && !guilty.contains(process.get()) &&
          !has_another_reason(*process, waiting))
        ended.push_back(process.get());
    }
    finding.victims = waiting;
    std::ranges::copy(ended, std::back_inserter(finding.victims));
    std::erase_if(finding.victims, [&](const Process* process) {
      return guilty.contains(process) || process->own_failure() != nullptr;
    });
    finding.victims = in_rank_order(std::move(finding.victims));
    for (const Processes* processes : {&standstills, &std::as_const(finding.victims)}) {
      for (const Process* process : *processes) cover(*process);
    }

    // The rules at these depths describe their processes' waits themselves.
    if (depth != Depth::kDisagreement && depth != Depth::kCycle && depth != Depth::kStall)
      describe_waits(fallout, finding);
    const bool says_who_waits = depth == Depth::kDeath || depth == Depth::kTransport || depth == Depth::kAbsence;
    if (says_who_waits || !waiting.empty()) finding.data.emplace_back("waiting_ranks", ranks_of(waiting));
    std::erase_if(ended, [](const Process* process) {
      // A log need not say how a process ended.
      const bool is_unknown = !process->provenance.is_traced && !process->signal_from_parent && !process->gave_up_ns;
      return !process->ended() || process->own_failure() != nullptr || is_unknown;
    });
    if (ended.empty() || depth == Depth::kDisagreement || depth == Depth::kCycle || depth == Depth::kStall) return;
    finding.evidence.push_back(fmt::format("{}, ended by the launcher or a timeout, {}", names_of(ended),
                                           ended.size() == 1 ? "is a victim" : "are victims"));
  }

  // Whether the process gave up a wait that this finding does not explain, such as one in another world of the job.
  bool has_another_reason(const Process& process, const Processes& waiting) const {
    return process.gave_up_ns && waits_.any_wait_ns(process) > 0 && job_.worlds.size() > 1 &&
           std::ranges::count(waiting, &process) == 0;
  }

  // A timeout, a broken connection or a bare exit status adds nothing to a finding that says why the process stopped.
  void cover(const Process& process) {
    covered_.insert(&process);
    for (const Incident& incident : process.incidents) {
      const bool is_bare_status =
          incident.is_only_an_ending() && process.signal != SIGKILL && process.fate == Fate::kFailed;
      if (incident.kind != Incident::Kind::kOwn || is_bare_status) explained_.insert(&incident);
    }
  }

  void describe_waits(const WaitGraph::Fallout& fallout, Finding& finding) const {
    constexpr size_t kMostShown = 4;
    Processes further;
    for (size_t i = 0; i < fallout.gatherings.size(); ++i) {
      if (i < kMostShown)
        finding.evidence.push_back(describe(locator_, *fallout.gatherings[i]));
      else
        std::ranges::copy(processes_of(fallout.gatherings[i]->waiters), std::back_inserter(further));
    }
    if (further.empty()) return;
    finding.evidence.push_back(fmt::format(
        "{} hold up {} in turn", counted(fallout.gatherings.size() - kMostShown, "more wait"), names_of(further)));
  }

  const Job& job_;
  const WaitGraph& waits_;
  Locator& locator_;
  std::set<const Incident*> explained_;
  std::set<const Process*> covered_;  // Processes whose standstill a finding explains.
  std::set<const Process*> blamed_;   // Processes that an error names as culprits.
};

}  // namespace

Findings resolve(const Job& job, const WaitGraph& waits, Locator& locator, std::vector<Proposal> proposals) {
  return Resolver(job, waits, locator).resolve(std::move(proposals));
}

}  // namespace gputrace
