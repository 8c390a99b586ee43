#include "shim/nccl/communicators.hpp"

#include "shim/nccl/last_error.hpp"
#include "shim/process/libraries.hpp"
#include "shim/python/exceptions.hpp"
#include "shim/recording/description.hpp"
#include "shim/recording/host_evidence.hpp"
#include "tracer/format/hash.hpp"

namespace gputrace::shim {
namespace {

struct Communicators {
  WordMap<Communicator*, 1 << 14> by_handle;
  WordMap<uint32_t, 1 << 10> occurrences;
  std::atomic<Communicator*> awaited[256];
  std::atomic<int> awaited_count;
  std::atomic<uint64_t> local_identities;
};
PER_TRACE(Communicators, communicators);

uint64_t local_identity() { return mix(session.writer.header().identity.nonce, ++communicators.local_identities); }

// Only a hash is stored: the id holds an address and a secret.
uint64_t identity_of(const ncclUniqueId* id, int rank) {
  if (id == nullptr) return local_identity();
  const uint64_t identity = hash_text(bytes_of(id));
  if (variable("NCCL_COMM_ID") != nullptr)
    return mix(identity, communicators.occurrences.increment(mix(identity, rank)));
  uint64_t none = 0;
  std::atomic_ref(session.writer.header().identity.first_communicator).compare_exchange_strong(none, identity);
  return identity;
}

wire::Communicator blank(wire::Origin origin, uint64_t identity, int device, int rank = -1, int size = -1) {
  return {.identity = identity,
          .ticks = ticks(),
          .rank = rank,
          .size = size,
          .device = static_cast<int16_t>(device),
          .origin = origin};
}

// The record is written before the call, so that a creation that hangs still shows which ranks joined.
Creation begin_creation(Call& call, wire::Communicator record, const ncclComm_t* out) {
  note_environment();
  describe_libraries();
  note_first_links(Note());
  record.site = exact_site();
  Communicator* created = add_communicator(record, out);
  if (call.event == nullptr) {
    if (this_thread.group_depth > 0) call.flags |= wire::kGrouped;
    call.open_at(record.site, Kind::kCreateCommunicator, wire::CommunicatorCall{created != nullptr ? created->id : 0});
  }
  return {created};
}

wire::Communicator child_of(const Communicator& parent, wire::Origin origin, uint64_t distinction) {
  const uint64_t identity = mix(mix(parent.record->identity, static_cast<uint64_t>(origin)), distinction);
  wire::Communicator record = blank(origin, identity, parent.record->device);
  record.parent = parent.id;
  if (parent.record->origin == wire::Origin::kUnseen) record.origin = wire::Origin::kUnseen;
  return record;
}

// The handle's address may be in a stack frame that the job has left, so read it safely.
bool collect(Communicator& communicator) {
  char bytes[sizeof(ncclComm_t)]{};
  if (read_safely(communicator.out, bytes) == 0 || output_of(bytes) == 0) return false;
  communicators.by_handle.set(output_of(bytes), &communicator);
  return true;
}

}  // namespace

void collect_handles() {
  if (communicators.awaited_count == 0) return;
  for (std::atomic<Communicator*>& slot : communicators.awaited) {
    Communicator* awaited = slot;
    if (awaited != nullptr && collect(*awaited) && slot.compare_exchange_strong(awaited, nullptr))
      --communicators.awaited_count;
  }
}

bool awaits_handles() { return communicators.awaited_count != 0; }

Communicator* known_communicator(ncclComm_t handle) { return communicators.by_handle.find(word(handle)); }

Communicator* find_communicator(ncclComm_t handle) {
  Communicator* known = communicators.by_handle.find(word(handle));
  if (known != nullptr || handle == nullptr) return known;
  collect_handles();
  known = communicators.by_handle.find(word(handle));
  if (known == nullptr) {
    known = add_communicator(blank(wire::Origin::kUnseen, local_identity(), wire::kNoDevice), nullptr);
    communicators.by_handle.set(word(handle), known);
  }
  return known;
}

void place_communicator(Communicator& communicator, ncclComm_t handle, const Entry& entry) {
  communicator.placed = true;
  const auto ask = [&](const char* name, auto& field) {
    const auto query = reinterpret_cast<decltype(&ncclCommCount)>(symbol_beside(entry.real, name));
    if (int value = 0; field < 0 && query != nullptr && query(handle, &value) == ncclSuccess) field = value;
  };
  ask("ncclCommUserRank", communicator.record->rank);
  ask("ncclCommCount", communicator.record->size);
  ask("ncclCommCuDevice", communicator.record->device);
}

void note_communicator_error(Communicator& communicator, int result) {
  if (communicator.record->result == 0) communicator.record->result = result;
  if (communicator.record->state == CommunicatorState::kCreating)
    communicator.record->state = CommunicatorState::kFailed;
}

void Creation::leave(Call& call) const {
  if (created == nullptr) return;
  if (call.failed()) {
    note_communicator_error(*created, call.result);
    return close_communicator(*created);
  }
  const bool complete = call.result == 0 && this_thread.group_depth == 0;
  if (complete) {
    created->record->state = CommunicatorState::kReady;
    disregard_last_error(call.entry);
  }
  if (const uint64_t handle = output_of(created->out); handle != 0) {
    communicators.by_handle.set(handle, created);
    return;
  }
  for (std::atomic<Communicator*>& slot : communicators.awaited) {
    if (Communicator* none = nullptr; slot.compare_exchange_strong(none, created)) {
      ++communicators.awaited_count;
      return;
    }
  }
}

void InitRank::enter(Call& call) {
  creation =
      begin_creation(call, blank(wire::Origin::kUniqueId, identity_of(id, rank), call.device(), rank, size), out);
}

void InitAll::enter(Call& call) {
  const uint64_t identity = local_identity();
  for (int rank = 0; out != nullptr && rank < std::min(count, wire::kMaxDevices); ++rank) {
    const int device = devices != nullptr ? devices[rank] : rank;
    creations[rank] = begin_creation(call, blank(wire::Origin::kInitAll, identity, device, rank, count), out + rank);
  }
}

void InitAll::leave(Call& call) const {
  for (const Creation& creation : creations) creation.leave(call);
}

void Split::enter(Call& call) {
  Communicator* source = find_communicator(parent);
  if (source == nullptr) return;
  if (!source->placed) place_communicator(*source, parent, call.entry);
  const uint32_t number = ++source->counts->splits;
  if (colour == NCCL_SPLIT_NOCOLOR) {
    if (this_thread.group_depth > 0) call.flags |= wire::kGrouped;
    call.open(Kind::kCreateCommunicator, wire::CommunicatorCall{.parent = source->id});
    return;
  }
  wire::Communicator record =
      child_of(*source, wire::Origin::kSplit, uint64_t{number} << 32 | static_cast<uint32_t>(colour));
  record.key = key;
  creation = begin_creation(call, record, out);
  if (creation.created != nullptr) creation.created->counts->split_number = number;
}

void Shrink::enter(Call& call) {
  Communicator* source = find_communicator(parent);
  if (source == nullptr) return;
  uint64_t exclusions = ++source->resizes;  // A sum, since ranks may list them in any order.
  int excluded_before = 0;
  for (int i = 0; excluded != nullptr && i < count; ++i) {
    exclusions += mix(0, excluded[i]);
    excluded_before += excluded[i] < source->record->rank ? 1 : 0;
  }
  wire::Communicator record = child_of(*source, wire::Origin::kShrink, exclusions);
  if (source->record->rank >= 0) {
    record.rank = source->record->rank - excluded_before;
    record.size = source->record->size - count;
  }
  creation = begin_creation(call, record, out);
}

void Grow::enter(Call& call) {
  Communicator* source = find_communicator(parent);
  const uint64_t shared = id != nullptr ? hash_text(bytes_of(id)) : 0;
  wire::Communicator record = blank(wire::Origin::kGrow, shared, call.device(), rank, size);
  if (source != nullptr) {
    record = child_of(*source, wire::Origin::kGrow, ++source->resizes);
    record.alias = shared;
    record.rank = source->record->rank;
    record.size = size;
  }
  creation = begin_creation(call, record, out);
}

void EndCommunicator::enter(Call& call) {
  note_exception_in_flight();
  Communicator* communicator = find_communicator(handle);
  call.open(Kind::kEndCommunicator, wire::CommunicatorCall{communicator != nullptr ? communicator->id : 0});
  if (communicator == nullptr || state == CommunicatorState::kReady) return;
  if (state == CommunicatorState::kAborted) call.keep(mix(communicator->id, call.entry.api));
  communicator->record->state = state;
  communicators.by_handle.erase(word(handle));
  ended = communicator;
}

void EndCommunicator::leave(Call&) const {
  if (ended != nullptr) close_communicator(*ended);
}

void Revoke::enter(Call& call) {
  communicator = find_communicator(handle);
  call.open(Kind::kEndCommunicator, wire::CommunicatorCall{communicator != nullptr ? communicator->id : 0});
  if (communicator == nullptr) return;
  call.keep(mix(communicator->id, call.entry.api));
  state_before = std::exchange(communicator->record->state, CommunicatorState::kRevoked);
  communicator->counts->revoked = 1;
}

void Revoke::leave(Call& call) const {
  if (communicator == nullptr || !was_refused(call) || state_before == CommunicatorState::kRevoked) return;
  communicator->record->state = state_before;
  communicator->counts->revoked = 0;
}

}  // namespace gputrace::shim
