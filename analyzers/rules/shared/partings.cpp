#include "analyzers/rules/shared/partings.hpp"

#include <algorithm>

#include "analyzers/blame/reasons.hpp"

namespace gputrace {
namespace {

constexpr std::string_view kEqualBatches =
    "give every rank the same number of batches (DistributedSampler does; cut an iterable data set to the shortest "
    "rank's length), or run the loop under DistributedDataParallel's join()";
constexpr std::string_view kEqualPasses =
    "make that loop run equally often on every rank: give each the same number of batches, or agree on its end with an "
    "all_reduce";
constexpr std::string_view kSkipTogether =
    "make the rank come to the same collectives when this fails, with a dummy batch if need be; or let all ranks skip "
    "a "
    "step together, by an all_reduce of a flag that says whether any must";

struct Reason {
  std::string_view name;
  std::string summary;
  std::string fix;
  Place place;
  std::optional<uint64_t> step;
};

// One side of the disagreement, seen through its first member.
struct View {
  View(const Members& members, uint64_t sequence)
      : members(members), process(*members.front()->process), operation(*members.front()->collective(sequence)) {}

  Gathering::Party party() const { return {&process, members.front(), &operation}; }
  std::string names() const { return names_of(members); }
  std::string call() const { return describe(process, operation); }
  std::string_view verb(std::string_view singular, std::string_view plural) const {
    return members.size() == 1 ? singular : plural;
  }
  std::optional<uint64_t> step() const { return step_of(process, operation.site, operation.called_ns); }

