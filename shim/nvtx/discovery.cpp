#include "shim/nvtx/discovery.hpp"

#include <dlfcn.h>

#include "shim/loader/loader.hpp"
#include "shim/nvtx/ranges.hpp"
#include "shim/recording/session.hpp"
#include "tracer/arch/arch.hpp"
#include "tracer/writer/settings.hpp"

namespace gputrace::shim::nvtx {
namespace {

using Getenv = char*(const char*);
std::atomic<Getenv*> next_getenv;

// Unlike other hooks, this is resolved in a constructor and not on first use: allocators call getenv while they start,
// and dlsym may allocate.
[[gnu::constructor]] void find_next_getenv() {
  next_getenv = reinterpret_cast<Getenv*>(find_symbol(RTLD_NEXT, "getenv"));
}

// Whether the caller of getenv goes straight on to dlopen(value, RTLD_LAZY), as NVTX does. A program that only checks
// for a profiler does not.
bool opens_the_answer(const void* return_address) {
  char bytes[192];
  return arch::goes_on_to_dlopen({bytes, read_safely(return_address, bytes)});
}

// NCCL opens a range in every collective, and those are recorded already.
bool is_nccl(const void* code) {
  const auto object = object_holding(code);
  return object && base_name(object->path).starts_with("libnccl");
}

[[gnu::noinline]] const char* tool_for(const void* caller) {
  const Restore keep_errno(errno);
  if (session.phase == Phase::kOff || recording_disabled() || !opens_the_answer(caller) || is_nccl(caller))
    return nullptr;
  return shim_object().path;
}

}  // namespace

bool asks_for_tool(void* handle, const char* name) {
  return handle != RTLD_DEFAULT && strcmp(name, kToolEntry) == 0 && handle == LibraryHandle(shim_object().path).get();
}

void* tool_entry(void*, const char*) { return reinterpret_cast<void*>(&attach); }

extern "C" [[gnu::visibility("default")]] char* getenv(const char* name) noexcept {
  Getenv* next = next_getenv.load(kRelaxed);
  const char* value = next != nullptr ? next(name) : variable(name);
  if (value == nullptr && strcmp(name, kToolVariable) == 0) value = tool_for(__builtin_return_address(0));
  return const_cast<char*>(value);
}

}  // namespace gputrace::shim::nvtx
