#include "shim/cuda/allocations.hpp"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>

#include "shim/cuda/memory_totals.hpp"
#include "shim/process/driver.hpp"
#include "tracer/format/hash.hpp"

namespace gputrace::shim {

PER_TRACE(AddressMap, address_map);

namespace {

constexpr uint32_t kMostAllocations = 1 << 17;

struct Index {
  uint64_t starts[kMostAllocations];  // Ascending.
  uint32_t slots[kMostAllocations];   // Of each start, in the trace's table.
  uint32_t free_slots[kMostAllocations];
};

struct Allocations {
  Lock lock;
  std::atomic<uint32_t> changes;  // Odd while the index is being changed. Readers take no lock.
  uint32_t count;
  uint32_t free_count;
  Mapped<Index, 1> index;  // Present once there has been an allocation.
  std::atomic<uint64_t> peers[wire::kMaxDevices];
  std::atomic<uint64_t> pool_users;
  Cache<1 << 12> unknown_places;
};
PER_TRACE(Allocations, live);

uint64_t* starts() { return live.index.if_present()->starts; }
uint32_t* slots() { return live.index.if_present()->slots; }
uint32_t* free_slots() { return live.index.if_present()->free_slots; }

class Changing {
 public:
  Changing() : holding_(live.lock) {
    if (holding_) ++live.changes;
  }
  ~Changing() {
    if (holding_) ++live.changes;
  }
  explicit operator bool() const { return static_cast<bool>(holding_); }

