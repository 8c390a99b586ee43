#include "shim/loader/forwarding.hpp"

#include <dlfcn.h>

#include "shim/base/glibc.hpp"
#include "shim/base/thread_state.hpp"
#include "shim/loader/loader.hpp"

namespace gputrace::shim {

WordMap<void*, 1 << 15, Embedded> forward_targets;

namespace {

// By importing library: its targets, and whether it had to look among its own dependencies.
WordMap<void*, 1 << 13> library_targets;
WordMap<bool, 1 << 12> binds_locally;
std::atomic<bool> anything_resolved;

const char* version_node(const Import& import) {
  if (import.library != Library::kRuntime) return nullptr;
  return import.major == 11 ? "libcudart.so.11.0" : import.major == 12 ? "libcudart.so.12" : "libcudart.so.13";
}

bool is_named(const LoadedObject& object, Library library) {
  constexpr std::string_view kPrefixes[] = {"libcudart", "libcuda.", "libnccl", "libstdc++"};
  return base_name(object.path).starts_with(kPrefixes[static_cast<int>(library)]);
}

void* look_up(void* scope, const Import& import) {
  void* plain = find_symbol(scope, import.symbol);
  const char* node = version_node(import);
  if (node == nullptr) return plain;
  // Another interposer's symbol has no version, and still takes precedence. That of a runtime of another version does
  // not.
  if (const auto owner = object_holding(plain); owner && !is_named(*owner, Library::kRuntime)) return plain;
  void* versioned = dlvsym(scope, import.symbol, node);
  if (versioned == nullptr) dlerror();
  return shim_object().holds(word(versioned)) ? nullptr : versioned;
}

void* look_up_in(const LoadedObject& object, const Import& import) {
  const LibraryHandle library(object.path);
  return library.get() == nullptr ? nullptr : look_up(library.get(), import);
}

// For a caller that relies on a sibling's dependency, or that was reached by a tail call.
void* look_up_anywhere(const Import& import) {
  for (size_t index = 0; const auto object = object_number(index); ++index) {
    if (void* target = is_named(*object, import.library) ? look_up_in(*object, import) : nullptr) return target;
  }
  for (size_t index = 0; const auto object = object_number(index); ++index) {
    if (void* target = look_up_in(*object, import)) return target;
  }
  return nullptr;
}

void* resolve_for(const LoadedObject& caller, const Import& import) {
  // A library that began with its own copy must stay with it, even if a global one is loaded later.
  const uint64_t family = caller.start << 16 | static_cast<int>(import.library) << 4 | import.major;
  if (void* global = binds_locally.find(family) ? nullptr : look_up(RTLD_NEXT, import)) return global;
  void* local = look_up_in(caller, import);
  if (local == nullptr) return look_up_anywhere(import);
  binds_locally.set(family, true);
  return local;
}

}  // namespace

void* resolve_for_library(const void* caller, const Import& import) {
  // Calls from one library come in runs, so remember the last library: finding it means a walk over all of them.
  auto& [start, end, epoch] = this_thread.last_importer;
  const bool is_same = word(caller) >= start && word(caller) < end && epoch == unload_epoch.load(kRelaxed);
  if (void* known = is_same ? library_targets.find(import.key(start)) : nullptr) return known;
  const Restore keep_errno(errno);
  const uint32_t epoch_before = unload_epoch;
  const LoadedObject object = object_holding(caller).value_or(LoadedObject{.path = ""});
  void* target = library_targets.find(import.key(object.start));
  if (target == nullptr) library_targets.set(import.key(object.start), target = resolve_for(object, import));
  anything_resolved = true;
  this_thread.last_importer = {object.start, object.end, epoch_before};
  return target;
}

void* resolve_import(const void* caller, const Import& import) {
  void* target = forward_targets.find(import.key(word(caller)));
  if (target == nullptr) forward_targets.set(import.key(word(caller)), target = resolve_for_library(caller, import));
  return target;
}

void forget_forward_targets() {
  if (!anything_resolved) return;
  forward_targets.clear_values();
  library_targets.clear_values();
  binds_locally.clear_values_if([](uint64_t family) { return !object_holding(reinterpret_cast<void*>(family >> 16)); });
}

}  // namespace gputrace::shim
