// dlsym finds its caller by the return address. So the hook asks where to go and jumps there, leaving no frame.
#include <dlfcn.h>

#include "shim/api/lookups.hpp"
#include "shim/base/glibc.hpp"
#include "shim/base/thread_state.hpp"
#include "shim/loader/loader.hpp"
#include "shim/nvtx/discovery.hpp"
#include "shim/process/missing_imports.hpp"
#include "shim/python/audit_hook.hpp"
#include "tracer/arch/arch.hpp"

namespace gputrace::shim {
namespace {

using Dlsym = void*(void*, const char*);
constinit Next<Dlsym> next_dlsym("dlsym");

void* wrapping_dlsym(void* handle, const char* name) { return bind(*api_named(name), next_dlsym.get()(handle, name)); }

}  // namespace

extern "C" [[gnu::used]] Dlsym* gputrace_route_dlsym(void* handle, const char* name) {
  const Restore keep_errno(errno);
  Dlsym* next = next_dlsym.get();
  if (name == nullptr || handle == RTLD_NEXT || !runs_on_glibc()) return next;
  // A dlsym on a handle usually follows a dlopen, so this is the time to check newly loaded libraries.
  if (handle != RTLD_DEFAULT) look_for_missing_imports();
  // CPython asks this with the GIL held, whenever it imports an extension module.
  if (std::string_view(name).starts_with("PyInit_")) watch_running_python();
  if (nvtx::asks_for_tool(handle, name)) return nvtx::tool_entry;
  if (api_named(name) == nullptr) return next;
  // Beyond the global scope, RTLD_DEFAULT searches the caller's own libraries. That works only if we jump to the real
  // dlsym.
  if (handle == RTLD_DEFAULT && find_symbol(RTLD_DEFAULT, name) == nullptr) return next;
  return wrapping_dlsym;
}

}  // namespace gputrace::shim