  const Members& members;
  const Process& process;
  const Operation& operation;
};

std::optional<Reason> in_handler(const Analysis& analysis, const View& odd, const View& usual) {
  const Exception* exception = exception_in_flight(odd.process, odd.operation);
  if (exception == nullptr || exception_in_flight(usual.process, usual.operation) != nullptr) return std::nullopt;
  return Reason{"exception",
                fmt::format("{} raised {}{}, and {} {} at {} before the error can be shown", odd.names(),
                            describe(*exception), at_step(odd.step()), odd.verb("calls", "call"), odd.call(),
                            analysis.where(odd.process, odd.operation.site)),
                "fix that error; and call no collective in `except`, `finally` or `__exit__`, where only the rank that "
                "failed comes to it",
                {&odd.process, exception->site},
                odd.step()};
}

std::optional<Reason> skipped_steps(const Analysis& analysis, const Process& process, const std::string& names,
                                    const Process& other) {
  const CaughtExceptions* caught = skipping_exceptions(analysis.locator, process, other);
  if (caught == nullptr) return std::nullopt;
  const bool is_training = process.steps.basis != Steps::Basis::kLoop && process.steps.count != 0;
  const std::optional<uint64_t> step = is_training ? caught->last_step : process.steps.at(caught->last_ns);
  return Reason{"caught-exception",
                fmt::format("{} caught {}{}{}, went on from {}, and skipped collectives that the others made", names,
                            describe(*caught), caught->count > 1 ? fmt::format(" {} times, last", caught->count) : "",
                            at_step(step), short_location(process, process.stacks.python(caught->site.python).back())),
                std::string(kSkipTogether),
                {&process, caught->site},
                step};
}

std::string_view advice_for_lone_call(Purpose::Kind purpose) {
  switch (purpose) {
    case Purpose::Kind::kMetric:
      return "compute or log the metric on every rank, and keep only the printing under the condition; or make it "
             "local, with sync_on_compute=False or sync_dist=False";
    case Purpose::Kind::kSaving:
      return "make this call on every rank: it gathers from all of them, and writes on one by itself";
    case Purpose::Kind::kFullTensor:
      return "call full_tensor() on every rank, and keep only the saving or printing under the condition";
    case Purpose::Kind::kShardedModule:
      return "run a sharded model on every rank, also to evaluate it; keep only the printing under the condition";
    default:
      return "move the call out of the condition, so that every rank makes it";
  }
}

std::optional<Reason> under_condition(const Analysis& analysis, const View& odd, const View& usual) {
  const std::optional<Frame> condition = rank_condition(analysis.locator, odd.party(), usual.party());
  if (!condition || rank_condition(analysis.locator, usual.party(), odd.party())) return std::nullopt;
  const bool runs_replica = passes(odd.process.stacks.python(odd.operation.site.python), Landmark::kReplicaForward);
  return Reason{
      "rank-condition",
      fmt::format("only {} {} {}{}, under the condition at {}", odd.names(), odd.verb("calls", "call"), odd.call(),
                  at_step(odd.step()), short_location(odd.process, *condition)),
      std::string(runs_replica ? "evaluate on every rank, or call model.module here, which makes no collective"
                               : advice_for_lone_call(purpose_of(odd.process, odd.operation).kind)),
      {&odd.process, odd.operation.site},
      odd.step()};
}

std::optional<Reason> uneven_loop(const Analysis& analysis, const View& odd, const View& usual) {
  for (const auto& [longer, shorter] : {std::pair(&odd, &usual), std::pair(&usual, &odd)}) {
    const std::optional<LongerLoop> loop = longer_loop(analysis.locator, longer->party(), shorter->party());
    if (!loop) continue;
    const std::string head = short_location(longer->process, loop->head);
    Reason reason{
        "uneven-steps",
        fmt::format("{} {} on in the loop at {} after {} {} left it{}", longer->names(), longer->verb("goes", "go"),
                    head, shorter->names(), shorter->verb("has", "have"), at_step(longer->step())),
        std::string(kEqualPasses),
        {&odd.process, odd.operation.site},
        longer->step()};
    if (!loop->has_steps || !reason.step) return reason;
    const uint64_t done = *reason.step;
    const bool has_gone_further = longer->process.steps.count > done + 1;
    reason.summary =
        fmt::format("{} ran {} {} and {} ran {}, in the loop at {}", longer->names(),
                    with_commas(has_gone_further ? longer->process.steps.count : done + 1),
                    done == 0 && !has_gone_further ? "step" : "steps", shorter->names(), with_commas(done), head);
    if (longer->process.steps.basis != Steps::Basis::kLoop) reason.fix = kEqualBatches;
    return reason;
  }
  return std::nullopt;
}

// How many collectives lay between a call like `first` and the next call like `second`, the last time that the rank
// made both.
std::optional<uint64_t> distance_in_earlier_steps(const View& first, const View& second) {
  constexpr uint64_t kMostSearched = 4096;
  const std::string from = first.call(), to = second.call();
  std::optional<uint64_t> later;
  for (uint64_t back = 1; back < kMostSearched; ++back) {
    const Operation* earlier = first.members.front()->collective(first.operation.sequence - back);
    if (earlier == nullptr) break;
    if (earlier->signature() == second.operation.signature() && describe(first.process, *earlier) == to) later = back;
    if (later && earlier->site == first.operation.site && earlier->module == first.operation.module)
      return back - *later;
  }
  return std::nullopt;
}

std::optional<Reason> other_module(const View& odd, const View& usual) {
  const auto module_of = [](const View& side) {
    const bool is_sharded = purpose_of(side.process, side.operation).kind == Purpose::Kind::kShardedModule;
    return is_sharded ? module_name(side.process, side.operation) : "";
  };
  const std::string own = module_of(odd), others = module_of(usual);
  if (own.empty() || others.empty() || own == others) return std::nullopt;
  const auto ahead = distance_in_earlier_steps(usual, odd), behind = distance_in_earlier_steps(odd, usual);
  const bool skips = ahead && (!behind || *ahead <= *behind);
  return Reason{
      "skipped-module",
      skips ? fmt::format("{} skipped {}{}, and {} {} to {} it", odd.names(), others, at_step(odd.step()),
                          usual.names(), usual.verb("waits", "wait"),
                          usual.operation.kind == OperationKind::kAllGather ? "gather" : "reduce")
            : fmt::format("{} {} {}{}, where {} {} {}", odd.names(), odd.verb("runs", "run"), own, at_step(odd.step()),
                          usual.names(), usual.verb("runs", "run"), others),
      "run every sharded module on every rank in each step, on a dummy input if the batch has none for it; or "
      "shard such a module only as a part of its parent",
      {&odd.process, odd.operation.site},
      odd.step()};
}

std::optional<Gap> gap_of_caught_exceptions(const Process& process) {
  const bool runs_python =
      std::ranges::any_of(process.collective_sites, [](const CollectiveSite& total) { return total.site.python != 0; });
  if (!runs_python || process.provenance.counts_caught) return std::nullopt;
  return Gap{"caught-exceptions",
             {},
             "a rank may have caught an exception and skipped a step; that is recorded only from Python 3.12 on"};
}

void adopt(Reason reason, Finding& finding) {
  finding.evidence.insert(finding.evidence.begin(), std::exchange(finding.summary, std::move(reason.summary)));
  finding.fix = std::move(reason.fix);
  finding.place = reason.place;
  finding.step = reason.step;
  finding.data.emplace_back("reason", reason.name);
}

}  // namespace

void explain_parting(const Analysis& analysis, const Members& odd_members, const Members& usual_members,
                     uint64_t sequence, Finding& finding) {
  const View odd(odd_members, sequence), usual(usual_members, sequence);
  finding.step = odd.step();
  std::optional<Reason> reason = in_handler(analysis, odd, usual);
  if (!reason) reason = skipped_steps(analysis, odd.process, odd.names(), usual.process);
  if (!reason) reason = other_module(odd, usual);
  if (!reason) reason = under_condition(analysis, odd, usual);
  const bool is_at_other_line =
      analysis.where(odd.process, odd.operation.site) != analysis.where(usual.process, usual.operation.site);
  if (!reason && is_at_other_line) finding.evidence_lacking = gap_of_caught_exceptions(odd.process);
  if (!reason) reason = uneven_loop(analysis, odd, usual);
  if (reason) adopt(std::move(*reason), finding);
}

void explain_early_end(const Analysis& analysis, const Processes& behind, const Processes& ahead, Finding& finding) {
  if (behind.empty() || ahead.empty()) return;
  const Process &first = *behind.front(), &other = *ahead.front();
  if (auto reason = skipped_steps(analysis, first, names_of(behind), other)) {
    finding.culprits.clear();
    for (const Process* process : behind) {
      if (skipping_exceptions(analysis.locator, *process, other) != nullptr) finding.culprits.push_back({process});
    }
    return adopt(std::move(*reason), finding);
  }
  finding.evidence_lacking = gap_of_caught_exceptions(first);
  // A rank that still waits has not finished its current step.
  const Call* last = other.last_call();
  const auto done = step_of(other, last != nullptr ? last->site : Site{}, kAtTheEnd);
  if (!done || first.steps.basis != other.steps.basis) return;
  const uint64_t begun = std::max(other.steps.count, first.steps.count + 1);
  if (*done < first.steps.count || (other.succeeded() && other.steps.count == first.steps.count)) return;
  finding.evidence.insert(finding.evidence.begin(),
                          other.steps.count > first.steps.count
                              ? fmt::format("{} ran {} steps and {} ran {}", names_of(ahead), with_commas(begun),
                                            names_of(behind), with_commas(first.steps.count))
                              : fmt::format("{} ended after {} steps, and {} went on", names_of(behind),
                                            with_commas(first.steps.count), names_of(ahead)));
}

}  // namespace gputrace
