#include "analyzers/sources/dumps/teams.hpp"

#include <algorithm>
#include <numeric>
#include <unordered_map>

#include "tracer/format/hash.hpp"

namespace gputrace {
namespace {

using Entry = Recording::Entry;
using Status = Recording::Status;

// One rank's part in one group.
struct Party {
  RecordedRank* owner;
  std::optional<size_t> group;  // In its recording, if that has entries or a status for it.
  std::vector<Entry*> entries = {};
  Member member = {};
  uint64_t finished = 0;  // The rank has finished all collectives up to this one.

  const Recording& recording() const { return *owner->recording; }
  int64_t local_id() const { return group ? recording().groups[*group].local_id : -1; }
  const Status* status(int64_t id) const {
    const auto found = recording().statuses.find(id);
    return found != recording().statuses.end() ? &found->second : nullptr;
  }
};

struct Team {
  Recording::Group group;
  std::vector<Party> parties = {};
};

uint64_t signature_of(const Operation& operation) {
  const auto [kind, root, bytes, form] = operation.signature();
  return mix(mix(mix(static_cast<uint64_t>(kind), root), bytes), form);
}

void count_own_calls(Party& party) {
  Member& member = party.member;
  for (const Entry* entry : party.entries)
    member.collective_count = std::max(member.collective_count, entry->operation.sequence);
  party.finished = member.collective_count;
  const Status* status = party.status(party.local_id());
  if (party.recording().is_dump || status == nullptr) return;
  member.collective_count = std::max<int64_t>(static_cast<int64_t>(member.collective_count), status->enqueued);
  party.finished = std::clamp<int64_t>(status->completed, 0, static_cast<int64_t>(member.collective_count));
}

// A group's status is keyed by an id that is local to its process, and only entries tie that id to the group. Ranks
// with the same set of ids created their groups in the same order, so a peer's id can be used.
std::optional<uint64_t> count_by_status(const Party& party, const Party& peer) {
  const Status *own = party.status(peer.local_id()), *its = peer.status(peer.local_id());
  const auto key = [](const auto& entry) { return entry.first; };
  const bool counts_transfers_too =
      std::ranges::any_of(peer.entries, [](const Entry* entry) { return is_transfer(entry->operation.kind); });
  if (own == nullptr || its == nullptr || counts_transfers_too || !peer.recording().is_dump ||
      std::ranges::count(party.recording().groups, peer.local_id(), &Recording::Group::local_id) != 0 ||
      !std::ranges::equal(party.recording().statuses, peer.recording().statuses, {}, key, key))
    return std::nullopt;
  // Some releases count from zero.
  const int64_t offset = static_cast<int64_t>(peer.member.collective_count) - its->enqueued;
  return offset == 0 || offset == 1 ? std::optional<uint64_t>(std::max<int64_t>(own->enqueued + offset, 0))
                                    : std::nullopt;
}

// Infers the count of collectives for a dump with no entries on the group, because they were overwritten or only active
// ones were written.
void infer_count(Party& party, std::span<const Party> peers, uint64_t furthest_finished) {
  constexpr size_t kMostAsked = 8;
  std::optional<uint64_t> count = party.recording().is_whole ? std::optional<uint64_t>(0) : std::nullopt;
  for (size_t i = 0; !count && i < std::min(peers.size(), kMostAsked); ++i) count = count_by_status(party, peers[i]);
  party.finished = party.member.collective_count = count.value_or(furthest_finished);
}

uint64_t first_unfinished(const Party& party) {
  const auto found = std::ranges::find_if(party.entries, [](const Entry* entry) {
    return entry->operation.progress != Progress::kFinished && !is_transfer(entry->operation.kind);
  });
  return found != party.entries.end() ? std::max<uint64_t>((*found)->operation.sequence, 1) : UINT64_MAX;
}

// Gloo retires a call that timed out just like one that completed, so reopen those that some rank never called.
void reopen_unanswered(Team& team) {
  uint64_t called_by_all = UINT64_MAX;
  for (const Party& party : team.parties) called_by_all = std::min(called_by_all, party.member.collective_count);
  for (Party& party : team.parties) {
    for (Entry* entry : party.entries) {
      if (entry->is_only_retired && entry->operation.sequence > called_by_all && !is_transfer(entry->operation.kind))
        entry->operation.progress = Progress::kEnqueued;
    }
  }
}

// Without the whole history, the oldest unfinished send is taken to go with the oldest unfinished receive.
void list_operations(Party& party, bool all_are_whole) {
  Member& member = party.member;
  party.finished = std::min(party.finished, first_unfinished(party) - 1);
  member.collectives.reserve(party.entries.size());
  for (Entry* entry : party.entries) {
    Operation& operation = entry->operation;
    if (!entry->is_understood) continue;
    if (is_transfer(operation.kind)) {
      ++member.transfer_count;
      if (!all_are_whole && operation.progress == Progress::kFinished) continue;
      std::vector<Operation>& channel = member.transfers[{operation.kind, operation.root}];
      operation.sequence = channel.size() + 1;
      channel.push_back(operation);
    } else if (member.collectives.empty() || member.collectives.back().sequence < operation.sequence) {
      member.collectives.push_back(operation);
    }
  }
  if (!party.entries.empty()) member.began_ns = party.entries.front()->operation.called_ns;
}

// A dump that lists only unfinished collectives has finished the others. Adding those shows that the ranks still in
// them are not waiting for this one.
void add_unlisted(Team& team) {
  std::map<uint64_t, Operation> unfinished;
  for (const Party& party : team.parties) {
    if (const Operation* operation = party.member.collective(party.finished + 1))
      unfinished.emplace(operation->sequence, *operation);
  }
  for (Party& party : team.parties) {
    std::vector<Operation>& own = party.member.collectives;
    for (auto [sequence, operation] : unfinished) {
      if (sequence > party.finished || party.member.collective(sequence) != nullptr) continue;
      operation.site = {};
      operation.progress = Progress::kFinished;
      own.insert(std::ranges::lower_bound(own, sequence, {}, &Operation::sequence), operation);
    }
  }
}

// A trace knows more of each call than a dump, so where the two agree, the dump's call is taken to be the same.
void align_with(const Member& traced, Party& party) {
  party.member.identity = traced.identity;
  for (Operation& operation : party.member.collectives) {
    const Operation* same = traced.collective(operation.sequence);
    const bool agrees = same != nullptr && same->kind == operation.kind &&
                        (same->bytes() == operation.bytes() || operation.type == kUnstated);
    operation.digest = agrees ? same->digest : signature_of(operation);
    if (agrees)
      std::tie(operation.root, operation.reduction, operation.count, operation.type) =
          std::tie(same->root, same->reduction, same->count, same->type);
    // PyTorch and NCCL may count differently, as when one PyTorch call makes several NCCL calls.
    if (same != nullptr && !agrees && operation.progress == Progress::kFinished)
      party.owner->process->provenance.counts_operations = false;
  }
}

class Teams {
 public:
  Teams(std::span<RecordedRank> ranks, int world_size) : world_(std::make_shared<std::vector<int>>(world_size)) {
    std::iota(world_->begin(), world_->end(), 0);
    for (RecordedRank& rank : ranks) by_rank_[rank.process->declared.rank] = &rank;
    for (const bool dumps : {true, false}) {
      for (RecordedRank& rank : ranks) {
        if (rank.recording != nullptr && rank.recording->is_dump == dumps) add_parties(rank);
      }
    }
    for (auto& [key, team] : teams_) complete(team, key);
  }

