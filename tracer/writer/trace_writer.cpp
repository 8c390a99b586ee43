// Writing records. trace_storage.cpp has what lies under them.
#include "tracer/writer/trace_writer.hpp"

#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <utility>

namespace gputrace {
namespace {

// How far records of this type may fill the region. Types that are unbounded or dispensable stop early, to leave room
// for the essential ones.
uint64_t share_for(wire::Type type, uint64_t capacity, Extent extent) {
  switch (type) {
    case wire::Type::kText:
    case wire::Type::kLibrary:
    case wire::Type::kNativeFrame:
    case wire::Type::kPythonFrame:
    case wire::Type::kModule:
    case wire::Type::kKernel:
    case wire::Type::kMemoryState:
    case wire::Type::kChildEvent:
    case wire::Type::kLoop:
    case wire::Type::kCollectiveSite:
    case wire::Type::kCaughtExceptions:
    case wire::Type::kName:
    case wire::Type::kProcessGroup:
    case wire::Type::kGraphNode:
    case wire::Type::kStreamKind:
      return extent == Extent::kFull ? capacity / 2 : capacity / 8 * 7;
    case wire::Type::kTimeTotal:
    case wire::Type::kMemoryTotal:
      return capacity / 16 * 9;
    case wire::Type::kKeptEvent:
      return extent == Extent::kFull ? capacity / 8 * 5 : capacity;
    case wire::Type::kCommunicator:
      return capacity / 16 * 15;
    default:
      return capacity;
  }
}

// For two seconds at most, since the thread that it waits for may be this one, under a signal handler.
template <class Condition>
void wait_while(Condition holds) {
  const int error_number = errno;
  const timespec nap{0, 50'000};
  for (int naps = 0; naps < 20000 && holds(); ++naps) syscall(SYS_nanosleep, &nap, nullptr);
  errno = error_number;
}

}  // namespace

// Keeps a definition from being written to a trace that is just being copied to a file.
class TraceWriter::Appending {
 public:
  explicit Appending(TraceWriter& writer) : count_(writer.appenders_) {
    const std::atomic_ref is_moving(writer.is_moving_);
    for (++count_; is_moving && !has_waited_out_; ++count_) {
      --count_;
      wait_while([&] { return is_moving.load(); });
      has_waited_out_ = is_moving;
    }
  }
  ~Appending() { --count_; }

