// Live allocations, and which GPU can reach which.
#pragma once

#include "shim/recording/session.hpp"

namespace gputrace::shim {

using wire::Memory;

// What lies in each 2 MiB of the address space, so that most operands are placed with two loads and no lock.
class AddressMap {
 public:
  using Tenant = uint16_t;
  static constexpr Tenant kEmpty = 0;
  static constexpr Tenant kMixed = 1;
  static constexpr int kGranuleBits = 21;
  static constexpr uint64_t kAddressLimit = 1ULL << 48;

  static constexpr Tenant tenant(Memory kind, int device) { return static_cast<int>(kind) << 8 | (device & 0xff); }
  static constexpr Memory kind_of(Tenant tenant) { return static_cast<Memory>(tenant >> 8); }
  static constexpr int16_t device_of(Tenant tenant) { return static_cast<int8_t>(tenant & 0xff); }

  Tenant at(uint64_t address) {
    Tenant* leaf = address < kAddressLimit ? load_acquire(leaves_[address >> kLeafShift]) : nullptr;
    return leaf == nullptr ? kEmpty : std::atomic_ref(leaf[(address >> kGranuleBits) % kLeafSize]).load(kRelaxed);
  }
  void set(uint64_t granule, Tenant tenant);

  // All allocations ever made lie in [lowest, lowest + extent).
  std::atomic<uint64_t> lowest;
  std::atomic<uint64_t> extent;

 private:
  static constexpr int kLeafShift = 35;
  static constexpr size_t kLeafSize = 1 << (kLeafShift - kGranuleBits);
  Tenant* leaves_[kAddressLimit >> kLeafShift]{};
  Arena<4 << 20> arena_{};
};

extern AddressMap address_map;

void add_allocation(const wire::Allocation& allocation);
// Removes all that overlap the range, and returns the first of them.
wire::Allocation remove_allocations(uint64_t address, uint64_t size);
void remove_allocations_on(int device);
uint64_t bytes_allocated_on(int device, Memory kind);

void grant_access(uint64_t address, uint64_t size, uint64_t devices);
void grant_pool_access(uint64_t devices);
void set_peer_access(int device, int peer, bool enabled);

wire::Operand place_exactly(uint64_t address, int user);

// Where a known allocation at this address lies, as seen by the device `user`. The kind is kUnknown if there is none.
inline wire::Operand place(uint64_t address, int user) {
  const AddressMap::Tenant tenant = address_map.at(address);
  if (tenant == AddressMap::kEmpty) return {address, 0, 0, wire::kNoDevice};
  const Memory kind = AddressMap::kind_of(tenant);
  const int16_t device = AddressMap::device_of(tenant);
  if (tenant == AddressMap::kMixed || (device != user && wire::is_owned_device_memory(kind)))
    return place_exactly(address, user);
  return {address, 0, 0, device, kind, wire::kReachable};
}

// Most eight-byte values that are not addresses are counts, which are smaller, or floating-point numbers, which are
// larger.
inline bool could_be_address(uint64_t value) {
  constexpr uint64_t kLowestMapping = 4 << 20;
  return value >= kLowestMapping && value < AddressMap::kAddressLimit;
}

// For a value that is in no known allocation. Asks the kernel whether it is a mapped address, and the driver which
// device owns it.
wire::Operand place_unknown(uint64_t address);
// The driver's answer alone.
wire::Operand ask_driver_about(uint64_t address);

inline wire::Operand place_pointer(Word pointer, int user) {
  wire::Operand operand = place(pointer.value, user);
  if (operand.kind == Memory::kUnknown) operand = place_unknown(pointer.value);
  operand.flags |= wire::kWholeParameter;
  return operand;
}

}  // namespace gputrace::shim
