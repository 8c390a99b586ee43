// libgcc's unwinder beside libunwind's two, for the choice that docs/contributing/shim.md explains.
//   unwinders time NAME LEVELS           prints its frames, nanoseconds, new descriptors and new KiB
//   unwinders reload NAME PLUGIN...      unwinds from inside each plugin in turn, unloading the one before
#define UNW_LOCAL_ONLY
#include <dlfcn.h>
#include <libunwind.h>
#include <unwind.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <filesystem>
#include <fstream>
#include <string>
#include <thread>

namespace {

constexpr int kDeepest = 64;  // As in the shim.

struct Stack {
  int depth = 0;
  void* addresses[kDeepest];
  uintptr_t frames[kDeepest];
};

int with_libgcc() {
  const auto add_frame = [](_Unwind_Context* context, void* data) {
    Stack& stack = *static_cast<Stack*>(data);
    stack.addresses[stack.depth] = reinterpret_cast<void*>(_Unwind_GetIP(context));
    stack.frames[stack.depth++] = _Unwind_GetCFA(context);
    return stack.depth < kDeepest ? _URC_NO_REASON : _URC_END_OF_STACK;
  };
  Stack stack;
  _Unwind_Backtrace(add_frame, &stack);
  return stack.depth;
}

// The only way in which libunwind also tells where each frame lies, which the shim's own cache needs.
int with_unw_step() {
  Stack stack;
  unw_context_t context;
  unw_cursor_t cursor;
  unw_getcontext(&context);
  unw_init_local(&cursor, &context);
  do {
    unw_get_reg(&cursor, UNW_REG_IP, reinterpret_cast<unw_word_t*>(&stack.addresses[stack.depth]));
    unw_get_reg(&cursor, UNW_REG_SP, &stack.frames[stack.depth]);
  } while (++stack.depth < kDeepest && unw_step(&cursor) > 0);
  return stack.depth;
}

int with_unw_backtrace() {
  Stack stack;
  return unw_backtrace(stack.addresses, kDeepest);
}

struct Unwinder {
  std::string_view name;
  int (*unwind)();
};
constexpr Unwinder kUnwinders[] = {
    {"libgcc", with_libgcc}, {"unw_step", with_unw_step}, {"unw_backtrace", with_unw_backtrace}};

long open_descriptors() { return std::distance(std::filesystem::directory_iterator("/proc/self/fd"), {}); }

long private_kibibytes() {
  std::ifstream status("/proc/self/smaps_rollup");
  for (std::string word; status >> word && word != "Anonymous:";) continue;
  long kibibytes = 0;
  status >> kibibytes;
  return kibibytes;
}

[[gnu::noinline]] void measure(const Unwinder& unwinder) {
  constexpr int kRepeats = 5000;
  const long descriptors = open_descriptors(), kibibytes = private_kibibytes();
  const int frames = unwinder.unwind();
  const auto start = std::chrono::steady_clock::now();
  for (int repeat = 0; repeat < kRepeats; ++repeat) unwinder.unwind();
  const std::chrono::duration<double, std::nano> took = std::chrono::steady_clock::now() - start;
  printf("%s %d %.0f %ld %ld\n", unwinder.name.data(), frames, took.count() / kRepeats,
         open_descriptors() - descriptors, private_kibibytes() - kibibytes);
}

// Each level is a function of its own, as in a real stack, so that each has its own unwind rules.
template <int Level>
[[gnu::noinline]] void descend(int levels, const Unwinder& unwinder) {
  if constexpr (Level < kDeepest) {
    levels > Level ? descend<Level + 1>(levels, unwinder) : measure(unwinder);
    // Keeps the call from becoming a jump.
    asm volatile("");
  }
}

}  // namespace

int main(int count, char** arguments) {
  const auto* unwinder =
      count > 3 ? std::ranges::find(kUnwinders, arguments[2], &Unwinder::name) : std::end(kUnwinders);
  if (unwinder == std::end(kUnwinders)) return 2;
  if (std::string_view(arguments[1]) == "time") {
    std::thread(descend<0>, std::stoi(arguments[3]), *unwinder).join();
    return 0;
  }
  for (int index = 3; index < count; ++index) {
    void* plugin = dlopen(arguments[index], RTLD_NOW);
    if (plugin == nullptr) return 2;
    printf("%d\n", reinterpret_cast<int (*)(int (*)())>(dlsym(plugin, "call_back"))(unwinder->unwind));
    dlclose(plugin);
    unw_flush_cache(unw_local_addr_space, 0, 0);
  }
  return 0;
}
