// Threads of the shim's own.
#pragma once

#include <pthread.h>

#include <csignal>
#include <optional>

namespace gputrace::shim {

inline std::optional<pthread_t> start_joinable_thread(void* (*work)(void*)) {
  // The job's signals are for its own threads.
  sigset_t all, before;
  sigfillset(&all);
  sigprocmask(SIG_SETMASK, &all, &before);
  pthread_t thread{};
  const bool started = pthread_create(&thread, nullptr, work, nullptr) == 0;

  sigprocmask(SIG_SETMASK, &before, nullptr);
  return started ? std::optional(thread) : std::nullopt;
}

inline bool start_background_thread(void* (*work)(void*)) {
  const std::optional<pthread_t> thread = start_joinable_thread(work);
  if (thread) pthread_detach(*thread);
  return thread.has_value();
}

}  // namespace gputrace::shim
