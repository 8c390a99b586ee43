// Where memory is. Traces store these numbers, so add at the end.
#pragma once

#include <cstdint>

namespace gputrace {

enum class Memory : uint8_t {
  kUnknown,
  kDevice,
  kPool,
  kMapped,  // The virtual-memory API.
  kManaged,
  kPinned,
  kImported,  // Another process's, through IPC.
  kPageable,
};

constexpr bool is_owned_device_memory(Memory kind) {
  return kind == Memory::kDevice || kind == Memory::kPool || kind == Memory::kMapped;
}

// The first five have the values of cudaMemcpyKind.
enum class Direction : uint8_t { kHostToHost, kHostToDevice, kDeviceToHost, kDeviceToDevice, kInferred };

}  // namespace gputrace
