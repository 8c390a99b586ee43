// Linked into a program, counts the launches and module loads that its runtime makes through the pointers that
// cuGetProcAddress returned, and prints them at exit. The shim cannot tell: it hides a call made inside another.
#include <dlfcn.h>

#include <array>
#include <cstdint>
#include <cstdio>
#include <cstring>
#include <map>
#include <string>
#include <utility>

namespace {

// Every function wrapped here takes at most eleven arguments, all integers or pointers.
using Word = uintptr_t;
using Function = int (*)(Word, Word, Word, Word, Word, Word, Word, Word, Word, Word, Word);

struct Slot {
  char name[64];
  Function real;
  int calls;
};

constexpr size_t kSlots = 64;
Slot slots[kSlots];

void* wrap(const char* name, void* real);

bool starts_with(const char* text, const char* start) { return strncmp(text, start, strlen(start)) == 0; }

template <size_t kIndex>
int counted(Word a, Word b, Word c, Word d, Word e, Word f, Word g, Word h, Word i, Word j, Word k) {
  Slot& slot = slots[kIndex];
  ++slot.calls;
  const int result = slot.real(a, b, c, d, e, f, g, h, i, j, k);
  if (result == 0 && starts_with(slot.name, "cuGetProcAddress") && a != 0 && b != 0) {
    void*& answer = *reinterpret_cast<void**>(b);
    answer = wrap(reinterpret_cast<const char*>(a), answer);
  }
  return result;
}

template <size_t... kIndices>
Function wrapper(size_t index, std::index_sequence<kIndices...>) {
  return std::array<Function, kSlots>{counted<kIndices>...}[index];
}

void* wrap(const char* name, void* real) {
  bool wanted = false;
  for (const char* start : {"cuGetProcAddress", "cuLaunch", "cuLibraryLoad", "cuModuleLoad"}) {
    wanted |= starts_with(name, start);
  }
  for (size_t index = 0; wanted && real != nullptr && index < kSlots; ++index) {
    Slot& slot = slots[index];
    if (slot.real != nullptr && reinterpret_cast<void*>(slot.real) != real) continue;
    snprintf(slot.name, sizeof slot.name, "%s", name);
    slot.real = reinterpret_cast<Function>(real);
    return reinterpret_cast<void*>(wrapper(index, std::make_index_sequence<kSlots>()));
  }
  return real;
}

[[gnu::destructor]] void print_counts() {
  std::map<std::string, int> calls{{"cuGetProcAddress", 0}};
  for (const Slot& slot : slots) {
    if (slot.calls != 0) calls[slot.name] += slot.calls;
  }
  const char* separator = "{";
  for (const auto& [name, count] : calls) printf("%s\"%s\": %d", std::exchange(separator, ", "), name.c_str(), count);
  puts("}");
}

}  // namespace

extern "C" void* dlsym(void* handle, const char* name) noexcept {
  static void* real = nullptr;
  for (const char* version : {"GLIBC_2.34", "GLIBC_2.2.5", "GLIBC_2.17"}) {
    if (real == nullptr) real = dlvsym(RTLD_NEXT, "dlsym", version);
  }
  void* found = reinterpret_cast<void* (*)(void*, const char*)>(real)(handle, name);
  return starts_with(name, "cuGetProcAddress") ? wrap(name, found) : found;
}
