#include "analyzers/blame/gatherings.hpp"

#include <algorithm>

#include "analyzers/blame/candidates.hpp"
#include "analyzers/blame/time.hpp"

namespace gputrace {
namespace {

// NCCL buffers 1 to 4 MiB for each of up to 32 channels, in eight slots.
constexpr uint64_t kAlwaysBuffered = 1 << 20;
constexpr uint64_t kNeverBuffered = 128 << 20;
constexpr uint64_t kSlots = 8;

bool only_sends(const Member& member, const Operation& operation) {
  if (operation.kind == OperationKind::kBroadcast || operation.kind == OperationKind::kScatter)
    return operation.root == member.rank;
  return (operation.kind == OperationKind::kReduce || operation.kind == OperationKind::kGather) &&
         operation.root != member.rank;
}

Channel opposite_of(const Member& member, const Operation& transfer) {
  return {transfer.kind == OperationKind::kSend ? OperationKind::kReceive : OperationKind::kSend, member.rank};
}

// How many transfers the member has called on the channel. Unknown if its older operations were lost and none on that
// channel remains.
std::optional<uint64_t> transfers_called(const Member& member, Channel channel) {
  const auto found = member.transfers.find(channel);
  if (found != member.transfers.end() && !found->second.empty()) return found->second.back().sequence;
  return member.process->provenance.shows_all_operations || member.transfer_count == 0 ? std::optional<uint64_t>(0)
                                                                                       : std::nullopt;
}

Need need_of_send(const Operation& send, uint64_t received) {
  // The first send connects the two ranks, so it needs the receiver however small it is.
  if (send.progress == Progress::kCalled && send.sequence == 1) return Need::kCertain;
  const uint64_t backlog = send.sequence - std::min(received, send.sequence - 1);
  if (send.bytes() > kNeverBuffered) return Need::kCertain;
  return backlog > kSlots || backlog * send.bytes() > kAlwaysBuffered ? Need::kPossible : Need::kUnlikely;
}

}  // namespace

bool is_gone(const Process& process) {
  return process.own_failure() != nullptr || process.fate == Fate::kFailed || process.fate == Fate::kSucceeded;
}

Gatherings::Gatherings(const Job& job) : job_(job) {
  for (const auto& process : job.processes) {
    const bool is_idle = process->rank && !is_gone(*process) && !has_strong_wait(*process) &&
                         counts_launches(*process) &&
                         lived_since(job, *process, process->last_progress_ns()) >= kLongWait;
    if (!is_idle) continue;
    for (const auto& [id, kernel] : process->kernels) {
      if (kernel.launches == 0) continue;
      uint64_t& fewest = fewest_launches_.try_emplace({process->world, kernel.name}, kernel.launches).first->second;
      fewest = std::min(fewest, kernel.launches);
    }
  }
  for (const auto& process : job.processes) {
    for (const Batch& batch : process->batches) {
      std::vector<Requirement>& requirements = of_batches_[&batch];
      for (const Batch::Item& item : batch.items) {
        if (const auto requirement = add_operation(*process, batch, item)) requirements.push_back(*requirement);
      }
    }
    for (const Wait& wait : process->waits) of_waits_[&wait] = add_wait(*process, wait);
  }
  for (const auto& [key, entry] : by_key_) find_absent(key, *entry);
}

Gatherings::Entry& Gatherings::join(const Key& key, const Communicator* communicator, const Gathering::Party& party) {
  Entry*& entry = by_key_[key];
  if (entry == nullptr) entry = &entries.emplace_back(Entry{{std::get<Gathering::Kind>(key), communicator}});
  entry->gathering.parties.push_back(party);
  return *entry;
}

uint64_t Gatherings::settled_until(const Communicator& communicator) {
  const auto [known, is_new] = settled_until_.try_emplace(&communicator, 0);
  if (!is_new) return known->second;
  uint64_t called_by_all = UINT64_MAX;
  for (const Member* member : communicator.members) {
    called_by_all = std::min(called_by_all, member->collective_count);
    const auto last =
        std::find_if(member->collectives.rbegin(), member->collectives.rend(), [](const Operation& operation) {
          return operation.progress == Progress::kFinished && needs_everyone(operation.kind);
        });
    if (last != member->collectives.rend()) known->second = std::max(known->second, last->sequence);
  }
  // A broken connection also ends a collective's kernel, so count no further than what all ranks have called.
  return known->second = std::min(known->second, called_by_all);
}

std::optional<Gatherings::Requirement> Gatherings::add_operation(const Process& process, const Batch& batch,
                                                                 const Batch::Item& item) {
  const Member* member = process.member(item.member);
  if (member == nullptr || member->communicator->size == 1) return std::nullopt;
  const Operation& operation = item.operation;
  const Communicator& communicator = *member->communicator;
  const Gathering::Party party{&process, member, &operation, &batch, nullptr, operation.site};
  if (member->origin == Origin::kUnseen || operation.sequence == 0)
    return {{&join({Gathering::Kind::kUnseen, nullptr, process.world, 0, 0}, nullptr, party), Need::kCertain}};
  if (!is_transfer(operation.kind)) {
    if (operation.sequence <= settled_until(communicator)) return std::nullopt;
    const bool may_be_buffered =
        only_sends(*member, operation) && operation.bytes() <= kNeverBuffered && batch.enqueued;
    return {{&join({Gathering::Kind::kCollective, &communicator, 0, 0, operation.sequence}, &communicator, party),
             may_be_buffered ? Need::kPossible : Need::kCertain}};
  }
  const bool sends = operation.kind == OperationKind::kSend;
  const Member* peer = communicator.member(operation.root);
  const Operation* counterpart =
      peer != nullptr ? peer->transfer(opposite_of(*member, operation), operation.sequence) : nullptr;
  if (peer == member || (counterpart != nullptr && counterpart->progress == Progress::kFinished)) return std::nullopt;
  Operation send = operation;
  send.progress = batch.enqueued ? Progress::kEnqueued : Progress::kCalled;
  const uint64_t received =
      peer != nullptr ? transfers_called(*peer, opposite_of(*member, operation)).value_or(0) : operation.sequence;
  const Key key{Gathering::Kind::kTransfer, &communicator, sends ? member->rank : operation.root,
                sends ? operation.root : member->rank, operation.sequence};
  return {{&join(key, &communicator, party), sends ? need_of_send(send, received) : Need::kCertain}};
}

std::vector<Gatherings::Requirement> Gatherings::add_wait(const Process& process, const Wait& wait) {
  const Member* member = process.member(wait.member);
  const Gathering::Party party{&process, member, nullptr, nullptr, nullptr, wait.site};
  const auto with_members = [&](Gathering::Kind kind, int variant, Need need) {
    if (member == nullptr) return std::vector<Requirement>();
    if (member->origin == Origin::kUnseen)
      return std::vector<Requirement>{
          {&join({Gathering::Kind::kUnseen, nullptr, process.world, 0, 0}, nullptr, party), need}};
    return std::vector<Requirement>{
        {&join({kind, member->communicator, variant, 0, wait.number}, member->communicator, party), need}};
  };
  switch (wait.kind) {
    case WaitKind::kCreation:
      return with_members(Gathering::Kind::kCreation, 0, Need::kCertain);
    case WaitKind::kSplit:
      return with_members(Gathering::Kind::kCreation, 1, Need::kCertain);
    case WaitKind::kMeeting:
      return with_members(Gathering::Kind::kMeeting, 0, Need::kCertain);
    case WaitKind::kTeardown:
      // NCCL needs all ranks of a node to take part in a teardown, but a graph that uses the communicator can also
      // block it.
      return with_members(Gathering::Kind::kTeardown, 0, Need::kPossible);
    case WaitKind::kHost:
      return {{&join({Gathering::Kind::kHost, nullptr, process.world, 0, 0}, nullptr, party), Need::kCertain}};
    case WaitKind::kInLibrary:
      return {{&join({Gathering::Kind::kUnseen, nullptr, process.world, 0, 0}, nullptr, party), Need::kCertain}};
    default:
      const auto requirement = add_peer_kernel(process, wait);
      return requirement ? std::vector{*requirement} : std::vector<Requirement>();
  }
}

// A kernel waits for its peers if the knowledge tables say so. It probably does if another rank has launched it fewer
// times and is now idle.
std::optional<Gatherings::Requirement> Gatherings::add_peer_kernel(const Process& process, const Wait& wait) {
  if (!process.rank) return std::nullopt;
  const bool has_likelier_reason = std::ranges::any_of(process.batches, [&](const Batch& batch) {
    return std::ranges::count(of(batch), Need::kCertain, &Requirement::need) != 0;
  });
  const Work* chosen = nullptr;
  bool is_known = false;
  for (const Work& work : wait.kernels) {
    const Kernel& kernel = process.kernel(work.kernel);
    const auto fewest = fewest_launches_.find({process.world, kernel.name});
    const bool is_ahead = !has_likelier_reason && fewest != fewest_launches_.end() && counts_launches(process) &&
                          fewest->second < kernel.launches;
    if (is_known || (!kernel.meanings.has(Meaning::kWaitsForPeers) && (!is_ahead || chosen != nullptr))) continue;
    chosen = &work;
    is_known = kernel.meanings.has(Meaning::kWaitsForPeers);
  }
  if (chosen == nullptr) return std::nullopt;
  const Key key{Gathering::Kind::kPeerKernel, nullptr, process.world, 0,
                std::hash<std::string>()(process.kernel(chosen->kernel).name)};
  return {{&join(key, nullptr, {&process, nullptr, nullptr, nullptr, chosen, chosen->site}), Need::kPossible}};
}

void Gatherings::check_member(const Member& member, const Operation* operation, bool has_called, Entry& entry) const {
  const Process& process = *member.process;
  if (!has_called) return entry.absences.push_back({&process, &member});
  if (operation == nullptr) return;
  if ((is_gone(process) || is_stopped(process)) && operation->progress != Progress::kFinished)
    entry.dropped_out.push_back(&process);
  const Gathering::Party& first = entry.gathering.parties.front();
  const Gathering::Party& last = entry.gathering.parties.back();
  const int64_t called_ns = job_time(process, operation->called_ns);
  for (const Gathering::Party* party : {&first, &last}) {
    const Process& other = *party->process;
    const bool is_late = &other != &process && other.gave_up_ns && called_ns > job_time(other, *other.gave_up_ns) &&
                         called_ns > job_time(other, party->operation->called_ns) + kSecond &&
                         party->operation->called_ns < *other.gave_up_ns;
    if (is_late) return entry.absences.push_back({&process, &member, true});
  }
}

void Gatherings::find_absent(const Key& key, Entry& entry) const {
  Gathering& gathering = entry.gathering;
  const auto [kind, owner, one, other, number] = key;
  if (gathering.communicator == nullptr) return add_candidates(job_, entry);
  const Communicator& communicator = *gathering.communicator;
  if (kind == Gathering::Kind::kCreation && one == 0) return find_absent_from_creation(entry);
  if (kind == Gathering::Kind::kTransfer) {
    for (const auto& [rank, channel] :
         {std::pair(one, Channel(OperationKind::kSend, other)), {other, {OperationKind::kReceive, one}}}) {
      const Member* member = communicator.member(rank);
      if (member == nullptr) {
        gathering.untraced.push_back(rank);
        continue;
      }
      const std::optional<uint64_t> called = transfers_called(*member, channel);
      gathering.absent_are_certain &= called.has_value();
      check_member(*member, member->transfer(channel, number), called.value_or(0) >= number, entry);
    }
    return;
  }

  std::set<const Member*> waiting;
  if (kind != Gathering::Kind::kCollective) {
    for (const Gathering::Party& party : gathering.parties) waiting.insert(party.member);
  }
  for (const Member* member : communicator.members) {
    // Older traces do not count splits. There, a member that is not in the call now is taken to be absent.
    const std::optional<uint32_t> count = kind == Gathering::Kind::kMeeting ? member->meetings : member->splits;
    bool has_called = waiting.contains(member) || (count && number != 0 && *count >= number);
    if (kind == Gathering::Kind::kCollective) has_called = member->collective_count >= number;
    if (kind == Gathering::Kind::kTeardown)
      has_called = member->closed_ns != 0 || member->process->succeeded() ||
                   member->process->host != gathering.parties.front().process->host;
    gathering.absent_are_certain &= has_called || member->process->provenance.counts_operations;
    check_member(*member, kind == Gathering::Kind::kCollective ? member->collective(number) : nullptr, has_called,
                 entry);
  }
  constexpr size_t kMostUntraced = 1024;
  for (int rank = 0; !communicator.complete() && rank < communicator.size && gathering.untraced.size() < kMostUntraced;
       ++rank) {
    if (communicator.member(rank) == nullptr) gathering.untraced.push_back(rank);
  }
}

// Ranks that have not called the creation have no Member yet, so they can be identified only by their rank numbers.
void Gatherings::find_absent_from_creation(Entry& entry) const {
  Gathering& gathering = entry.gathering;
  const Communicator& communicator = *gathering.communicator;
  const Process& first = *gathering.parties.front().process;
  const auto is_created = [](const Member* member) { return member->created_ns != 0; };
  if (communicator.complete() || std::ranges::any_of(communicator.members, is_created)) return;
  const World* world = first.rank ? &job_.worlds[first.world] : nullptr;
  const bool is_numbered_like_world =
      world != nullptr && world->size == communicator.size &&
      std::ranges::all_of(communicator.members, [&](const Member* member) {
        return member->process->rank == member->rank && member->process->world == first.world;
      });
  // If there are several worlds, only a process's first communicator is taken for its world's. A later one of the same
  // size may span two worlds.
  const bool may_reach_out = job_.worlds.size() > 1 && communicator.members.front() != &first.members.front();
  if (!is_numbered_like_world || may_reach_out) return add_candidates(job_, entry);
  for (int rank = 0; rank < communicator.size; ++rank) {
    const Process* process = world->process_of(rank);
    if (communicator.member(rank) != nullptr) continue;
    if (process != nullptr)
      entry.absences.push_back({process, member_of_free_thread(*process)});
    else
      gathering.untraced.push_back(rank);
  }
}

}  // namespace gputrace
