// The unified address space. As on a real host, the CPU cannot read a device address: it is mapped without access,
// and its bytes are kept in a second mapping. Pages cost RAM only once they are written.
#pragma once

#include <map>
#include <memory>

#include "driver/driver.h"

namespace sim {

enum class MemoryKind { kDevice, kPool, kVirtual, kImported, kManaged, kPinned, kRegistered };

struct Region {
  CUdeviceptr base = 0;
  size_t size = 0;
  MemoryKind kind = MemoryKind::kDevice;
  CUcontext context = nullptr;  // Null for pool and virtual memory, which belong to a device.
  CUdevice device = 0;
  char* bytes = nullptr;
  uint64_t id = 0;
  uint32_t accessible_to = 0;  // A bit for each ordinal; for virtual memory.
  CUmemoryPool pool = nullptr;
  int shared_file = -1;  // Once exported for IPC.

  bool on_host() const { return kind == MemoryKind::kPinned || kind == MemoryKind::kRegistered; }
};

inline CUdeviceptr to_address(const void* pointer) { return reinterpret_cast<CUdeviceptr>(pointer); }
inline char* to_pointer(CUdeviceptr address) { return reinterpret_cast<char*>(address); }
inline size_t round_up(size_t size, size_t unit) { return (size + unit - 1) / unit * unit; }

// pages.cpp. The mapping functions return null on failure.
constexpr size_t kLargePage = 2 * kMiB;
char* reserve_addresses(size_t size, size_t alignment);
char* map_zeros(size_t size, char* at = nullptr);
char* map_file(int file, size_t size, char* at = nullptr);
void unmap(char* start, size_t size);
// Moves what a private mapping holds into a memory file, which other mappings can share. Returns it, or -1.
int move_to_file(char* bytes, size_t size, const Gpu& gpu);
const Gpu* gpu_of_file(int file);
void copy_bytes(char* to, const char* from, size_t size);
void fill_bytes(char* to, uint32_t pattern, size_t pattern_size, size_t size);

// memory.cpp
Region& add_region(const Region& region);
Region* find_region(CUdeviceptr address);
void forget_region(CUdeviceptr base);
CUresult allocate(CUdeviceptr* address, size_t size, MemoryKind kind, CUcontext context, CUdevice device);
void release(Region& region);
void free_memory_of(CUcontext context);
// Where the bytes of a range are kept. Null unless CUDA knows all of it.
char* bytes_of(CUdeviceptr address, size_t size);
bool kernel_can_reach(CUcontext context, const Region& region);
char* reach_from_running_work(const void* address, size_t size);

// pools.cpp
bool pool_is_open_to(CUmemoryPool pool, CUdevice device);

// virtual_memory.cpp
CUresult check_location(const CUmemLocation& location);
CUresult update_access(uint32_t& accessible_to, CUdevice owner, const CUmemAccessDesc* changes, size_t count);

}  // namespace sim
