// dlsym finds its caller by the return address. So the hook asks where to go and jumps there, leaving no frame.
#include <dlfcn.h>

#include "shim/core/thread_state.hpp"
#include "shim/nvtx/discovery.hpp"
#include "shim/python/audit_hook.hpp"
#include "shim/resolve/loader.hpp"
#include "shim/resolve/lookups.hpp"

namespace gputrace::shim {
namespace {

using Dlsym = void*(void*, const char*);
constinit Next<Dlsym> next_dlsym("dlsym");

void* wrapping_dlsym(void* handle, const char* name) { return bind(*api_named(name), next_dlsym.get()(handle, name)); }

}  // namespace

extern "C" [[gnu::used]] Dlsym* gputrace_route_dlsym(void* handle, const char* name) {
  const Restore keep_errno(errno);
  Dlsym* next = next_dlsym.get();
  if (name == nullptr || handle == RTLD_NEXT) return next;
  // CPython asks this with the GIL held, whenever it imports an extension module.
  if (std::string_view(name).starts_with("PyInit_")) watch_running_python();
  if (nvtx::asks_for_tool(handle, name)) return nvtx::tool_entry;
  if (api_named(name) == nullptr) return next;
  // Beyond the global scope, RTLD_DEFAULT searches the caller's own libraries, which only the jump preserves.
  if (handle == RTLD_DEFAULT && find_symbol(RTLD_DEFAULT, name) == nullptr) return next;
  return wrapping_dlsym;
}

}  // namespace gputrace::shim

#if defined(__x86_64__)
asm(R"(
  .pushsection .text
  .globl dlsym
  .type dlsym, @function
dlsym:
  .cfi_startproc
  endbr64
  sub $24, %rsp
  .cfi_adjust_cfa_offset 24
  mov %rdi, (%rsp)
  mov %rsi, 8(%rsp)
  call gputrace_route_dlsym
  mov (%rsp), %rdi
  mov 8(%rsp), %rsi
  add $24, %rsp
  .cfi_adjust_cfa_offset -24
  jmp *%rax
  .cfi_endproc
  .size dlsym, . - dlsym
  .popsection
)");
#else
#error "Port the dlsym stub: save two arguments, call gputrace_route_dlsym, restore them, and jump to its result."
#endif
