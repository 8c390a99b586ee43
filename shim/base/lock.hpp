// A lock for rare work. It gives up rather than deadlock, so a holder can be interrupted by a signal handler.
#pragma once

#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <ctime>

#include "shim/base/thread_state.hpp"

namespace gputrace::shim {

// The shim is built without exceptions, so a thread cancelled inside it would run no destructor. And exit, kill and
// setenv, which it hooks, are no cancellation points.
class NoCancellation {
 public:
  NoCancellation() { pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &before_); }
  NoCancellation(const NoCancellation&) = delete;
  NoCancellation& operator=(const NoCancellation&) = delete;
  ~NoCancellation() { pthread_setcancelstate(before_, nullptr); }

 private:
  int before_ = PTHREAD_CANCEL_ENABLE;
};

inline constexpr int kMostNaps = 20000;  // About two seconds.

// Unlike nanosleep, no cancellation point.
inline void nap() {
  const Restore keep_errno(errno);
  const timespec time{0, 50'000};
  syscall(SYS_nanosleep, &time, nullptr);
}

struct Lock {
  const ThreadState* owner;
  // A waiter has timed out on the present owner, which may have left by longjmp. Later waiters give up at once.
  bool stuck;
};

class Holding {
 public:
  explicit Holding(Lock& lock) : lock_(lock) {
    constexpr int kSpins = 2000;
    for (int attempt = 0; attempt < kSpins + kMostNaps; ++attempt) {
      const ThreadState* owner = nullptr;
      held_ = std::atomic_ref(lock.owner).compare_exchange_strong(owner, &this_thread, std::memory_order_acquire);
      if (held_) store_release(lock.stuck, false);
      if (held_ || owner == &this_thread) return;
      if (attempt < kSpins) continue;
      if (load_acquire(lock.stuck)) return;
      nap();
    }
    store_release(lock.stuck, true);
  }
  Holding(const Holding&) = delete;
  Holding& operator=(const Holding&) = delete;
  ~Holding() {
    if (held_) store_release(lock_.owner, nullptr);
  }
  explicit operator bool() const { return held_; }

 private:
  Lock& lock_;
  bool held_ = false;
};

}  // namespace gputrace::shim
