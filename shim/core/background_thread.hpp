// A detached thread of the shim's own.
#pragma once

#include <pthread.h>

#include <csignal>

namespace gputrace::shim {

inline bool start_background_thread(void* (*work)(void*)) {
  // The job's signals are for its own threads.
  sigset_t all, before;
  sigfillset(&all);
  sigprocmask(SIG_SETMASK, &all, &before);
  pthread_t thread{};
  const bool started = pthread_create(&thread, nullptr, work, nullptr) == 0;
  if (started) pthread_detach(thread);
  sigprocmask(SIG_SETMASK, &before, nullptr);
  return started;
}

}  // namespace gputrace::shim
