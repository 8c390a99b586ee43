// Lock-free containers of fixed size. All zeroes is a valid empty one, so they work before constructors have run.
#pragma once

#include <atomic>
#include <bit>
#include <cstdint>
#include <new>

#include "shim/base/storage.hpp"

namespace gputrace::shim {

inline constexpr auto kRelaxed = std::memory_order_relaxed;

template <size_t kCapacity>
constexpr size_t spread(uint64_t key) {
  static_assert(std::has_single_bit(kCapacity));
  return key * 0x9e3779b97f4a7c15ULL >> (64 - std::countr_zero(kCapacity));
}

// Maps non-zero words to values, where zero means absent.
template <class Value, size_t kCapacity, template <class, size_t> class Storage = Mapped>
class WordMap {
 public:
  [[gnu::always_inline]] Value find(uint64_t key) {
    Slot* slots = slots_.if_present();
    if (slots == nullptr) return {};
    Slot& first = slots[spread<kCapacity>(key)];
    if (std::atomic_ref(first.key).load(kRelaxed) == key) [[likely]]
      return std::atomic_ref(first.value).load(std::memory_order_acquire);
    Slot* slot = search(key);
    return slot == nullptr ? Value{} : std::atomic_ref(slot->value).load(std::memory_order_acquire);
  }

  // May miss a key that is there. For callers that have a slow path of their own, and so need only one.
  [[gnu::always_inline]] Value find_at_first_slot(uint64_t key) {
    Slot* slots = slots_.if_present();
    if (slots == nullptr) return {};
    Slot& first = slots[spread<kCapacity>(key)];
    if (std::atomic_ref(first.key).load(kRelaxed) != key) [[unlikely]]
      return {};
    return std::atomic_ref(first.value).load(std::memory_order_acquire);
  }

  // False if the map is too full.
  bool set(uint64_t key, Value value) {
    Slot* slot = value != Value{} ? claim(key) : search(key);
    if (slot != nullptr) std::atomic_ref(slot->value).store(value, std::memory_order_release);
    return slot != nullptr || value == Value{};
  }

  // The new count, or zero if the map is too full.
  Value increment(uint64_t key) {
    Slot* slot = claim(key);
    return slot == nullptr ? 0 : std::atomic_ref(slot->value).fetch_add(1, kRelaxed) + 1;
  }

  // Frees the slot for another key. So no thread may still be using this one, as with a handle that is destroyed.
  void erase(uint64_t key) {
    Slot* slot = search(key);
    if (slot == nullptr) return;
    std::atomic_ref(slot->value).store({}, kRelaxed);
    std::atomic_ref(slot->key).compare_exchange_strong(key, kErased);
  }

  template <class Predicate>
  void clear_values_if(Predicate is_stale) {
    Slot* slots = slots_.if_present();
    for (size_t index = 0; slots != nullptr && index < kCapacity; ++index) {
      const uint64_t key = std::atomic_ref(slots[index].key).load(kRelaxed);
      if (key != 0 && is_stale(key)) std::atomic_ref(slots[index].value).store({}, kRelaxed);
    }
  }
  void clear_values() {
    clear_values_if([](uint64_t) { return true; });
  }

 private:
  static constexpr size_t kLongestProbe = 64;
  static constexpr uint64_t kErased = UINT64_MAX - 1;
  struct Slot {
    uint64_t key;
    Value value;
  };

  [[gnu::noinline]] Slot* search(uint64_t key) {
    Slot* slots = slots_.if_present();
    for (size_t step = 0, first = spread<kCapacity>(key); slots != nullptr && step < kLongestProbe; ++step) {
      Slot& slot = slots[(first + step) % kCapacity];
      const uint64_t present = std::atomic_ref(slot.key).load(kRelaxed);
      if (present == 0) return nullptr;
      if (present == key) return &slot;
    }
    return nullptr;
  }

  [[gnu::noinline]] Slot* claim(uint64_t key) {
    if (Slot* known = search(key)) return known;
    Slot* slots = key != 0 ? slots_.for_writing() : nullptr;
    for (size_t step = 0, first = spread<kCapacity>(key); slots != nullptr && step < kLongestProbe; ++step) {
      Slot& slot = slots[(first + step) % kCapacity];
      uint64_t present = std::atomic_ref(slot.key).load(kRelaxed);
      const bool is_free = present == 0 || present == kErased;
      if (is_free && std::atomic_ref(slot.key).compare_exchange_strong(present, key)) return &slot;
      if (present == key) return &slot;
    }
    return nullptr;
  }

  Storage<Slot, kCapacity> slots_;
};

// Remembers non-zero 32-bit values by a well-mixed hash, and forgets them when it is crowded.
template <size_t kCapacity>
class Cache {
 public:
  uint32_t find(uint64_t hash) {
    uint64_t entry = std::atomic_ref(entries_[hash % kCapacity]).load(kRelaxed);
    if (entry >> 32 != hash >> 32) [[unlikely]]
      entry = std::atomic_ref(entries_[hash % kCapacity ^ 1]).load(kRelaxed);
    return entry >> 32 == hash >> 32 ? static_cast<uint32_t>(entry) : 0;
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
    char* bytes = bytes_.for_writing();
    if (bytes == nullptr) return nullptr;
    const size_t size = (sizeof(T) * count + 7) & ~size_t{7};
    const size_t offset = std::atomic_ref(used_).fetch_add(size, kRelaxed);
    return offset + size <= kBytes ? reinterpret_cast<T*>(bytes + offset) : nullptr;
  }

  bool holds(const void* address) {
    const char* bytes = bytes_.if_present();
    return bytes != nullptr && reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(bytes) < kBytes;
  }

 private:
  size_t used_;
  Mapped<char, kBytes> bytes_;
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
