#include "shim/stacks/unwinder.hpp"

#include <dlfcn.h>
#include <unwind.h>

#include "shim/base/fork_gate.hpp"
#include "shim/base/thread_state.hpp"
#include "shim/loader/loader.hpp"

namespace gputrace::shim {
namespace {

// libgcc's unwinder, found at run time: a static copy would tie the shim to the glibc it was built on.
struct Unwinder {
  decltype(&_Unwind_GetIP) address;
  decltype(&_Unwind_GetCFA) frame;
  decltype(&_Unwind_GetGR) saved_register;
  decltype(&_Unwind_Backtrace) backtrace;
} unwinder;

struct Walk {
  RawStack& stack;
  uint64_t callees_frame_pointer = 0;
};

_Unwind_Reason_Code add_frame(_Unwind_Context* context, void* data) {
  auto& [stack, callees_frame_pointer] = *static_cast<Walk*>(data);
  const uint64_t address = unwinder.address(context);
  if (address != 0 && !shim_object().holds(address)) {
    stack.addresses[stack.depth] = address;
    stack.slots[stack.depth++] = arch::return_slot(unwinder.frame(context), callees_frame_pointer);
  }
  if (arch::kNeedsFramePointer && address != 0)
    callees_frame_pointer = unwinder.saved_register(context, arch::kFramePointerRegister);
  return stack.depth < RawStack::kDeepest ? _URC_NO_REASON : _URC_END_OF_STACK;
}

}  // namespace

void prepare_unwinder() {
  static std::atomic<bool> tried;
  if (tried) return;
  shim_object();
  if (void* library = dlopen("libgcc_s.so.1", RTLD_NOW | RTLD_LOCAL)) {
    unwinder.address = reinterpret_cast<decltype(unwinder.address)>(find_symbol(library, "_Unwind_GetIP"));
    unwinder.frame = reinterpret_cast<decltype(unwinder.frame)>(find_symbol(library, "_Unwind_GetCFA"));
    unwinder.saved_register =
        reinterpret_cast<decltype(unwinder.saved_register)>(find_symbol(library, "_Unwind_GetGR"));
    store_release(unwinder.backtrace,
                  reinterpret_cast<decltype(unwinder.backtrace)>(find_symbol(library, "_Unwind_Backtrace")));
  } else {
    dlerror();
  }
  tried = true;
}

void unwind(RawStack& stack) {
  const NoFork no_fork;
  Walk walk{stack};
  if (const auto backtrace = load_acquire(unwinder.backtrace)) backtrace(add_frame, &walk);
}

}  // namespace gputrace::shim
