// A preload also reaches programs of another C library, such as musl in an Alpine container. Its loader ends a program
// over any import that it lacks, so what only glibc has is imported weakly. There the shim only passes calls on.
#pragma once

#include <dlfcn.h>

#include <cstdlib>

#pragma weak dlvsym
#pragma weak on_exit

// What pthread_atfork calls.
extern "C" [[gnu::weak]] int __register_atfork(void (*before)(), void (*in_parent)(), void (*in_child)(),
                                               void* library);

namespace gputrace::shim {

inline bool runs_on_glibc() { return &dlvsym != nullptr && &on_exit != nullptr && &__register_atfork != nullptr; }

}  // namespace gputrace::shim
