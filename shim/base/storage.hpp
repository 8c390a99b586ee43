// Zeroed arrays for the shim's tables. All zeroes is a valid start, so they work before constructors have run.
#pragma once

#include <sys/mman.h>

#include <atomic>
#include <cerrno>
#include <cstddef>

namespace gputrace::shim {

// Mapped when it is first written to. The shim is in every process of a job, and most of them never use a GPU.
template <class T, size_t kCount>
class Mapped {
 public:
  T* if_present() { return std::atomic_ref(items_).load(std::memory_order_acquire); }
  // Null if there is no memory.
  T* for_writing() {
    T* items = if_present();
    return items != nullptr ? items : map();
  }

 private:
  [[gnu::noinline]] T* map() {
    constexpr size_t kBytes = sizeof(T[kCount]);
    const int error_number = errno;
    void* memory = mmap(nullptr, kBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    T* rival = nullptr;
    if (memory != MAP_FAILED && !std::atomic_ref(items_).compare_exchange_strong(rival, static_cast<T*>(memory)))
      munmap(memory, kBytes);
    errno = error_number;
    return if_present();
  }

  T* items_;
};

// Always there, which saves a load. For the few tables that every call looks at.
template <class T, size_t kCount>
class Embedded {
 public:
  T* if_present() { return items_; }
  T* for_writing() { return items_; }

 private:
  T items_[kCount];
};

}  // namespace gputrace::shim
