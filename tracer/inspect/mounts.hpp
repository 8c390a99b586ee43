// Tells local paths from those on a network file system without touching one: even statfs waits for a stalled server.
#pragma once

#include "tracer/inspect/small_file.hpp"

namespace gputrace {

class Mounts {
 public:
  Mounts();
  // `table` is in the format of /proc/self/mountinfo, and must outlive this.
  explicit Mounts(std::string_view table) : table_(table) {}
  Mounts(const Mounts&) = delete;
  Mounts& operator=(const Mounts&) = delete;
  ~Mounts();

  // Whether the absolute path, which need not exist, can be reached through local file systems alone.
  bool is_local(std::string_view path) const;

 private:
  enum class Place { kLocal, kRemote, kRemoteRoot };
  Place place_of(std::string_view resolved) const;

  void* memory_ = nullptr;
  std::string_view table_;
};

}  // namespace gputrace
