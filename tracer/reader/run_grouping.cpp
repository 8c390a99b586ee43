#include "tracer/reader/run_grouping.hpp"

#include <algorithm>
#include <set>
#include <unordered_map>
#include <unordered_set>

#include "tracer/format/hash.hpp"
#include "tracer/reader/disjoint_sets.hpp"

namespace gputrace {
namespace {

constexpr int64_t kStillAliveNs = 4'100'000'000'000'000'000;  // Later than any time that a header can hold.
// A process that was killed may have made calls for a while after it last noted the time.
constexpr int64_t kUnnotedNs = 60'000'000'000;

using Members = std::vector<size_t>;

uint64_t host_of(const wire::Identity& identity) {
  return hash_text(field_text(identity.host), hash_text(field_text(identity.boot_id)));
}

uint64_t process_id(const wire::Identity& identity, int pid) {
  return mix(mix(host_of(identity), identity.pid_namespace), pid);
}

int64_t start_since_boot_ns(const wire::Identity& identity) {
  constexpr uint64_t kCentury = 315'576'000'000;
  return static_cast<int64_t>(std::min(identity.process_start, kCentury)) * kStartTickNs;
}

Life life_of(const Source& source, int64_t boot_ns) {
  constexpr int kMostRestarts = 1'000'000'000;
  const wire::Header& header = source.header;
  const wire::Identity& identity = header.identity;
  const int64_t started_ns = std::max(boot_ns + start_since_boot_ns(identity), identity.run_started_ns) + kStartTickNs;
  Life life{.host = host_of(identity),
            .id = process_id(identity, identity.pid),
            .parent = process_id(identity, identity.parent_pid),
            .launched_ns = std::min(identity.run_started_ns + kStartTickNs, header.clock.origin_ns),
            .started_ns = std::min(started_ns, header.clock.origin_ns),
            .last_alive_ns = std::max(header.clock.last_seen_ns, header.clock.origin_ns),
            .is_seen_to_end = header.ending != wire::Ending::kNone,
            .succeeded = header.ending == wire::Ending::kExited && header.exit_code == 0,
            .used_gpu = (header.flags & wire::kUsedGpu) != 0,
            .rank = std::max(identity.rank, -1),
            .world_size = identity.world_size,
            .rendezvous = identity.rendezvous,
            .restart_count = std::clamp(identity.attempt, 0, kMostRestarts)};
  if (identity.first_communicator != 0) life.communicators = {identity.first_communicator};
  if (source.liveness() == Liveness::kAlive)
    life.last_alive_ns = source.pack_offset != 0 ? std::max(life.last_alive_ns, header.packed_ns) : kStillAliveNs;
  return life;
}

// A trace's clock starts at its first record, which may come long after its process did. The process's start is counted
// from the boot, and the boot is dated best by whichever process of the host was quickest to record.
std::vector<Life> lives_of(const std::vector<Source>& sources) {
  std::unordered_map<uint64_t, int64_t> boots;
  for (const Source& source : sources) {
    const int64_t latest_ns = source.header.clock.origin_ns - start_since_boot_ns(source.header.identity);
    int64_t& boot_ns = boots.emplace(process_id(source.header.identity, 0), latest_ns).first->second;
    boot_ns = std::min(boot_ns, latest_ns);
  }
  std::vector<Life> lives;
  lives.reserve(sources.size());
  for (const Source& source : sources) lives.push_back(life_of(source, boots[process_id(source.header.identity, 0)]));
  return lives;
}

// By any host's clock.
int64_t surely_gone_ns(const Life& life) {
  return life.last_alive_ns + (life.is_seen_to_end ? kClockSkewNs : kUnnotedNs);
}

class Grouping {
 public:
  explicit Grouping(std::vector<Source> sources)
      : sources_(std::move(sources)), lives_(lives_of(sources_)), was_read_(sources_.size()), runs_(sources_.size()) {
    for (size_t i = 0; i < lives_.size(); ++i) by_id_.emplace(lives_[i].id, i);
  }

  std::vector<Run> take_runs() {
    join_by_run_id();
    join_by_communicator();
    join_by_rendezvous();
    read_where_runs_overlap();
    join_by_communicator();
    std::vector<Run> runs;
    const std::vector<Members> all_members = members_of_runs();
    for (const Members& members : all_members) find_attempts(members);
    for (const Members& members : all_members) {
      Run& run = runs.emplace_back();
      for (const size_t member : members) {
        const wire::Identity& identity = sources_[member].header.identity;
        if (run.sources.empty() || identity.run_started_ns < run.started_ns) {
          run.id = field_text(identity.run_id);
          run.started_ns = identity.run_started_ns;
        }
        run.sources.push_back(std::move(sources_[member]));
      }
    }
    return runs;
  }

