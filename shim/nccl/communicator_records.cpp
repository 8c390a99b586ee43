#include "shim/nccl/communicator_records.hpp"

#include "tracer/format/hash.hpp"

namespace gputrace::shim {
namespace {

constexpr size_t kFirstKept = 8;

struct RecordWithCounts {
  wire::Communicator record;
  wire::CommunicatorCounts counts;
};
static_assert(offsetof(RecordWithCounts, counts) == sizeof(wire::Communicator));

struct Records {
  Lock lock;
  size_t made;
  size_t closed;
  Communicator* oldest_closed;
  Communicator* newest_closed;
  WordMap<uint64_t, 1 << 16> transfer_counts;
  Arena<16 << 20> arena;
};
PER_TRACE(Records, records);

uint64_t transfer_key(const Communicator& communicator, wire::Operation operation, int peer) {
  return mix(word(&communicator), static_cast<uint64_t>(peer) << 8 | static_cast<uint8_t>(operation));
}

// Other ranks may still be using a communicator that this one has closed, so many closed records are kept.
size_t most_closed() {
  return std::min<size_t>(session.writer.header().definitions.size / 8 / sizeof(RecordWithCounts), 2048);
}

Communicator* reuse_oldest_closed(const wire::Communicator& record) {
  Communicator* oldest = records.oldest_closed;
  if (oldest == nullptr) return nullptr;
  records.oldest_closed = oldest->next_closed;
  --records.closed;
  session.writer.set_flag(wire::kReusedCommunicators);
  // Readers skip the record while it is marked unfinished.
  wire::Type& type = session.writer.definition_at(oldest->id)->type;
  std::atomic_ref(type).exchange(wire::Type::kUnfinished);
  *oldest->record = record;
  *oldest->counts = {};
  store_release(type, wire::Type::kCommunicator);
  auto* stored = session.writer.find<RecordWithCounts>(oldest->id);
  const wire::Id id = oldest->id;
  return new (oldest) Communicator{.record = &stored->record, .counts = &stored->counts, .id = id};
}

Communicator* with_record(RecordWithCounts* stored, wire::Id id) {
  void* memory = stored != nullptr ? records.arena.make<Communicator>() : nullptr;
  if (memory == nullptr) return nullptr;
  return new (memory) Communicator{.record = &stored->record, .counts = &stored->counts, .id = id};
}

Communicator* find_place_for(const wire::Communicator& record) {
  if (records.closed > most_closed()) return reuse_oldest_closed(record);
  constexpr wire::CommunicatorCounts kNoCounts{};
  if (const wire::Id id = session.writer.try_define(record, bytes_of(&kNoCounts)))
    return with_record(session.writer.find<RecordWithCounts>(id), id);
  if (Communicator* reused = reuse_oldest_closed(record)) return reused;
  // The trace is full, so keep the record in memory: communicators that are split from this one need its identity.
  auto* unrecorded = records.arena.make<RecordWithCounts>();
  if (unrecorded != nullptr) unrecorded->record = record;
  return with_record(unrecorded, 0);
}

}  // namespace

Communicator* add_communicator(const wire::Communicator& record, const ncclComm_t* out) {
  const Holding holding(records.lock);
  Communicator* communicator = holding ? find_place_for(record) : nullptr;
  if (communicator == nullptr || communicator->id == 0) session.writer.count_drop(wire::kDropCommunicator);
  if (communicator == nullptr) return nullptr;
  communicator->out = out;
  communicator->is_among_first = records.made++ < kFirstKept;
  communicator->placed = record.rank >= 0 && record.size >= 0;
  return communicator;
}

void close_communicator(Communicator& communicator) {
  for (int peer = 0; communicator.record->transfers != 0 && peer < communicator.record->size; ++peer) {
    for (const wire::Operation operation : {wire::Operation::kSend, wire::Operation::kReceive})
      records.transfer_counts.erase(transfer_key(communicator, operation, peer));
  }
  const Holding holding(records.lock);
  const bool is_listed =
      communicator.next_closed != nullptr || (records.closed != 0 && records.newest_closed == &communicator);
  if (!holding || communicator.id == 0 || communicator.is_among_first || is_listed) return;
  (records.closed++ == 0 ? records.oldest_closed : records.newest_closed->next_closed) = &communicator;
  records.newest_closed = &communicator;
}

uint64_t count_transfer(Communicator& communicator, wire::Operation operation, int peer) {
  return records.transfer_counts.increment(transfer_key(communicator, operation, peer));
}

void set_transfer_count(Communicator& communicator, wire::Operation operation, int peer, uint64_t count) {
  records.transfer_counts.set(transfer_key(communicator, operation, peer), count);
}

}  // namespace gputrace::shim
