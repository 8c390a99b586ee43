// Native stacks, stored as a tree of return addresses. The reader turns them into names and lines.
#pragma once

#include "shim/base/containers.hpp"
#include "shim/base/entry.hpp"
#include "shim/base/thread_state.hpp"
#include "shim/loader/loader.hpp"
#include "shim/recording/definitions.hpp"
#include "shim/stacks/unwinder.hpp"

namespace gputrace::shim {

wire::Id exact_native_stack();

struct KnownStack {
  static constexpr size_t kMostChecks = 12;

  const KnownStack* next;
  mutable std::atomic<wire::Id> id;
  uint32_t checks;
  struct {
    uint64_t offset;
    uint64_t address;
  } expected[kMostChecks];

  static uint64_t address_at(uint64_t slot) {
    return arch::return_address_in(*reinterpret_cast<const uint64_t*>(slot));
  }

  // In order, so that each slot read belongs to a frame that has just been shown to exist.
  [[gnu::always_inline]] bool matches(const void* frame) const {
    for (uint32_t i = 0; i < checks; ++i) {
      if (address_at(word(frame) + expected[i].offset) != expected[i].address) return false;
    }
    return true;
  }
};

using StacksBySite = WordMap<const KnownStack*, 1 << 15, Embedded>;
extern StacksBySite stacks_by_site;

wire::Id search_native_stacks(const Entry& entry, uint64_t key, bool has_python_stack);

// Unwinds only if this call site, stack depth and the nearest callers have not been seen together before.
[[gnu::always_inline]] inline wire::Id cached_native_stack(const Entry& entry, uint64_t variant,
                                                           bool has_python_stack) {
  // Thread-local storage lies at the top of a thread's stack, so this depth is the same in all threads but the first.
  const uint64_t depth = word(&this_thread) - word(entry.frame);
  const uint64_t key = (word(entry.return_address) ^ std::rotl(depth, 40)) + variant * 0x9e3779b97f4a7c15ULL +
                       (uint64_t{unload_epoch.load(kRelaxed)} << 48);
  const KnownStack* latest = stacks_by_site.find(key);
  if (latest != nullptr && latest->matches(entry.frame)) [[likely]] {
    if (const wire::Id id = latest->id.load(kRelaxed); !wire::is_late(id)) [[likely]]
      return id;
  }
  return search_native_stacks(entry, key, has_python_stack);
}

wire::Id library_id(const LoadedObject& object);

}  // namespace gputrace::shim
