// Writes one process's trace. Lock-free; safe against SIGKILL at any instruction.
//
// The trace starts in anonymous memory, so that a process that never needs a file never gets one. move_to() puts a
// file under the same addresses: a small one, with only definitions and a short failure ring, or the full one.
#pragma once

#include <atomic>
#include <string_view>
#include <type_traits>

#include "tracer/format/definitions.hpp"
#include "tracer/format/events.hpp"
#include "tracer/format/ring_ends.hpp"
#include "tracer/writer/clock.hpp"

namespace gputrace {

template <class T>
void store_release(T& target, std::type_identity_t<T> value) {
  std::atomic_ref(target).store(value, std::memory_order_release);
}

template <class T>
T load_acquire(T& source) {
  return std::atomic_ref(source).load(std::memory_order_acquire);
}

// A release orders only what came before it. On Arm, a reader could see later stores first.
inline void keep_later_stores_behind() { std::atomic_thread_fence(std::memory_order_release); }

template <class T>
std::string_view bytes_of(const T* items, size_t count = 1) {
  return {reinterpret_cast<const char*>(items), count * sizeof(T)};
}

template <class Record>
std::string_view struct_bytes(const Record& record) {
  return {reinterpret_cast<const char*>(&record), wire::kStructSize<Record>};
}

// One thread's place in one ring. All zeroes is a valid start.
struct Cursor {
  wire::Chunk* chunk;
  char* next;
  char* end;
  wire::Chunk* previous;  // Still owned until `chunk` holds a record. Meanwhile `end` leaves room for only that one.
  uint16_t serial;
  wire::ChunkOwner* owner;

  // Makes the record at `next` visible.
  void commit(size_t size) {
    ++chunk->records;
    extend(size);
  }
  void extend(size_t size) {
    next += size;
    store_release(chunk->used, next - reinterpret_cast<char*>(chunk + 1));
  }
};

// Returns an errno.
int write_fully(int file, const char* data, uint64_t size, uint64_t offset);

enum class Extent { kNoFile, kSmall, kFull };

class TraceWriter {
 public:
  static constexpr uint64_t kSmallestSize = 256 << 10;
  static constexpr uint64_t kSmallFileSize = 64 << 10;

  bool start(uint64_t size);
  // Only before the trace is a full one.
  void shrink(uint64_t size);
  // Copies the trace into the empty file and maps that. Other threads may only define meanwhile. Returns an errno.
  // A file that `may_grow` gets its whole length at once, but disk space only for `extent`.
  int move_to(int file, Extent extent, bool may_grow = false);
  int grow(int file, Extent extent);
  uint64_t length_of(Extent extent) const { return extent == Extent::kFull ? size_ : kSmallFileSize; }
  // At the process's end: frees the disk space that it has not used, except a little for its last calls.
  void trim();
  // Whether the regions lie where a writer puts them in a trace of that size.
  static bool is_laid_out(const wire::Header& header, uint64_t size);
  // In a forked child: lets go of the parent's file, but leaves the addresses valid.
  void abandon();

  wire::Header& header() const { return *reinterpret_cast<wire::Header*>(base_); }
  Extent extent() const { return load_acquire(extent_); }
  void update_clock() const { calibration_.update(header().clock); }
  // Drops after the process has begun to exit are not counted, since they cannot affect a diagnosis.
  void count_drop(wire::Drop kind) const {
    if (!load_acquire(is_trimmed_)) std::atomic_ref(header().dropped[kind]).fetch_add(1);
  }
  void clear_flag(wire::HeaderFlags flag) const { std::atomic_ref(header().flags).fetch_and(~flag); }
  void set_flag(wire::HeaderFlags flag) const { std::atomic_ref(header().flags).fetch_or(flag); }

  // Room for a record of up to `size` bytes, or null if every chunk is owned or the trace has no such ring yet.
  char* reserve(Cursor& cursor, wire::RingIndex ring, size_t size) {
    if (static_cast<size_t>(cursor.end - cursor.next) >= size) [[likely]]
      return cursor.next;
    return make_room(cursor, ring, size);
  }

  // Gives up the cursor's chunks, which stay readable.
  void release(Cursor& cursor, wire::RingIndex ring);

  // Zero if this type's share of the region is used up.
  template <class Record>
  wire::Id try_define(const Record& record, std::string_view tail = {}) {
    return append(wire::definition_of<Record>(tail.size()), struct_bytes(record), tail);
  }

  // The same, but the loss is counted.
  template <class Record>
  wire::Id define(const Record& record, std::string_view tail = {}) {
    const wire::Id id = try_define(record, tail);
    if (id == 0) count_drop(wire::kDropDefinition);
    return id;
  }

  // Null for a late definition, which cannot be changed.
  template <class Record>
  Record* find(wire::Id id) const {
    return id == 0 || id >= wire::kFirstLateId ? nullptr : reinterpret_cast<Record*>(definition_at(id) + 1);
  }
  wire::Definition* definition_at(wire::Id id) const {
    return reinterpret_cast<wire::Definition*>(base_ + header().definitions.offset + id * size_t{8});
  }

  uint64_t definition_capacity() const { return load_acquire(definition_capacity_); }
  uint64_t allocation_capacity() const { return load_acquire(allocation_capacity_); }
  wire::Allocation* allocation_slots() const {
    return reinterpret_cast<wire::Allocation*>(base_ + header().allocations.offset);
  }

 private:
  // When a chunk's last owner gave it up.
  struct Departure {
    uint64_t ticket;
    uint64_t ticks;
  };
  class Appending;

  uint64_t mapped_size() const;
  Departure& departure_from(const wire::Chunk* chunk) const;
  char* make_room(Cursor& cursor, wire::RingIndex ring, size_t size);
  wire::Chunk* take_chunk(Cursor& cursor, wire::RingIndex ring_index);
  wire::ChunkOwner* take_owner_slot(wire::RingIndex ring);
  void note_move(Cursor& cursor, wire::RingIndex ring, const wire::Chunk* next);
  void give_up(wire::Chunk* chunk, wire::RingIndex ring) const;
  void erase(wire::Chunk& chunk, wire::Ring& ring) const;
  wire::Id append(const wire::Definition& head, std::string_view fields, std::string_view tail);
  static int prepare_file(int file, uint64_t length, uint64_t reserved);
  int copy_and_map(int file, uint64_t length);
  int make_writable() const;
  void take_extent(Extent extent);

  char* base_ = nullptr;
  uint64_t size_ = 0;
  uint64_t reserved_size_ = 0;  // What `size_` was at the start.
  mutable Extent extent_ = Extent::kNoFile;
  mutable uint64_t definition_capacity_ = 0;
  mutable uint64_t allocation_capacity_ = 0;
  uint64_t ticket_limits_[wire::kRingCount]{};
  mutable bool is_trimmed_ = false;
  bool is_moving_ = false;
  int appenders_ = 0;
  ClockCalibration calibration_{};
};

}  // namespace gputrace
