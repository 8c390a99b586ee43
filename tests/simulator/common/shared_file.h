#pragma once

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <string>

namespace sim {

// Maps a sparse file that starts out as zeros, creating it if need be. Keeps no descriptor. Null on failure.
inline void* map_shared_file(const std::string& path, size_t size) {
  const int file = open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0600);
  if (file < 0) return nullptr;
  // Writing past the end can only grow the file, whereas ftruncate could shrink it under another process.
  const bool sized = pwrite(file, "", 1, static_cast<off_t>(size)) == 1;
  void* address = sized ? mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0) : MAP_FAILED;
  close(file);
  return address == MAP_FAILED ? nullptr : address;
}

}  // namespace sim