 private:
  std::vector<Members> members_of_runs() {
    std::map<size_t, Members> by_root;
    for (size_t i = 0; i < sources_.size(); ++i) by_root[runs_.root(i)].push_back(i);
    std::vector<Members> runs;
    runs.reserve(by_root.size());
    for (auto& [root, members] : by_root) runs.push_back(std::move(members));
    return runs;
  }

  void join_by_run_id() {
    std::unordered_map<std::string_view, size_t> first;
    for (size_t i = 0; i < sources_.size(); ++i)
      runs_.join(first.emplace(field_text(sources_[i].header.identity.run_id), i).first->second, i);
  }

  void join_by_communicator() {
    std::unordered_map<uint64_t, size_t> first;
    for (size_t i = 0; i < lives_.size(); ++i) {
      for (const uint64_t communicator : lives_[i].communicators)
        runs_.join(first.emplace(communicator, i).first->second, i);
    }
  }

  // Nodes that were started separately have different run ids, and may fail before they share a communicator. They
  // still share a rendezvous address, while they hold different ranks.
  void join_by_rendezvous() {
    constexpr int64_t kStartSpreadNs = 600'000'000'000;
    struct Part {
      int64_t started_ns;
      size_t member;
      std::set<int> ranks;
    };
    std::map<uint64_t, std::map<size_t, Part>> by_rendezvous;
    for (size_t i = 0; i < sources_.size(); ++i) {
      const wire::Identity& identity = sources_[i].header.identity;
      if (identity.rendezvous == 0) continue;
      by_rendezvous[identity.rendezvous]
          .try_emplace(runs_.root(i), Part{identity.run_started_ns, i})
          .first->second.ranks.insert(identity.rank);
    }
    for (auto& [rendezvous, parts_by_root] : by_rendezvous) {
      std::vector<Part> parts;
      for (auto& [root, part] : parts_by_root) parts.push_back(std::move(part));
      std::sort(parts.begin(), parts.end(), [](const Part& a, const Part& b) { return a.started_ns > b.started_ns; });
      for (size_t whole = 0, i = 1; i < parts.size(); ++i) {
        const bool clash = std::any_of(parts[i].ranks.begin(), parts[i].ranks.end(),
                                       [&](int rank) { return parts[whole].ranks.contains(rank); });
        if (clash || parts[whole].started_ns - parts[i].started_ns > kStartSpreadNs) {
          whole = i;
          continue;
        }
        runs_.join(parts[whole].member, parts[i].member);
        parts[whole].ranks.merge(parts[i].ranks);
      }
    }
  }

  // A header names only the first communicator of its process. A later one may be shared with another run.
  void read_where_runs_overlap() {
    struct Span {
      int64_t from_ns = INT64_MAX;
      int64_t until_ns = 0;
      Members members;
    };
    std::map<size_t, Span> by_root;
    for (size_t i = 0; i < lives_.size(); ++i) {
      if (!lives_[i].used_gpu) continue;
      Span& span = by_root[runs_.root(i)];
      span.from_ns = std::min(span.from_ns, lives_[i].started_ns);
      span.until_ns = std::max(span.until_ns, surely_gone_ns(lives_[i]));
      span.members.push_back(i);
    }
    std::erase_if(by_root, [&](const auto& entry) {
      return std::ranges::all_of(entry.second.members, [&](size_t i) { return lives_[i].communicators.empty(); });
    });
    for (const auto& [root, span] : by_root) {
      for (const size_t member : span.members) {
        const auto ran_beside = [&, own_root = root](const auto& other) {
          return other.first != own_root && other.second.from_ns <= surely_gone_ns(lives_[member]) &&
                 lives_[member].started_ns <= other.second.until_ns;
        };
        if (std::ranges::any_of(by_root, ran_beside)) read_definitions(member);
      }
    }
  }