 private:
  Holding holding_;
};

wire::Allocation& allocation_at(uint32_t index) { return session.writer.allocation_slots()[slots()[index]]; }

uint32_t first_ending_after(uint64_t address) {
  if (live.index.if_present() == nullptr) return 0;
  const uint32_t index = std::upper_bound(starts(), starts() + live.count, address) - starts();
  return index > 0 && address - starts()[index - 1] < allocation_at(index - 1).size ? index - 1 : index;
}

// The first and last granule may be shared with neighbours; those between belong to `inner` alone.
void repaint(uint64_t address, uint64_t size, AddressMap::Tenant inner) {
  const uint64_t first = address >> AddressMap::kGranuleBits;
  const uint64_t last = (address + size - 1) >> AddressMap::kGranuleBits;
  for (uint64_t granule = first + 1; granule < last; ++granule) address_map.set(granule, inner);
  for (const uint64_t granule : {first, last}) {
    AddressMap::Tenant tenant = address_map.at(granule << AddressMap::kGranuleBits);
    if (inner != AddressMap::kEmpty) {
      tenant = tenant == AddressMap::kEmpty || tenant == inner ? inner : AddressMap::kMixed;
    } else if (const uint32_t next = first_ending_after(granule << AddressMap::kGranuleBits);
               next == live.count || starts()[next] >> AddressMap::kGranuleBits > granule) {
      tenant = AddressMap::kEmpty;
    }
    address_map.set(granule, tenant);
  }
}

void erase(uint32_t index) {
  wire::Allocation& slot = allocation_at(index);
  const uint64_t address = slot.address;
  count_allocation(slot, Change::kFreed);
  store_release(slot.address, 0);
  free_slots()[live.free_count++] = slots()[index];
  std::copy(starts() + index + 1, starts() + live.count, starts() + index);
  std::copy(slots() + index + 1, slots() + live.count, slots() + index);
  --live.count;
  repaint(address, slot.size, AddressMap::kEmpty);
}

wire::Allocation erase_overlapping(uint64_t address, uint64_t size) {
  wire::Allocation first{.device = wire::kNoDevice};
  for (const uint32_t index = first_ending_after(address); index < live.count && starts()[index] < address + size;) {
    if (first.address == 0) first = allocation_at(index);
    erase(index);
  }
  return first;
}

bool is_device(int device) { return device >= 0 && device < wire::kMaxDevices; }

bool can_reach(int user, const wire::Allocation& allocation) {
  if (!wire::is_owned_device_memory(allocation.kind) || allocation.device == user) return true;
  if (!is_device(user) || !is_device(allocation.device)) return true;
  const uint64_t granted = allocation.granted | (allocation.kind == Memory::kPool ? live.pool_users.load() : 0);
  // Access to pool memory and mapped memory is granted by their own calls, and does not depend on peer access.
  const bool is_peer = allocation.kind == Memory::kDevice && (live.peers[user] >> allocation.device & 1) != 0;
  return (granted >> user & 1) != 0 || is_peer;
}

}  // namespace

void AddressMap::set(uint64_t granule, Tenant tenant) {
  Tenant*& leaf = leaves_[granule / kLeafSize];
  if (leaf == nullptr) store_release(leaf, arena_.make<Tenant>(kLeafSize));
  if (leaf != nullptr) std::atomic_ref(leaf[granule % kLeafSize]).store(tenant, kRelaxed);
}

void add_allocation(const wire::Allocation& allocation) {
  const uint64_t address = allocation.address;
  if (address == 0 || allocation.size == 0 || allocation.size > AddressMap::kAddressLimit ||
      address > AddressMap::kAddressLimit - allocation.size) {
    return;
  }
  const Changing changing;
  if (!changing || live.index.for_writing() == nullptr) return session.writer.count_drop(wire::kDropAllocation);
  // Whatever was here has been freed by a call that the shim did not see.
  erase_overlapping(address, allocation.size);
  wire::Header& header = session.writer.header();
  const uint64_t capacity = std::min<uint64_t>(session.writer.allocation_capacity(), kMostAllocations);
  if (live.count == capacity) return session.writer.count_drop(wire::kDropAllocation);

  const uint32_t index = first_ending_after(address);
  std::copy_backward(starts() + index, starts() + live.count, starts() + live.count + 1);
  std::copy_backward(slots() + index, slots() + live.count, slots() + live.count + 1);
  starts()[index] = address;
  slots()[index] = live.free_count > 0 ? free_slots()[--live.free_count] : header.allocation_slots_used++;
  ++live.count;
  wire::Allocation unpublished = allocation;
  unpublished.address = 0;
  allocation_at(index) = unpublished;
  store_release(allocation_at(index).address, address);
  count_allocation(allocation, Change::kMade);

  const uint64_t lowest = address_map.extent == 0 ? address : std::min<uint64_t>(address_map.lowest, address);
  address_map.extent = std::max(address_map.lowest + address_map.extent, address + allocation.size) - lowest;
  address_map.lowest = lowest;
  repaint(address, allocation.size, AddressMap::tenant(allocation.kind, allocation.device));
}

wire::Allocation remove_allocations(uint64_t address, uint64_t size) {
  const Changing changing;
  // Freeing an inner address fails, and frees nothing.
  const uint32_t index = changing ? first_ending_after(address) : live.count;
  if (index == live.count || (size == 0 && starts()[index] != address)) return {.device = wire::kNoDevice};
  return erase_overlapping(address, std::max<uint64_t>(size, 1));
}

void remove_allocations_on(int device) {
  const Changing changing;
  for (uint32_t index = changing ? live.count : 0; index-- > 0;) {
    const wire::Allocation& allocation = allocation_at(index);
    if (allocation.device == device && allocation.kind != Memory::kMapped && allocation.kind != Memory::kPool)
      erase(index);
  }
}

uint64_t bytes_allocated_on(int device, Memory kind) {
  const Holding holding(live.lock);
  uint64_t bytes = 0;
  for (uint32_t index = 0; holding && index < live.count; ++index) {
    const wire::Allocation& allocation = allocation_at(index);
    if (allocation.device == device && allocation.kind == kind) bytes += allocation.size;
  }
  return bytes;
}

void grant_access(uint64_t address, uint64_t size, uint64_t devices) {
  const Changing changing;
  if (!changing) return;
  for (uint32_t index = first_ending_after(address); index < live.count && starts()[index] < address + size; ++index) {
    allocation_at(index).granted |= devices;
  }
}

void grant_pool_access(uint64_t devices) { live.pool_users |= devices; }

void set_peer_access(int device, int peer, bool enabled) {
  if (!is_device(device)) return;
  // A peer whose context is unknown could be any device; better to miss a fault than to invent one.
  if (enabled)
    live.peers[device] |= is_device(peer) ? 1ULL << peer : ~0ULL;
  else if (is_device(peer))
    live.peers[device] &= ~(1ULL << peer);
}

wire::Operand place_exactly(uint64_t address, int user) {
  const auto search = [&]() -> wire::Operand {
    const uint32_t index = first_ending_after(address);
    if (index >= live.count || starts()[index] > address) return {address, 0, 0, wire::kNoDevice};
    const wire::Allocation& allocation = allocation_at(index);
    return {address,
            0,
            0,
            allocation.device,
            allocation.kind,
            can_reach(user, allocation) ? uint8_t{wire::kReachable} : uint8_t{}};
  };
  // Every value that a search can meet mid-change is still a valid index, so it may be wrong but is never unsafe.
  const uint32_t before = live.changes.load(std::memory_order_acquire);
  const wire::Operand operand = search();
  std::atomic_thread_fence(std::memory_order_acquire);
  if (before % 2 == 0 && live.changes.load(kRelaxed) == before) return operand;
  const Holding holding(live.lock);
  return holding ? search() : wire::Operand{address, 0, 0, wire::kNoDevice};
}

wire::Operand ask_driver_about(uint64_t address) {
  unsigned type = 0;
  int ordinal = wire::kNoDevice;
  unsigned managed = 0;
  CUpointer_attribute names[] = {CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
                                 CU_POINTER_ATTRIBUTE_IS_MANAGED};
  void* values[] = {&type, &ordinal, &managed};
  if (driver.pointer_attributes == nullptr ||
      driver.pointer_attributes(std::size(names), names, values, address) != CUDA_SUCCESS) {
    return {address, 0, 0, wire::kNoDevice};
  }
  if (type == 0) return {address, 0, 0, wire::kNoDevice, Memory::kPageable};
  // For memory whose allocation the shim did not see, it is unknown which devices have access.
  const Memory kind = managed != 0 ? Memory::kManaged : type == CU_MEMORYTYPE_HOST ? Memory::kPinned : Memory::kDevice;
  return {address, 0, 0, static_cast<int16_t>(ordinal), kind, wire::kReachable};
}

wire::Operand place_unknown(uint64_t address) {
  constexpr uint32_t kKnown = 1 << 16;
  if (!could_be_address(address)) return {address, 0, 0, wire::kNoDevice};
  const uint64_t key = mix(0, address >> AddressMap::kGranuleBits);
  uint32_t known = live.unknown_places.find(key);
  if (known == 0) {
    unsigned char resident = 0;
    const bool mapped =
        mincore(reinterpret_cast<void*>(address & -static_cast<uint64_t>(getpagesize())), 1, &resident) == 0;
    const wire::Operand operand = mapped ? ask_driver_about(address) : wire::Operand{};
    live.unknown_places.set(key, known = kKnown | AddressMap::tenant(operand.kind, operand.device));
  }
  const Memory kind = AddressMap::kind_of(known);
  if (kind == Memory::kUnknown || kind == Memory::kPageable) return {address, 0, 0, wire::kNoDevice, kind};
  return {address, 0, 0, AddressMap::device_of(known), kind, wire::kReachable};
}

}  // namespace gputrace::shim
