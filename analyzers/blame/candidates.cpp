#include "analyzers/blame/candidates.hpp"

#include <algorithm>
#include <climits>

#include "analyzers/blame/time.hpp"

namespace gputrace {
namespace {

uint64_t launches_of(const Process& process, std::string_view name) {
  uint64_t launches = 0;
  for (const auto& [id, kernel] : process.kernels) launches += kernel.name == name ? kernel.launches : 0;
  return launches;
}

bool waits_in(const Process& process, WaitKind kind) {
  return std::ranges::count(process.waits, kind, &Wait::kind) != 0;
}

// Frameworks number a group's members in the order of their global ranks, so a candidate fits only if the communicator
// has an unfilled rank between the members just below and just above it.
bool fits_a_gap(const Communicator& communicator, const Process& candidate) {
  const auto next = std::ranges::find_if(communicator.members,
                                         [&](const Member* member) { return member->process->rank > candidate.rank; });
  const int before = next != communicator.members.begin() ? next[-1]->rank : -1;
  return (next != communicator.members.end() ? (*next)->rank : communicator.size) - before > 1;
}

// A rank that arrives after another has timed out finds the connection closed, so it is counted as absent and late.
void add_latecomers(Gatherings::Entry& entry) {
  const std::vector<Gathering::Party>& parties = entry.gathering.parties;
  if (std::ranges::none_of(parties,
                           [](const Gathering::Party& party) { return party.process->gave_up_ns.has_value(); }))
    return;
  for (const Gathering::Party& party : parties) {
    if (!party.process->gave_up_ns && party.process->incident_of(Incident::Kind::kLostPeer) != nullptr)
      entry.absences.push_back({party.process, nullptr, true});
  }
}

bool is_at_same_line(const Process& one, const Wait& its, const Gathering::Party& other) {
  const auto line = [](const Frame& frame) { return std::tie(frame.file, frame.line); };
  return std::ranges::equal(one.stacks.python(its.site.python), other.process->stacks.python(other.site.python), {},
                            line, line);
}

}  // namespace

bool has_strong_wait(const Process& process) {
  return std::ranges::any_of(process.waits,
                             [](const Wait& wait) { return wait.grip != Grip::kWatched && !wait.failed; });
}

bool counts_launches(const Process& process) {
  return process.provenance.all_calls_since_ns == 0 && process.provenance.shows_history &&
         process.provenance.shows_calls;
}

const Member* member_of_free_thread(const Process& process) {
  const auto is_free = [&](const Member& member) {
    return member.thread != 0 && member.closed_ns == 0 && std::ranges::none_of(process.waits, [&](const Wait& wait) {
             return wait.grip != Grip::kWatched &&
                    (wait.thread == member.thread || wait.device == member.device || wait.device == kNoDevice);
           });
  };
  const auto found = std::ranges::find_if(process.members, is_free);
  return found != process.members.end() && has_strong_wait(process) ? &*found : nullptr;
}

void add_candidates(const Job& job, Gatherings::Entry& entry) {
  Gathering& gathering = entry.gathering;
  gathering.absent_are_certain = false;
  const Gathering::Party& first = gathering.parties.front();
  // A thread that is only briefly inside a GPU library, on another line than the stuck threads, is not a party.
  const auto is_stuck = [&](const Gathering::Party& party) {
    return party.operation != nullptr || std::ranges::any_of(party.process->waits, [&](const Wait& wait) {
             return wait.kind != WaitKind::kInLibrary || length_of(job, *party.process, wait) >= kSecond;
           });
  };
  const auto stuck = std::ranges::find_if(gathering.parties, is_stuck);
  std::set<const Process*> present;
  for (const Gathering::Party& party : gathering.parties) {
    const bool has_arrived = is_stuck(party) || stuck == gathering.parties.end() ||
                             is_at_same_line(*party.process, party.process->waits.back(), *stuck);
    if (has_arrived) present.insert(party.process);
  }
  if (gathering.communicator != nullptr) {
    for (const Member* member : gathering.communicator->members) present.insert(member->process);
  }
  // A communicator may span two worlds, so the search is limited to one world only if there is no communicator.
  const bool stays_in_world = first.process->rank && gathering.communicator == nullptr;
  std::vector<Absence> in_other_worlds;
  for (const auto& process : job.processes) {
    const bool could_belong = first.process->rank
                                  ? process->rank.has_value()
                                  : process->called_gpu && !process->is_launcher && !process->forked_after_start;
    if (!could_belong || process->was_replaced || present.contains(process.get())) continue;
    const bool is_foreign = stays_in_world && process->world != first.process->world;
    (is_foreign ? in_other_worlds : entry.absences).push_back({process.get(), member_of_free_thread(*process)});
  }

  for (const auto& process : job.processes) {
    const Member* member = present.contains(process.get()) ? member_of_free_thread(*process) : nullptr;
    if (member != nullptr) entry.absences.push_back({process.get(), member});
  }
  if (gathering.kind == Gathering::Kind::kHost && entry.absences.empty()) add_latecomers(entry);
  if (gathering.kind == Gathering::Kind::kHost && entry.absences.empty() && job.worlds.size() > 1 &&
      job.worlds[first.process->world].complete())
    entry.absences = std::move(in_other_worlds);

  const auto narrow_to = [&](auto fits) {
    if (std::ranges::any_of(entry.absences, fits, &Absence::process))
      std::erase_if(entry.absences, [&](const Absence& absence) { return !fits(absence.process); });
  };
  if (gathering.kind == Gathering::Kind::kCreation && first.process->rank) {
    const bool could_be_a_subgroup = gathering.communicator->size <= job.worlds[first.process->world].size &&
                                     std::ranges::all_of(gathering.communicator->members, [&](const Member* member) {
                                       return member->process->world == first.process->world;
                                     });
    if (could_be_a_subgroup && job.worlds.size() == 1)
      narrow_to([&](const Process* process) { return fits_a_gap(*gathering.communicator, *process); });
  }
  if (gathering.kind != Gathering::Kind::kPeerKernel) return;
  // A rank that has launched the kernel as often as the waiter is not the missing one. NCCL's kernels are an exception:
  // all groups share them, so their counts cannot clear a rank that is not waiting.
  const Kernel& kernel = first.process->kernel(first.kernel->kernel);
  const auto is_behind = [&](const Process* process) {
    return !counts_launches(*process) || !counts_launches(*first.process) ||
           launches_of(*process, kernel.name) < launches_of(*first.process, kernel.name);
  };
  narrow_to(is_behind);
  std::erase_if(entry.absences, [&](const Absence& absence) {
    const bool is_free = !has_strong_wait(*absence.process) && !waits_in(*absence.process, WaitKind::kHost);
    return !is_behind(absence.process) && !(is_free && kernel.meanings.has(Meaning::kIsNccl));
  });
}

}  // namespace gputrace
