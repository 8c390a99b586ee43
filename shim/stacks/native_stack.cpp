#include "shim/stacks/native_stack.hpp"

#include "shim/recording/session.hpp"
#include "tracer/format/hash.hpp"

namespace gputrace::shim {

PER_TRACE(StacksBySite, stacks_by_site);

namespace {

// How many return addresses of a cached stack are compared. With a Python stack, which identifies the caller, few are
// needed.
constexpr size_t kCheckedWithPython = 3;
// Between a program's own line and a runtime call lie at most nvcc's stubs; a driver call has the runtime above it too.
constexpr size_t kCheckedForRuntime = 5;

constexpr int kMostVariants = 32;

struct NativeStacks {
  KnownIds<1 << 17> frames;
  KnownIds<1 << 12> libraries;
  Arena<4 << 20> arena;
};
PER_TRACE(NativeStacks, stacks);

wire::Id intern(std::span<const uint64_t> addresses) {
  wire::Id caller = 0;
  for (auto address = addresses.rbegin(); address != addresses.rend(); ++address) {
    const uint64_t key = mix(uint64_t{unload_epoch} << 32 | caller, *address);
    caller = stacks.frames.find_or(key, [&] {
      const auto object = object_holding(reinterpret_cast<void*>(*address - 1));
      return define(
          wire::NativeFrame{{}, caller, object ? library_id(*object) : 0, *address - (object ? object->base : 0)});
    });
    if (caller == 0) return 0;
  }
  return caller;
}

wire::Id intern_or_caller(const RawStack& stack, const Entry& entry) {
  const uint64_t return_address = word(entry.return_address);
  return stack.depth == 0 ? intern({&return_address, 1}) : intern({stack.addresses, stack.depth});
}

wire::Id unwind_and_intern(const Entry& entry) {
  RawStack stack;
  unwind(stack);
  return intern_or_caller(stack, entry);
}

[[gnu::noinline]] wire::Id learn_stack(const Entry& entry, uint64_t key, size_t checks) {
  KnownStack* known = stacks.arena.make<KnownStack>();
  const uint64_t return_address = word(entry.return_address);
  // With no room to remember it, each call pays for an unwinding, unless Python's frames give the line anyway.
  if (known == nullptr) return checks == kCheckedWithPython ? intern({&return_address, 1}) : unwind_and_intern(entry);
  RawStack stack;
  unwind(stack);
  known->id = intern_or_caller(stack, entry);
  // The key covers the first address, unless the compiler put a call between two of our wrappers.
  for (size_t i = stack.depth != 0 && stack.addresses[0] == return_address ? 1 : 0;
       i < stack.depth && known->checks < checks; ++i) {
    const uint64_t offset = stack.slots[i] - word(entry.frame);
    if (offset > (1 << 20) || KnownStack::address_at(stack.slots[i]) != stack.addresses[i]) break;
    known->expected[known->checks++] = {offset, stack.addresses[i]};
  }
  known->next = stacks_by_site.find(key);
  stacks_by_site.set(key, known);
  return known->id;
}

std::string_view build_id(const LoadedObject& object) {
  for (const ElfW(Phdr) & segment : object.segments) {
    if (segment.p_type != PT_NOTE || !object.holds(object.base + segment.p_vaddr)) continue;
    std::string_view notes(reinterpret_cast<const char*>(object.base + segment.p_vaddr), segment.p_memsz);
    while (notes.size() >= sizeof(ElfW(Nhdr))) {
      const auto& note = *reinterpret_cast<const ElfW(Nhdr)*>(notes.data());
      notes = slice(notes, sizeof note + (note.n_namesz + 3ULL) / 4 * 4);
      if (note.n_type == NT_GNU_BUILD_ID) return slice(notes, 0, note.n_descsz);
      notes = slice(notes, (note.n_descsz + 3ULL) / 4 * 4);
    }
  }
  return {};
}

wire::Id define_library(const LoadedObject& object) {
  wire::Library library{{}, object.base};
  const std::string_view id = slice(build_id(object), 0, sizeof library.build_id);
  std::copy(id.begin(), id.end(), library.build_id);
  library.build_id_size = id.size();

  char buffer[1024];
  PathText path;
  if (*object.path == '\0') {
    path << std::string_view(buffer, std::max<ssize_t>(readlink("/proc/self/exe", buffer, sizeof buffer), 0));
  } else {
    if (*object.path != '/' && syscall(SYS_getcwd, buffer, sizeof buffer) > 0) path << buffer << '/';
    path << object.path;
  }
  return define(library, path.view());
}

}  // namespace

wire::Id exact_native_stack() {
  RawStack stack;
  unwind(stack);
  return intern({stack.addresses, stack.depth});
}

wire::Id search_native_stacks(const Entry& entry, uint64_t key, bool has_python_stack) {
  int variants = 0;
  for (const KnownStack* known = stacks_by_site.find(key); known != nullptr; known = known->next) {
    if (known->matches(entry.frame)) {
      if (is_stale(known->id)) known->id = unwind_and_intern(entry);
      return known->id;
    }
    if (const uint64_t address = word(entry.return_address); ++variants == kMostVariants) return intern({&address, 1});
  }
  return learn_stack(entry, key,
                     has_python_stack                       ? kCheckedWithPython
                     : entry.library() == Library::kRuntime ? kCheckedForRuntime
                                                            : KnownStack::kMostChecks);
}

wire::Id library_id(const LoadedObject& object) {
  return stacks.libraries.find_or(hash_text(object.path, object.start), [&] { return define_library(object); });
}

}  // namespace gputrace::shim