 private:
  void add_parties(RecordedRank& rank) {
    Recording& recording = *rank.recording;
    rank.member_ids.resize(recording.groups.size());
    std::vector<std::vector<Entry*>> entries(recording.groups.size());
    for (Entry& entry : recording.entries) entries[entry.group].push_back(&entry);
    for (size_t index = 0; index < recording.groups.size(); ++index) {
      Recording::Group group = recording.groups[index];
      if (group.backend.empty()) continue;
      if (!recording.is_dump) group.ranks = ranks_by_dumps(group, recording.rank);
      if (group.is_default()) group.ranks = world_;
      // Groups that were split from one call share a name, but no rank.
      const uint64_t key = hash_text(group.name, hash_text(group.backend, group.ranks ? group.ranks->front() + 1 : 0));
      Team& team = teams_.try_emplace(key, Team{group}).first->second;
      if (!team.parties.empty() && team.parties.back().owner == &rank) continue;
      team.parties.push_back({&rank, index, std::move(entries[index])});
      team.parties.back().member.rank = group.own_rank;
      count_own_calls(team.parties.back());
    }
  }

  std::shared_ptr<const std::vector<int>> ranks_by_dumps(const Recording::Group& group, int rank) const {
    for (const auto& [key, team] : teams_) {
      if (team.group.name == group.name && team.group.ranks && std::ranges::count(*team.group.ranks, rank) != 0)
        return team.group.ranks;
    }
    return nullptr;
  }

  void add_silent_parties(Team& team) {
    const size_t listed = team.parties.size();
    std::map<const RecordedRank*, size_t> index_of;
    uint64_t furthest_finished = 0;
    for (const Party& party : team.parties) {
      index_of.emplace(party.owner, index_of.size());
      furthest_finished = std::max(furthest_finished, std::min(party.finished, first_unfinished(party) - 1));
    }
    for (int place = 0; const int world_rank : *team.group.ranks) {
      const auto found = by_rank_.find(world_rank);
      RecordedRank* rank = found != by_rank_.end() ? found->second : nullptr;
      const bool has_dump = rank != nullptr && rank->recording != nullptr && rank->recording->is_dump;
      if (has_dump && index_of.emplace(rank, team.parties.size()).second) {
        Party party{rank, std::nullopt};
        infer_count(party, std::span(team.parties).first(listed), furthest_finished);
        team.parties.push_back(std::move(party));
      }
      if (index_of.contains(rank)) team.parties[index_of[rank]].member.rank = place;
      ++place;
    }
  }

