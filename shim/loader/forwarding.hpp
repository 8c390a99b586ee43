// Finds the definition that an import would have bound to without the shim. That depends on the importer: its
// library may be RTLD_LOCAL, and a process may hold several runtimes.
#pragma once

#include <string_view>

#include "shim/base/containers.hpp"
#include "shim/base/entry.hpp"

namespace gputrace::shim {

struct Import {
  Library library;
  int major;  // Of the runtime; otherwise zero.
  uint16_t api;
  const char* symbol;
  // A framework registers its kernels from tens of thousands of call sites, which would crowd out those in use.
  bool runs_once_per_site = std::string_view(symbol).starts_with("__cudaRegister");

  constexpr uint64_t key(uint64_t address) const { return address << 16 | api << 4 | major; }
};

[[gnu::visibility("hidden")]] extern WordMap<void*, 1 << 15, Embedded> forward_targets;

// Null if no loaded library defines it.
void* resolve_import(const void* caller, const Import& import);
// Remembers the answer only for the library, not for the call site.
void* resolve_for_library(const void* caller, const Import& import);
void forget_forward_targets();

// Null if resolve_import must be asked.
[[gnu::always_inline]] inline void* known_forward_target(const void* caller, const Import& import) {
  return forward_targets.find_at_first_slot(import.key(word(caller)));
}

}  // namespace gputrace::shim
