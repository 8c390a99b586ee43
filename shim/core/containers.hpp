// Lock-free containers of fixed size. All zeroes is a valid empty one, so they work before constructors have run.
#pragma once

#include <atomic>
#include <bit>
#include <cstdint>
#include <new>

namespace gputrace::shim {

inline constexpr auto kRelaxed = std::memory_order_relaxed;

template <size_t kCapacity>
constexpr size_t spread(uint64_t key) {
  static_assert(std::has_single_bit(kCapacity));
  return key * 0x9e3779b97f4a7c15ULL >> (64 - std::countr_zero(kCapacity));
}

// Maps non-zero words to values, where zero means absent. Keys are never removed.
template <class Value, size_t kCapacity>
class WordMap {
 public:
  [[gnu::always_inline]] Value find(uint64_t key) {
    Slot& first = slots_[spread<kCapacity>(key)];
    if (std::atomic_ref(first.key).load(kRelaxed) == key) [[likely]]
      return std::atomic_ref(first.value).load(std::memory_order_acquire);
    Value* value = probe(key, false);
    return value == nullptr ? Value{} : std::atomic_ref(*value).load(std::memory_order_acquire);
  }

  // May miss a key that is there. For callers that have a slow path of their own, and so need only one.
  [[gnu::always_inline]] Value find_at_first_slot(uint64_t key) {
    Slot& first = slots_[spread<kCapacity>(key)];
    return std::atomic_ref(first.key).load(kRelaxed) == key
               ? std::atomic_ref(first.value).load(std::memory_order_acquire)
               : Value{};
  }

  // False if the map is too full.
  bool set(uint64_t key, Value value) {
    Value* target = probe(key, value != Value{});
    if (target != nullptr) std::atomic_ref(*target).store(value, std::memory_order_release);
    return target != nullptr || value == Value{};
  }

  // The new count, or zero if the map is too full.
  Value increment(uint64_t key) {
    Value* value = probe(key, true);
    return value == nullptr ? 0 : std::atomic_ref(*value).fetch_add(1, kRelaxed) + 1;
  }

  template <class Predicate>
  void clear_values_if(Predicate is_stale) {
    for (Slot& slot : slots_) {
      const uint64_t key = std::atomic_ref(slot.key).load(kRelaxed);
      if (key != 0 && is_stale(key)) std::atomic_ref(slot.value).store({}, kRelaxed);
    }
  }
  void clear_values() {
    clear_values_if([](uint64_t) { return true; });
  }

 private:
  static constexpr size_t kLongestProbe = 64;
  struct Slot {
    uint64_t key;
    Value value;
  };

  [[gnu::noinline]] Value* probe(uint64_t key, bool insert) {
    for (size_t step = 0, first = spread<kCapacity>(key); step < kLongestProbe; ++step) {
      Slot& slot = slots_[(first + step) % kCapacity];
      uint64_t present = std::atomic_ref(slot.key).load(kRelaxed);
      if (present == 0) {
        if (!insert || key == 0) return nullptr;
        if (std::atomic_ref(slot.key).compare_exchange_strong(present, key)) return &slot.value;
      }
      if (present == key) return &slot.value;
    }
    return nullptr;
  }

  Slot slots_[kCapacity];
};

// Remembers non-zero 32-bit values by a well-mixed hash, and forgets them when it is crowded.
template <size_t kCapacity>
class Cache {
 public:
  uint32_t find(uint64_t hash) {
    for (const size_t index : {hash % kCapacity, hash % kCapacity ^ 1}) {
      const uint64_t entry = std::atomic_ref(entries_[index]).load(kRelaxed);
      if (entry >> 32 == hash >> 32) return static_cast<uint32_t>(entry);
    }
    return 0;
  }

  void set(uint64_t hash, uint32_t value) {
    const std::atomic_ref first(entries_[hash % kCapacity]);
    const uint64_t displaced = first.exchange(hash >> 32 << 32 | value, kRelaxed);
    if (displaced != 0) std::atomic_ref(entries_[hash % kCapacity ^ 1]).store(displaced, kRelaxed);
  }

 private:
  uint64_t entries_[kCapacity];
};

// Hands out zeroed memory and never takes it back.
template <size_t kBytes>
class Arena {
 public:
  template <class T>
  T* make(size_t count = 1) {
    const size_t size = (sizeof(T) * count + 7) & ~size_t{7};
    const size_t offset = std::atomic_ref(used_).fetch_add(size, kRelaxed);
    return offset + size <= kBytes ? reinterpret_cast<T*>(bytes_ + offset) : nullptr;
  }

 private:
  size_t used_;
  alignas(8) char bytes_[kBytes];
};

// A handle or address as a number, whichever way the API passes it.
struct Word {
  Word(const void* pointer = nullptr) : value(reinterpret_cast<uint64_t>(pointer)) {}
  Word(unsigned long long number) : value(number) {}
  uint64_t value;
};

inline uint64_t word(const void* pointer) { return reinterpret_cast<uint64_t>(pointer); }

// The handle or address that a call stored through its first argument.
inline uint64_t output_of(const void* out) {
  uint64_t value = 0;
  if (out != nullptr) __builtin_memcpy(&value, out, sizeof value);
  return value;
}

}  // namespace gputrace::shim