 private:
  std::atomic_ref<int> count_;
  bool has_waited_out_ = false;
};

int TraceWriter::move_to(int file, Extent extent, bool may_grow) {
  const uint64_t length = may_grow ? size_ : length_of(extent);
  if (const int error = prepare_file(file, length, length_of(extent)); error != 0) return error;
  if (const int error = extent == Extent::kFull ? make_writable() : 0; error != 0) return error;
  std::atomic_ref(is_moving_).store(true);
  wait_while([&] { return std::atomic_ref(appenders_).load() != 0; });
  const int error = copy_and_map(file, length);
  if (error == 0) take_extent(extent);
  std::atomic_ref(is_moving_).store(false);
  return error;
}

void TraceWriter::give_up(wire::Chunk* chunk, wire::RingIndex ring) const {
  if (chunk == nullptr) return;
  if (ring != wire::kFailureRing) departure_from(chunk) = {load_acquire(header().rings[ring].tickets), ticks()};
  store_release(chunk->owned, 0);
}

wire::ChunkOwner* TraceWriter::take_owner_slot(wire::RingIndex ring) {
  const std::atomic_ref id(header().chunk_owners);
  if (wire::Id none = 0; id == 0) {
    static constexpr wire::ChunkOwner kFree[2 * wire::kOwnersOfEachRing]{};
    const wire::Id made = try_define(wire::ChunkOwners{}, bytes_of(kFree, std::size(kFree)));
    id.compare_exchange_strong(none, made != 0 ? made : wire::kTooManyOwners);
  }
  auto* slots = reinterpret_cast<wire::ChunkOwner*>(find<wire::ChunkOwners>(id));
  for (size_t attempt = 0; slots != nullptr && attempt < wire::kOwnersOfEachRing; ++attempt) {
    // In steps of five, so that the first threads share no cache line.
    wire::ChunkOwner& slot =
        slots[(ring == wire::kCallRing ? wire::kOwnersOfEachRing : 0) + attempt * 5 % wire::kOwnersOfEachRing];
    if (std::atomic_ref(slot.is_taken).exchange(1, std::memory_order_acquire) == 0) return &slot;
  }
  id = wire::kTooManyOwners;
  return nullptr;
}

// The thread leaves the cursor's chunk for `next`, or with null for good.
void TraceWriter::note_move(Cursor& cursor, wire::RingIndex ring, const wire::Chunk* next) {
  if (cursor.owner == nullptr && next != nullptr && ring != wire::kFailureRing) cursor.owner = take_owner_slot(ring);
  wire::ChunkOwner* owner = cursor.owner;
  if (owner == nullptr) return;
  const wire::Ring& place = header().rings[ring];
  const auto offset =
      static_cast<uint32_t>(reinterpret_cast<uint64_t>(next) - reinterpret_cast<uint64_t>(base_) - place.region.offset);
  owner->previous = next != nullptr ? owner->chunk : 0;
  owner->chunk = next != nullptr ? offset / place.chunk_size + 1 : 0;
  if (cursor.chunk != nullptr) {
    owner->records += cursor.chunk->records;
    owner->launches += cursor.chunk->launches;
  }
  if (next == nullptr) store_release(owner->is_taken, 0);
}

void TraceWriter::release(Cursor& cursor, wire::RingIndex ring) {
  note_move(cursor, ring, nullptr);
  give_up(cursor.previous, ring);
  give_up(cursor.chunk, ring);
  cursor = {.serial = cursor.serial};
}

void TraceWriter::erase(wire::Chunk& chunk, wire::Ring& ring) const {
  // Count the records as overwritten before erasing them, so that a kill in between cannot hide the loss.
  if (chunk.records != 0) {
    std::atomic_ref(ring.overwritten_records).fetch_add(chunk.records, std::memory_order_relaxed);
    std::atomic_ref(ring.overwritten_launches).fetch_add(chunk.launches, std::memory_order_relaxed);
  }
  if (chunk.records != 0 && &ring != &header().rings[wire::kFailureRing]) {
    const std::atomic_ref until(ring.overwritten_until);
    const uint64_t left = departure_from(&chunk).ticks;
    for (uint64_t known = until; known < left && !until.compare_exchange_weak(known, left);) {
    }
  }
  // A reader that sees the same generation before and after its copy has a whole chunk.
  std::atomic_ref(chunk.generation).store(0, std::memory_order_release);
  keep_later_stores_behind();
  chunk.used = chunk.records = chunk.launches = 0;
}

// Other threads can lap the ring while this one sleeps. So it keeps its previous chunk until the new one holds a
// record, and its last calls always survive.
char* TraceWriter::make_room(Cursor& cursor, wire::RingIndex ring, size_t size) {
  const auto end_of = [&](wire::Chunk* chunk) {
    return reinterpret_cast<char*>(chunk) + header().rings[ring].chunk_size;
  };
  if (cursor.previous != nullptr) {
    give_up(std::exchange(cursor.previous, nullptr), ring);
    cursor.end = end_of(cursor.chunk);
    if (cursor.next + size <= cursor.end) return cursor.next;
  }
  wire::Chunk* chunk = take_chunk(cursor, ring);
  if (chunk == nullptr) return nullptr;
  // All threads share one cursor there, so none can be lapped.
  if (ring == wire::kFailureRing) release(cursor, ring);
  note_move(cursor, ring, chunk);
  char* start = reinterpret_cast<char*>(chunk + 1);
  cursor = {chunk,        start,         cursor.chunk != nullptr ? start + size : end_of(chunk),
            cursor.chunk, chunk->serial, cursor.owner};
  return start;
}

wire::Chunk* TraceWriter::take_chunk(Cursor& cursor, wire::RingIndex ring_index) {
  wire::Ring& ring = header().rings[ring_index];
  const std::atomic_ref tickets(ring.tickets);
  // If all are taken, the thread gives up its own and tries again with any chunk.
  for (uint32_t attempt = 0; attempt < 2 * ring.chunk_count; ++attempt) {
    if (attempt == ring.chunk_count) release(cursor, ring_index);
    if (tickets.load(std::memory_order_relaxed) >= load_acquire(ticket_limits_[ring_index])) return nullptr;
    const uint64_t ticket = tickets.fetch_add(1);
    if (ticket >= std::atomic_ref(ticket_limits_[ring_index]).load()) return nullptr;
    auto* chunk =
        reinterpret_cast<wire::Chunk*>(base_ + ring.region.offset + ticket % ring.chunk_count * ring.chunk_size);
    if (std::atomic_ref(chunk->owned).exchange(1, std::memory_order_acquire) != 0) continue;

    // A chunk holds recent calls if its owner was slow to fill it, or if this thread slept for a lap with its ticket.
    const bool is_recent = ring_index != wire::kFailureRing && chunk->used != 0 &&
                           departure_from(chunk).ticket + ring.chunk_count / 2 > ticket;
    if (is_recent && attempt < ring.chunk_count) {
      store_release(chunk->owned, 0);
      continue;
    }
    for (const size_t line : {1, 2, 3, 4}) __builtin_prefetch(reinterpret_cast<char*>(chunk) + 64 * line, 1);
    erase(*chunk, ring);
    chunk->serial = wire::serial_after(cursor.serial);
    store_release(chunk->generation, ticket + 1);
    if (ticket % 16 == 0 || ring_index != wire::kCallRing) update_clock();
    return chunk;
  }
  count_drop(wire::kDropEvent);
  return nullptr;
}

wire::Id TraceWriter::append(const wire::Definition& head, std::string_view fields, std::string_view tail) {
  const Appending appending(*this);
  const uint64_t share = share_for(head.type, definition_capacity(), extent());
  std::atomic_ref used(header().definitions_used);
  for (;;) {
    uint32_t offset = used.load();
    if (offset + wire::align8(head.size) > share) return 0;
    // Claiming the space and stating its size are one step, so a kill never leaves a hole that hides later records.
    const wire::Id id = offset / 8;
    wire::Definition* record = definition_at(id);
    uint32_t rival_size = 0;
    const bool claimed = std::atomic_ref(record->size).compare_exchange_strong(rival_size, head.size);
    used.compare_exchange_strong(offset, offset + wire::align8(claimed ? head.size : rival_size));
    if (!claimed) continue;
    char* body = std::copy(fields.begin(), fields.end(), reinterpret_cast<char*>(record + 1));
    std::copy(tail.begin(), tail.end(), body);
    record->grown_size = head.grown_size;
    store_release(record->type, head.type);
    return id;
  }
}

}  // namespace gputrace
