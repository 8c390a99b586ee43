// The host pages behind simulated memory.
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstring>

#include "driver/memory.h"

namespace sim {
namespace {

// From this size on, pages that already hold the right bytes are left unwritten, so that zeros stay free.
constexpr size_t kSparingSize = 4 * kMiB;

size_t page_size() { return static_cast<size_t>(getpagesize()); }

char* map(char* at, size_t size, int protection, int flags, int file) {
  void* start = mmap(at, size, protection, flags | MAP_NORESERVE | (at ? MAP_FIXED : 0), file, 0);
  if (start == MAP_FAILED) return nullptr;
  madvise(start, size, MADV_DONTDUMP);
  return static_cast<char*>(start);
}

void write_if_different(char* to, const char* from, size_t size) {
  if (std::memcmp(to, from, size) != 0) std::memmove(to, from, size);
}

}  // namespace

char* reserve_addresses(size_t size, size_t alignment) {
  size = round_up(size, page_size());
  alignment = round_up(alignment, page_size());
  char* start = map(nullptr, size + alignment, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1);
  if (!start) return nullptr;
  char* aligned = to_pointer(round_up(to_address(start), alignment));
  unmap(start, aligned - start);
  unmap(aligned + size, start + alignment - aligned);
  return aligned;
}

char* map_zeros(size_t size, char* at) {
  return map(at, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1);
}

char* map_file(int file, size_t size, char* at) { return map(at, size, PROT_READ | PROT_WRITE, MAP_SHARED, file); }

void unmap(char* start, size_t size) {
  if (size) munmap(start, size);
}

int move_to_file(char* bytes, size_t size, const Gpu& gpu) {
  const int file = memfd_create(("simulated-gpu-" + std::to_string(gpu.index)).c_str(), MFD_CLOEXEC);
  if (file < 0) return -1;
  size = round_up(size, page_size());
  bool moved = ftruncate(file, static_cast<off_t>(size)) == 0;
  const std::vector<char> zeros(page_size());
  for (size_t offset = 0; bytes && moved && offset < size; offset += page_size()) {
    if (std::memcmp(bytes + offset, zeros.data(), page_size()) == 0) continue;
    moved = pwrite(file, bytes + offset, page_size(), static_cast<off_t>(offset)) > 0;
  }
  if (moved && (!bytes || map_file(file, size, bytes))) return file;
  close(file);
  return -1;
}

const Gpu* gpu_of_file(int file) {
  char name[64] = {};
  size_t index = 0;
  if (readlink(("/proc/self/fd/" + std::to_string(file)).c_str(), name, sizeof name - 1) < 0) return nullptr;
  const bool ours = std::sscanf(name, "/memfd:simulated-gpu-%zu", &index) == 1 && index < machine().gpus.size();
  return ours ? &machine().gpus[index] : nullptr;
}

void copy_bytes(char* to, const char* from, size_t size) {
  if (size < kSparingSize) {
    std::memmove(to, from, size);
    return;
  }
  for (size_t done = 0; done < size; done += page_size()) {
    write_if_different(to + done, from + done, std::min(page_size(), size - done));
  }
}

void fill_bytes(char* to, uint32_t pattern, size_t pattern_size, size_t size) {
  char block[4096];
  for (size_t i = 0; i < std::min(size, sizeof block); i += pattern_size)
    std::memcpy(block + i, &pattern, pattern_size);
  for (size_t done = 0; done < size; done += sizeof block) {
    write_if_different(to + done, block, std::min(sizeof block, size - done));
  }
}

}  // namespace sim
