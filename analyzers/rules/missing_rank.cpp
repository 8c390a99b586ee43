#include <algorithm>

#include "analyzers/blame/habits.hpp"
#include "analyzers/rules/rule.hpp"
#include "analyzers/rules/shared/absentees.hpp"
#include "analyzers/rules/shared/suspects.hpp"
#include "analyzers/rules/shared/unstarted_ranks.hpp"

namespace gputrace::rules::missing_rank {
namespace {

// The main thread's snapshot, if `attach` took it or it is later than the process's last call.
const Sighting::Thread* present_place(const Process& process) {
  const bool is_current =
      process.sighting && (process.sighting->by_attach || process.sighting->taken_ns > process.last_progress_ns());
  return is_current ? process.sighting->main_thread() : nullptr;
}

std::vector<Absentee> living_roots(const Analysis& analysis) {
  const Processes departed = departed_absentees(analysis);
  std::vector<Absentee> roots = analysis.waits.absentees();
  std::erase_if(roots, [&](const Absentee& root) {
    const bool has_left = is_gone(*root.process) || std::ranges::count(departed, root.process) != 0;
    return !root.held_up_for_long || (has_left && !root.came_too_late);
  });
  // Ranks that are known to be missing take precedence over mere candidates.
  if (!std::ranges::all_of(roots, &Absentee::is_one_of_several))
    std::erase_if(roots, [](const Absentee& root) { return root.is_one_of_several; });
  return roots;
}

// Without its stack, a rank that waits in Gloo or the store looks like one that is stuck. So a root is proven only if
// there is no rank that it could be waiting for in that way, such as one that has exited.
bool could_be_waiting_unseen(const Analysis& analysis, const Processes& roots, const std::vector<Waiter>& waiters) {
  if (std::ranges::all_of(roots, [](const Process* root) { return present_place(*root) != nullptr; })) return false;
  std::set<const Process*> accounted(roots.begin(), roots.end());
  for (const Waiter& waiter : waiters) accounted.insert(waiter.process);
  const auto is_unaccounted = [&](const auto& entry) {
    return !accounted.contains(entry.second) && !entry.second->was_replaced;
  };
  const Process& first = *roots.front();
  if (roots.size() > 1 || !first.rank) return roots.size() > 1;
  const World& world = analysis.job.worlds[first.world];
  return !world.complete() || std::ranges::any_of(world.by_rank, is_unaccounted);
}

std::string_view words_for(Occupation occupation) {
  constexpr std::string_view kWords[] = {"",
                                         "busy on the CPU",
                                         "blocked",
                                         "sleeping",
                                         "blocked on a lock, a queue or another thread",
                                         "blocked until a child process ends",
                                         "blocked on a pipe",
                                         "blocked on a socket",
                                         "blocked on a file",
                                         "blocked on input from the terminal",
                                         "blocked until a signal comes",
                                         "blocked on a pipe or a socket"};
  static_assert(std::size(kWords) == static_cast<size_t>(Occupation::kLast) + 1);
  return kWords[static_cast<size_t>(occupation)];
}

// The call on another line that followed `last` in earlier steps. The process is stuck somewhere between the two.
const Call* usual_next_call(const Analysis& analysis, const Process& process, const Call& last) {
  const std::string place = analysis.where(process, last.site);
  const auto is_same = [&](const Call& call) { return call.site == last.site && call.thread == last.thread; };
  const std::span<const Call> earlier(process.calls.data(), &last);
  const Call* next = nullptr;
  for (auto call = earlier.rbegin(); call != earlier.rend(); ++call) {
    if (is_same(*call) && next != nullptr) return next;
    const bool is_elsewhere = call->site.python != 0 ? call->site.python != last.site.python : last.site.python == 0;
    if (call->thread != last.thread || !is_elsewhere || !call->site.is_known() || call->inside_nccl) continue;
    if (call - earlier.rbegin() > 20'000) break;
    if ((next != nullptr && call->site == next->site) || analysis.where(process, call->site) != place) next = &*call;
  }
  return nullptr;
}

const Operation* last_operation(const Process& process) {
  const Operation* last = nullptr;
  const auto consider = [&](const std::vector<Operation>& operations) {
    if (!operations.empty() && (last == nullptr || operations.back().called_ns > last->called_ns))
      last = &operations.back();
  };
  for (const Member& member : process.members) {
    consider(member.collectives);
    for (const auto& [channel, operations] : member.transfers) consider(operations);
  }
  return last;
}

void add_places(const Analysis& analysis, const Process& process, Finding& finding) {
  std::string last_seen_at;
  if (const Call* last = process.last_call(); last != nullptr && process.provenance.shows_history) {
    last_seen_at = analysis.where(process, last->site);
    finding.place = {&process, last->site};
    finding.evidence.push_back(
        last->returned
            ? fmt::format("{} was last seen at {}, in {}; it has not called CUDA or NCCL since", name_of(process),
                          last_seen_at, describe(process, *last))
            : fmt::format("{} is inside {} at {}", name_of(process), describe(process, *last), last_seen_at));
    const int64_t since_ns = std::max(previous_operation_ns(process, INT64_MAX), last->begin_ns - kSecond);
    if (const Caught caught = caught_between(process, since_ns, process.signalled_ns.value_or(INT64_MAX)))
      finding.evidence.push_back(describe(analysis, process, caught));
    if (const Call* next = present_place(process) == nullptr ? usual_next_call(analysis, process, *last) : nullptr) {
      finding.evidence.push_back(
          fmt::format("in earlier steps its next call was at {}, so it is probably between the two",
                      analysis.where(process, next->site)));
    }
  }
  if (const Operation* last = process.provenance.has_dump ? last_operation(process) : nullptr) {
    finding.evidence.push_back(
        fmt::format("the last call that {} did make was an earlier {}", name_of(process), describe(process, *last)));
    if (last->site.is_known()) {
      last_seen_at = analysis.where(process, last->site);
      finding.place = {&process, last->site};
      finding.evidence.back() += " at " + last_seen_at;
    }
  }
  const Sighting::Thread* thread = present_place(process);
  if (thread != nullptr && analysis.locator.location(process, thread->site)) {
    const std::string place = analysis.where(process, thread->site);
    finding.place = {&process, thread->site};
    finding.evidence.push_back(fmt::format("{} {} at {}{}{}", name_of(process), process.ended() ? "was then" : "is now",
                                           place, thread->occupation != Occupation::kUnknown ? ", " : "",
                                           words_for(thread->occupation)));
    const std::vector<Frame> frames = analysis.locator.stack(process, thread->site, false);
    const auto own =
        std::ranges::find_if(frames, [&](const Frame& frame) { return short_location(process, frame) == place; });
    if (own != frames.begin() && own != frames.end())
      finding.evidence.back() += fmt::format(", in {} at {}", own[-1].function, short_location(process, own[-1]));
    if (thread->occupation != Occupation::kUnknown)
      finding.data.emplace_back("busy", thread->occupation == Occupation::kBusy);
    if (last_seen_at.empty()) last_seen_at = place;
  }
  if (!last_seen_at.empty()) finding.data.emplace_back("last_seen_at", last_seen_at);
}

std::string remedy(const Process& root) {
  if (is_stopped(root))
    return fmt::format(
        "find out what stopped it, such as a debugger or a read from the terminal in the background; `kill -CONT {}` "
        "on {} lets it go on",
        root.pid, root.host);
  constexpr std::string_view kReasons =
      "(a branch that only it takes, slow data, a lock); every rank must reach every collective";
  if (present_place(root) != nullptr && present_place(root)->occupation == Occupation::kBusy)
    return "if that work is meant to take so long, do it before the job starts, share it among the ranks, or raise the "
           "timeout of the process group; otherwise find out why it does not end";
  if (present_place(root) != nullptr) return fmt::format("find out what keeps it there {}", kReasons);
  return fmt::format("find out what it does after its last call {}; {}", kReasons,
                     root.state == State::kRunning
                         ? fmt::format("`gputrace attach {}` on {} shows where it is now", root.pid, root.host)
                         : "while a job hangs, `gputrace attach PID` shows where each rank is");
}

// "ranks 0, 2-3 wait at train.py:33; rank 1 is at train.py:30, and probably what the wait is for"
std::string summary_from_stacks(const Analysis& analysis, const Processes& roots, const std::vector<Waiter>& waiters) {
  std::map<std::string, Processes> waiting, elsewhere;
  for (const Waiter& waiter : waiters)
    waiting[analysis.where(*waiter.process, waiter.wait->site)].push_back(waiter.process);
  for (const Process* root : roots) {
    const Sighting::Thread* thread = present_place(*root);
    elsewhere[analysis.where(*root, thread != nullptr ? thread->site : Site{})].push_back(root);
  }
  const auto clauses = [](const std::map<std::string, Processes>& groups, std::string_view singular,
                          std::string_view plural) {
    std::vector<std::string> parts;
    parts.reserve(groups.size());
    for (const auto& [place, processes] : groups)
      parts.push_back(fmt::format("{} {} at {}", names_of(processes),
                                  in_rank_order(processes).size() == 1 ? singular : plural, place));
    return join(parts, "; ", 3);
  };
  return fmt::format("{}; {}, and probably what the wait is for", clauses(waiting, "waits", "wait"),
                     clauses(elsewhere, "is", "are"));
}

// For a process with a thread for each GPU, returns the members whose threads have not called the collective.
Members late_threads(const Gathering* gathering, const Process& root) {
  if (gathering == nullptr || gathering->kind != Gathering::Kind::kCollective) return {};
  Members own = gathering->communicator->members;
  std::erase_if(own, [&](const Member* member) { return member->process != &root; });
  if (own.size() < 2) return {};
  std::erase_if(own, [&](const Member* member) {
    return member->collective_count >= gathering->parties.front().operation->sequence;
  });
  return own;
}

std::string summary_of(const Absentee& first, const Processes& roots, const Gathering* nearest, bool timed_out,
                       Stop stop) {
  std::string subject = nearest != nullptr ? subject_of(*nearest) : "a collective";
  if (nearest != nullptr && nearest->kind == Gathering::Kind::kTransfer)
    subject = fmt::format("{}'s {}", name_of(*leading_party(*nearest).process), subject);
  const bool alone = roots.size() == 1;
  std::string who = names_of(roots);
  if (const Members threads = late_threads(nearest, *first.process); alone && !threads.empty())
    who = fmt::format("the thread of {} for {}", who, gpu_name(*first.process, threads.front()->device));
  const Fate fate = first.process->fate;
  if (is_stopped(*first.process))
    return fmt::format("{} {} stopped by a signal or a debugger, and the others wait", name_of(*first.process),
                       first.process->ended() ? "was" : "is");
  if (first.came_too_late) return fmt::format("{} reached {} only after the others had given up", who, subject);
  if (first.process->provenance.has_dump)
    return fmt::format("{} {} alive, but had not joined {}", who, alone ? "was" : "were", subject);
  if (fate == Fate::kUnknown || (fate == Fate::kVanished && stop == Stop::kNone))
    return fmt::format("{} {} not joined {}, and may be busy, stuck or dead", who, alone ? "has" : "have", subject);
  if (timed_out) return fmt::format("{} {} alive, but never joined {}", who, alone ? "was" : "were", subject);
  if (first.process->ended())
    return fmt::format("{} had not joined {} when the job was stopped, and {} probably stuck or busy elsewhere", who,
                       subject, alone ? "was" : "were");
  // A checkpoint or a validation on one rank looks just like this.
  return fmt::format("{} {} alive, but {} not yet joined {}; {} may only be busy", who, alone ? "is" : "are",
                     alone ? "has" : "have", subject, alone ? "it" : "they");
}

// In a process with a thread for each GPU, the waiters may all be the root's own threads.
const Gathering* nearest_gathering(const Analysis& analysis, const WaitGraph::Fallout& fallout, const Process& root) {
  if (!fallout.gatherings.empty()) return fallout.gatherings.front();
  for (const Gathering* gathering : analysis.waits.missed_gatherings()) {
    if (std::ranges::count(gathering->absent, &root) != 0) return gathering;
  }
  return nullptr;
}

Finding absence_of(const Analysis& analysis, const std::vector<Absentee>& absentees) {
  Processes roots;
  std::ranges::transform(absentees, std::back_inserter(roots), &Absentee::process);
  const Absentee& first = absentees.front();
  const WaitGraph::Fallout fallout = analysis.waits.waiting_for(roots);
  const Gathering* nearest = nearest_gathering(analysis, fallout, *first.process);
  const bool timed_out = analysis.timed_out(fallout.waiters) || first.process->gave_up_ns;
  const bool is_certain = std::ranges::all_of(absentees, [](const Absentee& root) {
    return root.is_certain && root.process->fate != Fate::kUnknown && root.process->fate != Fate::kVanished &&
           !root.came_too_late;
  });
  Finding finding{
      .severity = timed_out ? Severity::kError : Severity::kWarning,
      .confidence = proven_if(timed_out && is_certain && !could_be_waiting_unseen(analysis, roots, fallout.waiters)),
      .summary = summary_of(first, roots, nearest, timed_out, analysis.job.stop),
      .fix = remedy(*first.process),
      .explains = {.standstills = roots}};

  const bool all_were_seen =
      std::ranges::all_of(roots, [](const Process* root) { return present_place(*root) != nullptr; });
  const bool lacks_ranks = !std::ranges::all_of(analysis.job.worlds, &World::complete);
  const bool is_from_stacks = nearest != nullptr && nearest->kind == Gathering::Kind::kUnseen && all_were_seen;
  const bool is_a_guess =
      nearest != nullptr && !nearest->absent_are_certain && (first.is_one_of_several || lacks_ranks) && !is_from_stacks;
  if (nearest != nullptr && !nearest->absent_are_certain && !first.process->provenance.is_traced) {
    // A log of a timeout says only who waited.
    const Gathering::Party& party = leading_party(*nearest);
    finding.summary =
        fmt::format("{} gave up waiting, probably for {}{}, which reported no timeout",
                    names_of(processes_of(nearest->waiters)), roots.size() > 1 ? "one of " : "", names_of(roots));
    finding.place = {party.process, party.site};
  } else if (is_from_stacks) {
    finding.summary = summary_from_stacks(analysis, roots, fallout.waiters);
    finding.evidence.emplace_back(
        "this comes from stacks alone; under `gputrace run` the collective would be known too");
  } else if (is_a_guess ||
             (nearest != nullptr && nearest->kind == Gathering::Kind::kHost && timed_out && !first.came_too_late)) {
    const Gathering::Party& party = leading_party(*nearest);
    finding.summary = fmt::format("{} {} at {}, probably for {}{}{}", names_of(processes_of(nearest->waiters)),
                                  timed_out ? "gave up waiting" : "waited", analysis.where(*party.process, party.site),
                                  roots.size() > 1 ? "one of " : "", names_of(roots),
                                  lacks_ranks ? " or a rank that left no trace" : "");
    finding.place = {party.process, party.site};
  }
  if (nearest != nullptr && nearest->kind == Gathering::Kind::kHost) {
    const Incident* timeout = leading_party(*nearest).process->incident_of(Incident::Kind::kTimeout);
    if (timeout != nullptr && !timeout->message().empty())
      finding.evidence.push_back(fmt::format("the wait was outside NCCL: {}", first_line(timeout->message(), 160)));
  }
  if (is_a_guess) {
    finding.fix = "look at what those ranks were doing; every rank must reach this call";
    return finding;
  }
  for (const Process* root : roots) {
    const Members threads = late_threads(nearest, *root);
    finding.culprits.push_back(threads.empty() ? as_culprit(*root) : Culprit{root, threads.front()->device});
  }
  add_places(analysis, *first.process, finding);
  return finding;
}

// For a collective that all ranks in the logs and dumps have called, suspects the silent ranks. A stuck rank often
// prints nothing and writes no dump.
std::optional<Finding> absence_of_silent(const Analysis& analysis, const std::vector<Waiter>& waiters,
                                         const Gathering& gathering) {
  const Gathering::Party& party = gathering.parties.front();
  const World& world = analysis.job.worlds[party.process->world];
  const std::vector<int>* members = party.member != nullptr ? party.member->world_ranks.get() : nullptr;
  Processes silent;
  for (int rank = 0; rank < world.size; ++rank) {
    if (members != nullptr && std::ranges::count(*members, rank) == 0) continue;
    const Process* process = world.process_of(rank);
    if (process == nullptr) return std::nullopt;
    // A rank that is itself waiting is not a suspect.
    if (process->waits.empty() && !process->gave_up_ns && !process->provenance.has_dump) silent.push_back(process);
  }
  if (party.operation == nullptr || (members == nullptr && std::ssize(silent) > std::max(world.size / 4, 1)))
    return std::nullopt;
  if (silent.empty()) return std::nullopt;
  const Processes waiting = processes_of(waiters);
  Finding finding{
      .severity = analysis.timed_out(waiters) ? Severity::kError : Severity::kWarning,
      .summary = fmt::format("{} probably never joined {}", names_of(silent), subject_of(gathering)),
      .evidence = {fmt::format("{} waited for {}; the call is number {} on {}", names_of(waiting),
                               duration(longest_wait(waiters)), party.operation->sequence,
                               communicator_name(analysis.locator, *gathering.communicator)),
                   fmt::format("no dump and no timeout is from {}, as when a rank is stuck elsewhere or has left",
                               names_of(silent))},
      .fix = remedy(*silent.front()),
      .place = {party.process, party.site},
      .explains = {.standstills = waiting}};
  if (party.site.is_known()) finding.evidence.emplace_back("the place shown is where the others waited");
  for (const Process* process : silent) finding.culprits.push_back({process});
  std::ranges::copy(silent, std::back_inserter(finding.explains.standstills));
  return finding;
}

// All ranks with evidence have made the call, so the cause is a rank without evidence, or the transport.
std::optional<Finding> absence_out_of_sight(const Analysis& analysis) {
  std::vector<Waiter> waiters;
  const Gathering* gathering = nullptr;
  for (const Stall& stall : analysis.waits.stalls()) {
    if (stall.gathering == nullptr) return std::nullopt;
    if (!may_wait_for_untraced(analysis, stall)) continue;
    waiters.push_back(stall.waiter);
    if (gathering == nullptr) gathering = stall.gathering;
  }
  if (gathering == nullptr) return std::nullopt;
  if (!analysis.job.has_traces()) return absence_of_silent(analysis, waiters, *gathering);
  const Processes waiting = processes_of(waiters);
  const Gathering::Party& party = gathering->parties.front();
  Finding finding{.severity = analysis.timed_out(waiters) ? Severity::kError : Severity::kWarning,
                  .confidence = Confidence::kProbable,
                  .category = Category::kUnknown,
                  .summary = fmt::format("{} {} {} in {}, probably for a rank that left no trace here",
                                         names_of(waiting), analysis.timed_out(waiters) ? "gave up after" : "waited",
                                         duration(longest_wait(waiters)), subject_of(*gathering)),
                  .fix = "bring the other hosts' traces here with `gputrace pack`, and report on all of them together",
                  .place = {party.process, party.site},
                  .explains = {.standstills = waiting}};
  if (!gathering->untraced.empty()) {
    finding.evidence.push_back(
        fmt::format("there is no trace of {} {} of {}", gathering->untraced.size() == 1 ? "member" : "members",
                    ranges(gathering->untraced), communicator_name(analysis.locator, *gathering->communicator)));
  }
  return finding;
}

Findings check(const Analysis& analysis) {
  if (auto unstarted = unstarted_ranks(analysis)) return {std::move(*unstarted)};
  Findings found;
  const std::vector<Absentee> roots = living_roots(analysis);
  if (!roots.empty()) found.push_back(absence_of(analysis, roots));
  if (auto finding = absence_out_of_sight(analysis)) found.push_back(std::move(*finding));
  return found;
}

}  // namespace

extern const Rule kRule{
    .name = "missing-rank",
    .meaning =
        "The others wait for a rank that is alive, but somewhere else. Waits are followed across communicators, Gloo "
        "and kernels that wait for their peers, to the rank at their root. After 5 s this is a warning, since the rank "
        "may yet arrive, and it stays one if the job is stopped from outside. A timeout makes it an error. If the rank "
        "is one of several, or left no trace, nobody is accused. Under Slurm, it says if fewer tasks were started than "
        "the job waits for.",
    .example = "Rank 0 alone runs a long validation or hangs in its data loader, while the others wait in all_reduce.",
    .fix = "Look at what that rank does after the line where it was last seen.",
    .data = "last_seen_at, busy (absent if unknown), waiting_ranks",
    .depth = Depth::kAbsence,
    .means_hang = true,
    .needs_history = false,
    .reads_logs = true,
    .check = check};

}  // namespace gputrace::rules::missing_rank