  // If a group's ranks are not listed, its size is known only if there is evidence from every rank of the job.
  int size_of(const Team& team) const {
    if (team.group.ranks) return static_cast<int>(team.group.ranks->size());
    const auto was_heard = [&](int rank) {
      const auto found = by_rank_.find(rank);
      const Recording* recording = found != by_rank_.end() ? found->second->recording : nullptr;
      return recording != nullptr && (recording->is_dump || !recording->entries.empty());
    };
    int size = static_cast<int>(team.parties.size());
    for (const Party& party : team.parties) size = std::max(size, party.member.rank + 1);
    return size > 1 && std::ranges::all_of(*world_, was_heard) ? size : 0;
  }

  // Of several traced communicators with these ranks, the one with the nearest count of collectives.
  const Member* traced_member(const Team& team) const {
    const auto count = static_cast<int64_t>(team.parties.front().member.collective_count);
    const auto distance = [&](const Member& one) {
      return std::abs(static_cast<int64_t>(one.collective_count) - count);
    };
    const Member* best = nullptr;
    for (int place = 0;
         team.group.ranks && team.group.backend == "nccl" && place < std::ssize(*team.group.ranks) && best == nullptr;
         ++place) {
      const auto found = by_rank_.find((*team.group.ranks)[place]);
      if (found == by_rank_.end() || found->second->recording != nullptr) continue;
      for (const Member& member : found->second->process->members) {
        const bool fits = member.rank == place && member.size == std::ssize(*team.group.ranks);
        if (fits && (best == nullptr || distance(member) < distance(*best))) best = &member;
      }
    }
    return best;
  }

  void complete(Team& team, uint64_t identity) {
    if (team.group.ranks) add_silent_parties(team);
    reopen_unanswered(team);
    const bool all_are_whole = std::ranges::all_of(team.parties, &Recording::is_whole, &Party::recording);
    const int size = size_of(team);
    const bool has_description = !team.group.description.empty() && team.group.description != "undefined";
    std::vector<Member*> members;
    for (Party& party : team.parties) {
      list_operations(party, all_are_whole);
      Member& member = *members.emplace_back(&party.member);
      member.identity = identity;
      member.size = size;
      member.world_ranks = team.group.ranks;
      member.group = team.group.is_default() ? "default" : has_description ? team.group.description : team.group.name;
    }
    if (const Member* traced = traced_member(team)) {
      for (Party& party : team.parties) align_with(*traced, party);
    } else if (!set_digests(members)) {
      add_unlisted(team);
    }
    for (Party& party : team.parties) {
      Process& process = *party.owner->process;
      party.member.id = process.members.size() + 1;
      if (party.group) party.owner->member_ids[*party.group] = party.member.id;
      process.collective_count += party.member.collective_count;
      process.members.push_back(std::move(party.member));
    }
  }

  std::shared_ptr<std::vector<int>> world_;
  std::map<int, RecordedRank*> by_rank_;
  std::map<uint64_t, Team> teams_;
};

}  // namespace

void add_members(std::span<RecordedRank> ranks, int world_size) { Teams(ranks, std::max(world_size, 1)); }

std::optional<uint64_t> set_digests(std::span<Member* const> members) {
  // A log gives no types, so its calls are compared with a dump's by their kind and count alone.
  const auto agree = [](const Operation& one, const Operation& other) {
    if (one.type != kUnstated && other.type != kUnstated) return one.signature() == other.signature();
    return one.kind == other.kind && (one.count == other.count || one.count == 0 || other.count == 0);
  };
  std::unordered_map<uint64_t, const Operation*> first_at;
  uint64_t parting = UINT64_MAX;
  for (const Member* member : members) {
    for (const Operation& operation : member->collectives) {
      if (!agree(operation, *first_at.try_emplace(operation.sequence, &operation).first->second))
        parting = std::min(parting, operation.sequence);
    }
  }
  if (parting == UINT64_MAX) return std::nullopt;
  const Operation usual = *first_at[parting];
  for (Member* member : members) {
    const Operation* own = member->collective(parting);
    const auto digest = static_cast<uint32_t>(signature_of(own != nullptr ? *own : usual));
    for (Operation& operation : member->collectives) operation.digest = operation.sequence >= parting ? digest : 0;
  }
  return parting;
}

}  // namespace gputrace
