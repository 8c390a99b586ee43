// Making a trace file takes more stack than a signal handler's SIGSTKSZ may have left.
#pragma once

namespace gputrace::shim {

// With signals blocked, so that no handler meets a stack that it does not know. Does nothing if there is no memory.
void call_on_own_stack(void (*function)(const void*), const void* argument);

template <class Work>
void on_own_stack(const Work& work) {
  call_on_own_stack([](const void* data) { (*static_cast<const Work*>(data))(); }, &work);
}

}  // namespace gputrace::shim
