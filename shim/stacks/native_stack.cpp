#include "shim/stacks/native_stack.hpp"

#include <dlfcn.h>
#include <unwind.h>

#include "shim/core/fork_gate.hpp"
#include "shim/core/session.hpp"
#include "tracer/format/hash.hpp"

namespace gputrace::shim {

PER_TRACE(StacksBySite, stacks_by_site);

namespace {

constexpr size_t kDeepest = 64;
// Python's own frames say who is calling; without them, more of the native stack must match.
constexpr size_t kCheckedWithPython = 3;
// Between a program's own line and a runtime call lie at most nvcc's stubs; a driver call has the runtime above it too.
constexpr size_t kCheckedForRuntime = 5;

constexpr int kMostVariants = 32;

// libgcc's unwinder, found at run time: a static copy would tie the shim to the glibc it was built on.
struct Unwinder {
  decltype(&_Unwind_GetIP) address;
  decltype(&_Unwind_GetCFA) frame;
  decltype(&_Unwind_Backtrace) backtrace;
} unwinder;

struct RawStack {
  size_t depth = 0;
  uint64_t addresses[kDeepest];
  uint64_t slots[kDeepest];  // Where each return address lies on the stack.
};

struct NativeStacks {
  WordMap<wire::Id, 1 << 17> frames;
  WordMap<wire::Id, 1 << 12> libraries;
  Arena<4 << 20> arena;
};
PER_TRACE(NativeStacks, stacks);

_Unwind_Reason_Code add_frame(_Unwind_Context* context, void* data) {
  auto& stack = *static_cast<RawStack*>(data);
  const uint64_t address = unwinder.address(context);
  if (address != 0 && !shim_object().holds(address)) {
    stack.addresses[stack.depth] = address;
    stack.slots[stack.depth++] = unwinder.frame(context) - sizeof(void*);
  }
  return stack.depth < kDeepest ? _URC_NO_REASON : _URC_END_OF_STACK;
}

void unwind(RawStack& stack) {
  const NoFork no_fork;
  if (const auto backtrace = load_acquire(unwinder.backtrace)) backtrace(add_frame, &stack);
}

wire::Id intern(std::span<const uint64_t> addresses) {
  wire::Id caller = 0;
  for (auto address = addresses.rbegin(); address != addresses.rend(); ++address) {
    const uint64_t key = mix(uint64_t{unload_epoch} << 32 | caller, *address);
    wire::Id id = stacks.frames.find(key);
    if (id == 0) {
      const auto object = object_holding(reinterpret_cast<void*>(*address - 1));
      id = session.writer.define(
          wire::NativeFrame{{}, caller, object ? library_id(*object) : 0, *address - (object ? object->base : 0)});
      if (id == 0) return 0;
      stacks.frames.set(key, id);
    }
    caller = id;
  }
  return caller;
}

[[gnu::noinline]] wire::Id learn_stack(const Entry& entry, uint64_t key, size_t checks) {
  KnownStack* known = stacks.arena.make<KnownStack>();
  const uint64_t return_address = word(entry.return_address);
  if (known == nullptr) return intern({&return_address, 1});
  RawStack stack;
  unwind(stack);
  known->id = stack.depth == 0 ? intern({&return_address, 1}) : intern({stack.addresses, stack.depth});
  // The key covers the first address, unless the compiler put a call between two of our wrappers.
  for (size_t i = stack.depth != 0 && stack.addresses[0] == return_address ? 1 : 0;
       i < stack.depth && known->checks < checks; ++i) {
    const uint64_t offset = stack.slots[i] - word(entry.frame);
    if (offset > (1 << 20) || output_of(reinterpret_cast<void*>(stack.slots[i])) != stack.addresses[i]) break;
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

}  // namespace

void prepare_unwinder() {
  static std::atomic<bool> tried;
  if (tried) return;
  shim_object();
  if (void* library = dlopen("libgcc_s.so.1", RTLD_NOW | RTLD_LOCAL)) {
    unwinder.address = reinterpret_cast<decltype(unwinder.address)>(find_symbol(library, "_Unwind_GetIP"));
    unwinder.frame = reinterpret_cast<decltype(unwinder.frame)>(find_symbol(library, "_Unwind_GetCFA"));
    store_release(unwinder.backtrace,
                  reinterpret_cast<decltype(unwinder.backtrace)>(find_symbol(library, "_Unwind_Backtrace")));
  } else {
    dlerror();
  }
  tried = true;
}

wire::Id exact_native_stack() {
  RawStack stack;
  unwind(stack);
  return intern({stack.addresses, stack.depth});
}

wire::Id search_native_stacks(const Entry& entry, uint64_t key, bool has_python_stack) {
  int variants = 0;
  for (const KnownStack* known = stacks_by_site.find(key); known != nullptr; known = known->next) {
    if (known->matches(entry.frame)) return known->id;
    if (const uint64_t address = word(entry.return_address); ++variants == kMostVariants) return intern({&address, 1});
  }
  return learn_stack(entry, key,
                     has_python_stack                       ? kCheckedWithPython
                     : entry.library() == Library::kRuntime ? kCheckedForRuntime
                                                            : KnownStack::kMostChecks);
}

wire::Id library_id(const LoadedObject& object) {
  const uint64_t key = hash_text(object.path, object.start);
  if (const wire::Id known = stacks.libraries.find(key)) return known;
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
  const wire::Id defined = session.writer.define(library, path.view());
  stacks.libraries.set(key, defined);
  return defined;
}

}  // namespace gputrace::shim
