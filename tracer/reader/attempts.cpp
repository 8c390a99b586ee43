// Processes that must be of one attempt form a team. Teams are taken in the order in which they started, and each
// either joins the present attempt or begins the next. Launchers and the like take no part in that, and are placed
// afterwards.
#include "tracer/reader/attempts.hpp"

#include <algorithm>
#include <map>
#include <numeric>
#include <optional>
#include <unordered_map>
#include <unordered_set>

#include "tracer/reader/disjoint_sets.hpp"

namespace gputrace {
namespace {

// A team is compared with no more than this many old ones and this many recent ones, so that a run with thousands of
// short processes is not slow to list.
constexpr size_t kMostRivals = 64;

// When some processes were alive. Times of one host compare exactly, and those of two hosts only roughly.
class Presence {
 public:
  Presence() = default;
  explicit Presence(const Life& life) { add(life); }

  void add(const Life& life) { add(life.host, {life.started_ns, life.last_alive_ns}); }
  void add(const Presence& other) {
    for (const auto& [host, period] : other.by_host_) add(host, period);
  }

  int64_t started_ns() const { return whole_.from_ns; }
  bool shares_host_with(const Presence& other) const {
    return std::ranges::any_of(by_host_, [&](const auto& entry) { return other.by_host_.contains(entry.first); });
  }

  // Whether any of these was still alive when the others began.
  bool lasts_into(const Presence& later) const {
    // Two hosts have no common clock. An overlap is taken for clock skew only if it is short compared with the
    // lifetimes.
    const int64_t skew_ns =
        shares_host_with(later) ? kClockSkewNs : std::min(kClockSkewNs, (whole_.until_ns - whole_.from_ns) / 4);
    return std::ranges::any_of(by_host_, [&](const auto& entry) {
      const auto there = later.by_host_.find(entry.first);
      const int64_t begin_ns = there != later.by_host_.end() ? there->second.from_ns : later.started_ns() + skew_ns;
      return entry.second.until_ns > begin_ns;
    });
  }
  bool overlaps(const Presence& other) const { return lasts_into(other) && other.lasts_into(*this); }
  // By the clocks as they are; negative if they overlap.
  int64_t gap_ns(const Presence& other) const {
    return std::max(whole_.from_ns - other.whole_.until_ns, other.whole_.from_ns - whole_.until_ns);
  }

 private:
  struct Period {
    int64_t from_ns = INT64_MAX;
    int64_t until_ns = 0;
  };

  void add(uint64_t host, Period period) {
    for (Period* known : {&by_host_[host], &whole_})
      *known = {std::min(known->from_ns, period.from_ns), std::max(known->until_ns, period.until_ns)};
  }

  std::map<uint64_t, Period> by_host_;
  Period whole_;
};

bool communicates(const Life& life) { return !life.communicators.empty(); }
auto world_of(const Life& life) { return std::pair(life.world_size, life.rendezvous); }

// The processes of a team that have one rank. All processes without a rank count as having the same one.
struct Holders {
  const Life* first_in = nullptr;
  const Life* last_out = nullptr;
  Presence presence;
};

struct Team {
  void add(const std::vector<Life>& lives, size_t index) {
    const Life& life = lives[index];
    members.push_back(index);
    presence.add(life);
    has_communicator |= communicates(life);
    restart_count = std::max(restart_count, life.restart_count);
    Holders& holders = by_rank[life.rank];
    holders.presence.add(life);
    if (holders.first_in == nullptr || life.started_ns < holders.first_in->started_ns) holders.first_in = &life;
    if (holders.last_out == nullptr || life.last_alive_ns > holders.last_out->last_alive_ns) holders.last_out = &life;
  }
  // Its variables stand for the team's.
  const Life& highest_rank() const { return *by_rank.rbegin()->second.first_in; }