  void find_attempts(const Members& members) {
    const auto assign = [&] {
      std::vector<Life> lives;
      lives.reserve(members.size());
      for (const size_t member : members) lives.push_back(lives_[member]);
      const std::vector<AttemptRange> ranges = assign_attempts(lives);
      for (size_t i = 0; i < members.size(); ++i) sources_[members[i]].attempts = ranges[i];
    };
    assign();
    const auto first_attempt = [&](size_t member) { return sources_[member].attempts.first; };
    const auto [earliest, latest] = std::ranges::minmax(members, {}, first_attempt);
    if (first_attempt(earliest) == first_attempt(latest)) return;
    read_where_attempts_touch(members);
    assign();
  }

  // What looks like a restart is none if a parent saw the old ranks alive later, or if they joined the new ones.
  void read_where_attempts_touch(const Members& members) {
    std::unordered_set<uint64_t> parents;
    std::map<int, int64_t> begins;
    std::set<std::tuple<uint64_t, int, int>> children;  // By parent, rank and attempt.
    for (const size_t member : members) {
      const Life& life = lives_[member];
      const int attempt = sources_[member].attempts.first;
      parents.insert(life.parent);
      int64_t& begin_ns = begins.emplace(attempt, life.started_ns).first->second;
      begin_ns = std::min(begin_ns, life.started_ns);
      if (life.rank >= 0 && life.restart_count > 0) children.emplace(life.parent, life.rank, life.restart_count);
    }
    std::set<int> attempts_reached;
    for (const size_t member : members) {
      const Life& life = lives_[member];
      const auto next = begins.upper_bound(sources_[member].attempts.first);
      // A shortcut for the usual restart, in which torchrun's agent has ended all its workers and raised the restart
      // count.
      const bool was_restarted = children.contains({life.parent, life.rank, life.restart_count + 1});
      if (next == begins.end() || was_restarted || life.communicators.empty()) continue;
      for (auto later = next; later != begins.end() && later->second <= surely_gone_ns(life); ++later) {
        attempts_reached.insert(later->first);
        read_definitions(member);
      }
    }
    for (const size_t member : members) {
      if (parents.contains(lives_[member].id) || attempts_reached.contains(sources_[member].attempts.first))
        read_definitions(member);
    }
  }

  void read_definitions(size_t index) {
    if (was_read_[index]) return;
    was_read_[index] = true;
    try {
      const Trace trace = sources_[index].read_definitions();
      add_communicators(trace, lives_[index]);
      add_ends_of_children(trace, lives_[index]);
    } catch (const InputError&) {
      // Go by the header alone. The error is reported when the whole trace is read.
      return;
    }
  }

  static void add_communicators(const Trace& trace, Life& life) {
    // With NCCL_COMM_ID every run has the same identities. The shim then leaves the header's one unset.
    const bool are_unique = trace.header.identity.first_communicator != 0;
    for (const auto& communicator : trace.all<wire::Communicator>()) {
      if (communicator.origin == wire::Origin::kUniqueId && !are_unique) return;
      // Members of a split or a shrunk communicator have met before.
      if (communicator.origin != wire::Origin::kUniqueId && communicator.origin != wire::Origin::kGrow) continue;
      for (const uint64_t identity : {communicator.identity, communicator.alias}) {
        if (identity != 0) life.communicators.push_back(identity);
      }
    }
  }

  // The first event counts, because a parent may reap a child long after it has ended it and started the next.
  void add_ends_of_children(const Trace& trace, const Life& parent) {
    std::unordered_set<size_t> dated;
    for (const auto& event : trace.all<wire::ChildEvent>()) {
      const int64_t time_ns = std::clamp<int64_t>(trace.time_ns(event.ticks), 0, kStillAliveNs);
      for (auto [found, end] = by_id_.equal_range(process_id(trace.header.identity, event.pid)); found != end;
           ++found) {
        Life& child = lives_[found->second];
        if (child.is_seen_to_end || child.started_ns < parent.started_ns || child.started_ns > time_ns) continue;
        if (dated.insert(found->second).second) child.last_alive_ns = std::max(child.last_alive_ns, time_ns);
        child.is_seen_to_end = event.action == wire::ChildAction::kDiedOfSignal;
      }
    }
  }

  std::vector<Source> sources_;
  std::vector<Life> lives_;
  std::vector<bool> was_read_;
  std::unordered_multimap<uint64_t, size_t> by_id_;
  DisjointSets runs_;
};

}  // namespace

std::vector<Run> group_into_runs(std::vector<Source> sources) { return Grouping(std::move(sources)).take_runs(); }

}  // namespace gputrace
