// Which library started a thread of another process, found without stopping it. NCCL's threads have no names of their
// own, and one of them spins for as long as a collective is unfinished.
#pragma once

#include "tools/attach/address_space.hpp"

namespace gputrace {

class ThreadOrigins {
 public:
  // `memory` must outlive it.
  ThreadOrigins(const std::vector<MappedFile>& files, const AddressSpace& space, const RemoteMemory& memory);

  // An address in the library whose code the thread was started to run; zero if that cannot be told.
  uint64_t origin_of(int thread, const std::vector<MappedFile>& files) const;

 private:
  const RemoteMemory& memory_;
  uint32_t id_offset_ = 0;
  uint32_t start_routine_offset_ = 0;
};

}  // namespace gputrace
