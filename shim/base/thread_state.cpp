#include "shim/base/thread_state.hpp"

namespace gputrace::shim {

constinit thread_local ThreadState this_thread{};

}  // namespace gputrace::shim
