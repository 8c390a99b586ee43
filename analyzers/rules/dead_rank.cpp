#include <algorithm>
#include <csignal>

#include "analyzers/blame/incident_kinds.hpp"
#include "analyzers/blame/nccl_words.hpp"
#include "analyzers/blame/reasons.hpp"
#include "analyzers/rules/rule.hpp"
#include "analyzers/rules/shared/absentees.hpp"
#include "analyzers/rules/shared/partings.hpp"

namespace gputrace::rules::dead_rank {
namespace {

bool has_peers(const Job& job, const Process& process) {
  const auto is_shared = [&](const Member& member) {
    const Members& members = member.communicator->members;
    return !member.communicator->complete() || members.front()->process != members.back()->process;
  };
  return process.rank ? job.rank_count() > 1 : std::ranges::any_of(process.members, is_shared);
}

// A transport error is the network's fault, not the rank's.
bool has_failed(const Process& process) {
  const Incident* failure = process.own_failure();
  return failure != nullptr && !is_of_transport(*failure);
}

// The key by which deaths are grouped: the exception's type if there is one, since ranks that raised the same exception
// may still exit in different ways.
std::string manner_of(const Process& process) {
  const Incident* incident = own_incident(process);
  return incident != nullptr && incident->exception != nullptr ? incident->exception->type : ending_of(process);
}

int64_t time_of_death(const Process* process) {
  const Incident* incident = own_incident(*process);
  return job_time(*process, incident != nullptr ? incident->time_ns : process->last_seen_ns);
}

// A scheduler signals one process after another, so a launcher that is being stopped too may find one rank dead and end
// the rest. That looks like a signal for that rank alone, unless the others lived on or the launcher failed over it.
bool may_have_been_stopped_with_the_job(const Job& job, const Process& process) {
  const Process* launcher = process.parent;
  const bool signalled_itself = std::ranges::count(process.child_events, process.pid, &ChildEvent::pid) != 0;
  if (!was_asked_to_stop(process) || signalled_itself || launcher == nullptr || !launcher->ended()) return false;
  if (std::ranges::count(launcher->exceptions, Raised::kUncaught, &Exception::how) != 0) return false;
  return std::ranges::none_of(job.processes, [&](const auto& other) {
    return !other->is_launcher && job_time(*other, other->last_seen_ns) > failed_by(process) + kLongWait;
  });
}

Finding describe_death(const Analysis& analysis, const Process& process) {
  const Incident* incident = own_incident(process);
  const Call* last = process.last_call();
  Finding finding{.confidence = proven_if(process.signal || process.exit_code),
                  .summary = fmt::format("{}{} {}", name_of(process), on_host(process), ending_of(process)),
                  .fix = "fix that rank's own failure; the others' errors only follow from it",
                  .data = {{"signal", process.signal}, {"exit_code", process.exit_code}},
                  .place = {&process, last != nullptr ? last->site : Site{}}};
  if (incident != nullptr && !incident->is_only_an_ending()) {
    finding.place.site = incident->site();
    finding.summary += fmt::format(" after {}", incident->failure() != nullptr ? describe(*incident->failure())
                                                                               : outcome_of(process, *incident->call));
    add_traceback(analysis, {process, *incident}, finding);
  } else if (last != nullptr) {
    finding.evidence.push_back(
        fmt::format("its last call was {} at {}", describe(process, *last), analysis.where(process, last->site)));
  }
  if (!process.called_gpu) finding.evidence.emplace_back("it had not yet called CUDA");
  if (process.succeeded()) finding.summary += " while the others still needed it";
  if (process.succeeded() && incident == nullptr) {
    finding.fix =
        "make every rank run the same number of steps: give them equally many batches, or use "
        "DistributedDataParallel's join()";
  } else if (was_asked_to_stop(process) && (incident == nullptr || incident->is_only_an_ending())) {
    finding.category = Category::kUnknown;
    finding.fix = "find out who asked that rank alone to stop: a user, a scheduler, or the job's own code";
    if (may_have_been_stopped_with_the_job(analysis.job, process)) {
      finding.confidence = Confidence::kProbable;
      finding.evidence.emplace_back("the others ended right after it, so the whole job may have been told to stop");
    }
  } else if (process.signal.value_or(SIGKILL) == SIGKILL && !process.exit_code &&
             (incident == nullptr || incident->is_only_an_ending())) {
    finding.category = Category::kUnknown;
    finding.fix = advice_on_kill(analysis.job, process);
  }
  return finding;
}

// A finding about the process that died first, and about all that ended in the same way.
Finding death_of(const Analysis& analysis, Processes dead) {
  const Process& first = **std::ranges::min_element(
      dead, {}, [](const Process* process) { return std::pair(!process->ended(), time_of_death(process)); });
  std::erase_if(dead,
                [&](const Process* process) { return process == &first || manner_of(*process) != manner_of(first); });
  Finding finding = describe_death(analysis, first);
  if (!dead.empty()) finding.evidence.push_back(fmt::format("{} ended in the same way", names_of(dead)));
  dead.insert(dead.begin(), &first);
  for (const Process* process : dead) {
    finding.culprits.push_back(as_culprit(*process));
    if (const Incident* incident = own_incident(*process)) finding.explains.incidents.push_back(incident);
  }
  finding.explains.standstills = dead;
  return finding;
}

Finding replacement_of(const Analysis& analysis, const Processes& replaced) {
  Finding finding = death_of(analysis, replaced);
  finding.severity = Severity::kNote;
  finding.summary += "; the others went on with a new communicator";
  finding.explains.standstills.clear();
  return finding;
}

// If most ranks have finished, the ranks that still wait are at fault, having run a step too many.
void blame_stragglers(const Analysis& analysis, const Processes& departed, const Gathering& gathering,
                      Finding& finding) {
  const Processes waiting = processes_of(gathering.waiters);
  const Gathering::Party& party = leading_party(gathering);
  finding.summary = fmt::format("{} probably called {} once too often: {} had finished, and exited with status 0",
                                names_of(waiting), subject_of(gathering), names_of(departed));
  finding.evidence = {describe(analysis.locator, gathering)};
  finding.fix += "; a call that needs all ranks must not be under `if rank == 0`";
  finding.place = {party.process, party.site};
  finding.culprits.clear();
  std::ranges::transform(waiting, std::back_inserter(finding.culprits),
                         [](const Process* one) { return as_culprit(*one); });
  std::ranges::copy(waiting, std::back_inserter(finding.explains.standstills));
}

Finding departure_of(const Analysis& analysis, const Processes& departed) {
  Finding finding = death_of(analysis, departed);
  const bool is_certain = std::ranges::all_of(analysis.waits.absentees(), [&](const Absentee& absentee) {
    return absentee.is_certain || std::ranges::count(departed, absentee.process) == 0;
  });
  const WaitGraph::Fallout fallout = analysis.waits.waiting_for(departed);
  const bool are_the_majority = departed.size() > processes_of(fallout.waiters).size();
  const bool all_succeeded = std::ranges::all_of(departed, &Process::succeeded);
  // Unless the departed ranks are the minority, the waiting ranks may just as well have made a call too many.
  const bool are_outnumbered = departed.size() < processes_of(fallout.waiters).size();
  if (!is_certain || !are_outnumbered || !all_succeeded) finding.confidence = Confidence::kProbable;
  if (are_the_majority && all_succeeded && !fallout.gatherings.empty() && departed.size() > 1)
    blame_stragglers(analysis, departed, *fallout.gatherings.front(), finding);
  if (all_succeeded) explain_early_end(analysis, departed, processes_of(fallout.waiters), finding);
  return finding;
}

// Finds a rank that has raised an exception but can neither print it nor exit, because its clean-up code never returns.
std::optional<Finding> held_up_failure(const Analysis& analysis) {
  if (analysis.waits.serious_waits().empty()) return std::nullopt;
  Processes failing;
  const Exception* first = nullptr;
  for (const auto& process : analysis.job.processes) {
    const Exception* exception =
        has_peers(analysis.job, *process) ? held_up_exception(analysis.locator, *process) : nullptr;
    const bool follows_its_end =
        exception != nullptr && process->gave_up_ns && *process->gave_up_ns < exception->time_ns;
    if (exception == nullptr || follows_its_end || (first != nullptr && exception->type != first->type)) continue;
    if (first == nullptr) first = exception;
    failing.push_back(process.get());
  }
  if (first == nullptr) return std::nullopt;
  const Process& process = *failing.front();
  const Sighting::Thread* seen = process.sighting ? process.sighting->main_thread() : nullptr;
  Finding finding{
      .summary = fmt::format("{} raised {}, and {} held up at {} before the error can be shown", names_of(failing),
                             describe(*first), failing.size() == 1 ? "is" : "are",
                             analysis.where(process, seen != nullptr ? seen->site : process.last_call()->site)),
      .fix =
          "fix that error; and on the way out of a failure, do not wait for other ranks or for work that "
          "needs them",
      .data = {{"signal", process.signal}, {"exit_code", process.exit_code}},
      .place = {&process, first->site},
      .explains = {.standstills = failing}};
  for (const Process* one : failing) finding.culprits.push_back(as_culprit(*one));
  return finding;
}

bool fill_a_world(const Job& job, const Processes& failed) {
  return failed.size() > 1 && failed.front()->rank && std::ssize(failed) == job.worlds[failed.front()->world].size &&
         std::ranges::count(failed, failed.front()->world, &Process::world) == std::ssize(failed);
}

Findings check(const Analysis& analysis) {
  Processes failed, replaced;
  size_t ranks = 0;
  for (const auto& process : analysis.job.processes) {
    if (!has_peers(analysis.job, *process)) continue;
    if (process->was_replaced) {
      if (own_incident(*process) != nullptr) replaced.push_back(process.get());
      continue;
    }
    ++ranks;
    if (has_failed(*process)) failed.push_back(process.get());
  }
  Findings found;
  if (!replaced.empty()) found.push_back(replacement_of(analysis, replaced));
  // Report no dead rank if all ranks failed, or if none of the failed ranks has ended yet.
  const bool all_failed = (failed.size() == ranks && ranks > 1) || fill_a_world(analysis.job, failed);
  if (!all_failed && std::ranges::any_of(failed, &Process::ended)) found.push_back(death_of(analysis, failed));
  if (auto held_up = failed.empty() ? held_up_failure(analysis) : std::nullopt) found.push_back(std::move(*held_up));
  if (const Processes departed = departed_absentees(analysis); !departed.empty() && failed.empty())
    found.push_back(departure_of(analysis, departed));
  return found;
}

}  // namespace

extern const Rule kRule{
    .name = "dead-rank",
    .meaning =
        "A rank died or left while the others needed it. Their hangs, timeouts and deaths at the launcher's hands "
        "follow from that. If another rule explains why it died, that rule's finding takes this one's place. If the "
        "others went on with a new communicator, it is a note. If most ranks finished well, the few that still wait "
        "for them are accused. A rank whose exception is held up in `finally` or `__exit__` counts as dead.",
    .example =
        "The kernel's out-of-memory killer ends rank 5, and all others report an NCCL timeout ten minutes later.",
    .fix = "Look at that rank and its host alone.",
    .data = "signal, exit_code, waiting_ranks",
    .depth = Depth::kDeath,
    .means_hang = true,
    .reads_logs = true,
    .check = check};

}  // namespace gputrace::rules::dead_rank