  std::vector<size_t> members;
  std::map<int, Holders> by_rank;
  Presence presence;
  bool has_communicator = false;
  int restart_count = 0;
  AttemptRange attempts;
};

enum class Role {
  kHolder,    // Does the job's work, so its start and end show restarts.
  kHelper,    // A holder's child, such as a loader worker.
  kOnlooker,  // A launcher, a wrapper, or a process with neither rank nor GPU.
};

struct Relative {
  std::optional<size_t> parent;
  bool serves_parent = false;
  Role role = Role::kHolder;
};

bool serves(const Life& child, const Life& parent) {
  if (child.restart_count != parent.restart_count) return false;
  const bool inherited_rank = child.rank == parent.rank && world_of(child) == world_of(parent);
  return communicates(parent) || (parent.used_gpu && inherited_rank && !communicates(child));
}

// `order` has the oldest first, so a pid that was used twice leads to the process that had it at the time.
std::vector<Relative> find_families(const std::vector<Life>& lives, const std::vector<size_t>& order) {
  std::vector<Relative> family(lives.size());
  std::unordered_map<uint64_t, size_t> by_id;
  for (const size_t index : order) {
    const Life& life = lives[index];
    const auto parent = by_id.find(life.parent);
    // A restarted container hands out the same pids again.
    if (parent != by_id.end() && lives[parent->second].last_alive_ns >= life.launched_ns) {
      family[index] = {parent->second, serves(life, lives[parent->second])};
      if (!family[index].serves_parent && !communicates(lives[parent->second]))
        family[parent->second].role = Role::kOnlooker;
    }
    by_id[life.id] = index;
  }
  for (const size_t index : order) {
    const Life& life = lives[index];
    Relative& relative = family[index];
    if (communicates(life)) continue;
    if (relative.serves_parent)
      relative.role = family[*relative.parent].role == Role::kOnlooker ? Role::kOnlooker : Role::kHelper;
    else if (life.rank < 0 && !life.used_gpu)
      relative.role = Role::kOnlooker;
  }
  return family;
}

std::vector<Team> form_teams(const std::vector<Life>& lives, const std::vector<Relative>& family) {
  DisjointSets sets(lives.size());
  std::unordered_map<uint64_t, size_t> by_communicator;
  for (size_t index = 0; index < lives.size(); ++index) {
    for (const uint64_t communicator : lives[index].communicators)
      sets.join(by_communicator.emplace(communicator, index).first->second, index);
    if (family[index].serves_parent) sets.join(*family[index].parent, index);
  }
  std::vector<Team> teams;
  std::unordered_map<size_t, size_t> by_root;
  for (size_t index = 0; index < lives.size(); ++index) {
    if (family[index].role != Role::kHolder) continue;
    const auto [place, is_new] = by_root.emplace(sets.root(index), teams.size());
    if (is_new) teams.emplace_back();
    teams[place->second].add(lives, index);
  }
  return teams;
}

// How surely `part` holds ranks that `whole` lacks, of the same start of their world; zero if it does not.
int fit(const Team& part, const Team& whole) {
  if (std::ranges::any_of(part.by_rank, [&](const auto& entry) { return whole.by_rank.contains(entry.first); }))
    return 0;
  const bool counts_agree = part.restart_count == whole.restart_count;
  const int64_t gap_ns = part.presence.gap_ns(whole.presence);
  if (part.presence.shares_host_with(whole.presence)) return counts_agree && gap_ns < 0 ? 3 : 0;
  if (counts_agree) return gap_ns < kClockSkewNs ? 2 : 0;
  // Each of torchrun's agents counts its own restarts.
  return gap_ns < 0 ? 1 : 0;
}

// A rank that failed before its first NCCL call shares no communicator with the rest of its world.
std::vector<Team> complete_worlds(const std::vector<Life>& lives, std::vector<Team> parts) {
  std::ranges::stable_sort(
      parts, {}, [](const Team& team) { return std::pair(!team.has_communicator, team.presence.started_ns()); });
  std::vector<Team> teams;
  std::map<std::pair<int, uint64_t>, std::vector<size_t>> incomplete_by_world;
  for (Team& part : parts) {
    const int world_size = part.highest_rank().world_size;
    std::vector<size_t>& incomplete = incomplete_by_world[world_of(part.highest_rank())];
    const auto lacks_ranks = [&](size_t team) { return std::ssize(teams[team].by_rank) < world_size; };
    const auto fit_of = [&](size_t team) { return fit(part, teams[team]); };
    const auto best = std::ranges::max_element(incomplete, {}, fit_of);
    if (best != incomplete.end() && fit_of(*best) > 0) {
      for (const size_t member : part.members) teams[*best].add(lives, member);
      if (!lacks_ranks(*best)) incomplete.erase(best);
      continue;
    }
    teams.push_back(std::move(part));
    if (lacks_ranks(teams.size() - 1)) incomplete.push_back(teams.size() - 1);
    if (incomplete.size() > 2 * kMostRivals) incomplete.erase(incomplete.begin() + kMostRivals);
  }
  std::ranges::stable_sort(teams, {}, [](const Team& team) { return team.presence.started_ns(); });
  return teams;
}

// `next` has the rank of `old` and started after its last sign of life. But every command that a rank's script runs
// inherits its variables, and a probe before the work or a clean-up after it is no restart.
bool takes_over(const Life& next, const Life& old) {
  const int64_t skew_ns = next.host == old.host ? 0 : kClockSkewNs;
  const bool launched_anew = next.launched_ns + skew_ns > old.last_alive_ns;
  if (launched_anew || next.restart_count > old.restart_count) return true;
  if (communicates(old) && communicates(next)) return true;
  const bool are_plain_commands = next.rank < 0 && !communicates(old) && !communicates(next);
  const bool old_was_probe = !communicates(old) && old.succeeded;
  const bool next_is_clean_up = communicates(old) && next.succeeded;
  if (are_plain_commands || old_was_probe || next_is_clean_up) return false;
  return next.parent == old.parent || (old.is_seen_to_end && next.rank >= 0);
}

enum class Succession {
  kNone,
  kRestart,
  kRankStillHeld,  // The newcomer is a helper whose parent left no trace, or replaces one rank of a job that goes on.
};

Succession succession(const Team& old, const Team& next) {
  const bool old_is_over = !old.presence.lasts_into(next.presence);
  size_t contested = 0;
  size_t taken_over = 0;
  for (const auto& [rank, newcomers] : next.by_rank) {
    const auto holders = old.by_rank.find(rank);
    if (holders == old.by_rank.end()) continue;
    const Life& before = *holders->second.last_out;
    const Life& after = *newcomers.first_in;
    const bool was_given_up = after.parent == before.parent && after.restart_count > before.restart_count;
    const bool was_free = old_is_over || was_given_up || !holders->second.presence.lasts_into(newcomers.presence);
    ++contested;
    if (was_free && takes_over(after, before)) ++taken_over;
  }
  if (contested == 0) return Succession::kNone;

  const bool same_world = world_of(old.highest_rank()) == world_of(next.highest_rank());
  const bool same_rendezvous = same_world && next.highest_rank().rendezvous != 0;
  // Ranks of the old team that live on are left-overs if the newcomers have formed the job again without them.
  const bool formed_again = next.has_communicator && (same_rendezvous || taken_over == contested);
  if (taken_over > 0 && (old_is_over || formed_again || next.restart_count > old.restart_count))
    return Succession::kRestart;
  const bool old_is_the_job = old.has_communicator || (!next.has_communicator && !old_is_over);
  return same_world && old_is_the_job ? Succession::kRankStillHeld : Succession::kNone;
}

// Those of the present attempt that `next` restarts, unless it just joins them.
std::optional<Presence> restarted_by(const Team& next, const std::vector<Team*>& present) {
  std::optional<Presence> restarted;
  for (size_t i = 0; i < present.size(); ++i) {
    if (i == kMostRivals) i = std::max(i, present.size() - kMostRivals);
    const Succession found = succession(*present[i], next);
    if (found == Succession::kRankStillHeld) return std::nullopt;
    if (found != Succession::kRestart) continue;
    if (!restarted) restarted.emplace();
    restarted->add(present[i]->presence);
  }
  return restarted;
}

// Drops those of `present` that end with `beginner`'s attempt, and takes the others along into it.
void begin_attempt(const Team& beginner, const std::optional<Presence>& restarted, std::vector<Team*>& present) {
  const int number = beginner.attempts.first;
  const size_t ended = std::erase_if(present, [&](const Team* old) {
    return !old->presence.lasts_into(beginner.presence) || succession(*old, beginner) == Succession::kRestart;
  });
  // Such as a launcher that holds a rank: the attempts before the restart count left no trace.
  const bool is_first_seen = ended == 0 && std::ranges::none_of(present, [](const Team* old) {
                               return old->has_communicator || old->attempts.first != old->attempts.last;
                             });
  for (Team* survivor : present) {
    const bool was_just_early = restarted && !survivor->has_communicator && !restarted->lasts_into(survivor->presence);
    if (is_first_seen || was_just_early) survivor->attempts.first = number;
    survivor->attempts.last = number;
  }
}

void number_teams(std::vector<Team>& teams) {
  std::vector<Team*> present;
  int present_number = 0;
  for (Team& team : teams) {
    const std::optional<Presence> restarted = restarted_by(team, present);
    const int number = std::max(restarted ? present_number + 1 : present_number, team.restart_count);
    team.attempts = {number, number};
    if (number != present_number) begin_attempt(team, restarted, present);
    present_number = number;
    present.push_back(&team);
  }
}

void widen(std::optional<AttemptRange>& range, AttemptRange more) {
  range = range ? AttemptRange{std::min(range->first, more.first), std::max(range->last, more.last)} : more;
}

// An onlooker belongs to its children's attempts and to those that it lived through, or else to the last before it.
AttemptRange place_onlooker(const Life& life, std::optional<AttemptRange> range,
                            const std::map<int, Presence>& attempts) {
  const Presence own(life);
  int last_begun = attempts.empty() ? life.restart_count : attempts.begin()->first;
  for (const auto& [number, presence] : attempts) {
    if (presence.started_ns() <= life.started_ns) last_begun = number;
    // A left-over of an earlier attempt does not draw a later launcher into it.
    const bool precedes_children = range && number < range->first;
    if (!precedes_children && own.overlaps(presence)) widen(range, {number, number});
  }
  return range.value_or(AttemptRange{last_begun, last_begun});
}

}  // namespace

std::vector<AttemptRange> assign_attempts(const std::vector<Life>& lives) {
  std::vector<size_t> order(lives.size());
  std::iota(order.begin(), order.end(), 0);
  // Start times are coarse, so a child may seem up to a tick older than its parent.
  std::unordered_set<uint64_t> parents;
  for (const Life& life : lives) parents.insert(life.parent);
  std::ranges::stable_sort(order, {}, [&](size_t index) {
    return lives[index].started_ns - (parents.contains(lives[index].id) ? kStartTickNs + 1 : 0);
  });
  const std::vector<Relative> family = find_families(lives, order);
  std::vector<Team> teams = complete_worlds(lives, form_teams(lives, family));
  number_teams(teams);

  std::vector<AttemptRange> ranges(lives.size());
  std::map<int, Presence> attempts;
  for (const Team& team : teams) {
    attempts[team.attempts.first].add(team.presence);
    for (const size_t member : team.members) ranges[member] = team.attempts;
  }
  for (const size_t index : order) {
    if (family[index].role == Role::kHelper) ranges[index] = ranges[*family[index].parent];
  }
  std::vector<std::optional<AttemptRange>> of_children(lives.size());
  for (auto index = order.rbegin(); index != order.rend(); ++index) {
    const Relative& relative = family[*index];
    if (relative.role == Role::kOnlooker) ranges[*index] = place_onlooker(lives[*index], of_children[*index], attempts);
    if (relative.parent) widen(of_children[*relative.parent], ranges[*index]);
  }
  return ranges;
}

}  // namespace gputrace
