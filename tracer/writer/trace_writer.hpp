// Writes one process's trace. Lock-free; safe against SIGKILL at any instruction.
//
// The trace starts in anonymous memory, so that a process that never needs a file never gets one. move_to() puts a
// file under the same addresses.
#pragma once

#include <atomic>
#include <string_view>
#include <type_traits>

#include "tracer/format/definitions.hpp"
#include "tracer/format/events.hpp"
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

template <class T>
std::string_view bytes_of(const T* items, size_t count = 1) {
  return {reinterpret_cast<const char*>(items), count * sizeof(T)};
}

// One thread's place in one ring. All zeroes is a valid start.
struct Cursor {
  wire::Chunk* chunk;
  char* next;
  char* end;

  // Makes the record at `next` visible.
  void commit(size_t size) {
    ++chunk->records;
    extend(size);
  }
  void extend(size_t size) {
    next += size;
    store_release(chunk->used, next - reinterpret_cast<char*>(chunk + 1));
  }
  void release() {
    if (chunk != nullptr) store_release(chunk->owned, 0);
    *this = {};
  }
};

// Returns an errno.
int write_fully(int file, const char* data, uint64_t size, uint64_t offset);

enum class Extent { kNoFile, kSmall, kFull };

class TraceWriter {
 public:
  static constexpr uint64_t kSmallestSize = 256 << 10;

  bool start(uint64_t size);
  // Copies the trace into the empty file and maps that. Nothing else may write meanwhile. Returns an errno.
  // A file that `may_grow` gets its whole length at once, but disk space only for `extent`.
  int move_to(int file, Extent extent, bool may_grow = false);
  int grow(int file, Extent extent);
  uint64_t length_of(Extent extent) const;
  // Whether the regions lie where a writer puts them in a trace of that size.
  static bool is_laid_out(const wire::Header& header, uint64_t size);
  // In a forked child: lets go of the parent's file, but leaves the addresses valid.
  void abandon();

  wire::Header& header() const { return *reinterpret_cast<wire::Header*>(base_); }
  Extent extent() const { return extent_; }
  void update_clock() const { calibration_.update(header().clock); }
  void count_drop(wire::Drop kind) const { std::atomic_ref(header().dropped[kind]).fetch_add(1); }
  void set_flag(wire::HeaderFlags flag) const { std::atomic_ref(header().flags).fetch_or(flag); }

  // Room for a record of up to `size` bytes, or null if every chunk is owned.
  char* reserve(Cursor& cursor, wire::RingIndex ring, size_t size) {
    return static_cast<size_t>(cursor.end - cursor.next) >= size ? cursor.next : next_chunk(cursor, ring);
  }

  // Zero if the region is full.
  template <class Record>
  wire::Id define(const Record& record, std::string_view tail = {}) {
    return append(Record::kType, std::is_empty_v<Record> ? std::string_view() : bytes_of(&record), tail);
  }

  template <class Record>
  Record* find(wire::Id id) const {
    return id == 0 ? nullptr : reinterpret_cast<Record*>(definition_at(id * size_t{8}) + 1);
  }

  wire::Allocation* allocation_slots() const {
    return reinterpret_cast<wire::Allocation*>(base_ + header().allocations.offset);
  }

 private:
  wire::Definition* definition_at(size_t offset) const {
    return reinterpret_cast<wire::Definition*>(base_ + header().definitions.offset + offset);
  }
  char* next_chunk(Cursor& cursor, wire::RingIndex ring_index);
  wire::Id append(wire::Type type, std::string_view head, std::string_view tail);

  char* base_ = nullptr;
  uint64_t size_ = 0;
  Extent extent_ = Extent::kNoFile;
  ClockCalibration calibration_{};
};

}  // namespace gputrace
