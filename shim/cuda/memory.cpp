#include "shim/cuda/memory.hpp"

#include "shim/cuda/streams.hpp"

namespace gputrace::shim {
namespace {

struct PhysicalMemory {
  WordMap<AddressMap::Tenant, 1 << 16> places;
  WordMap<uint64_t, 1 << 16> sizes;  // Of the physical-memory handles that are on a device and not yet released.
  std::atomic<uint64_t> bytes[wire::kMaxDevices];
  std::atomic<bool> uses_pools;
  std::atomic<uint32_t> queries;
};
PER_TRACE(PhysicalMemory, physical);

uint64_t reserve_of_pool(int device) {
  CUmemoryPool pool = nullptr;
  cuuint64_t bytes = 0;
  if (physical.uses_pools && driver.device_pool != nullptr && driver.pool_attribute != nullptr &&
      driver.device_pool(&pool, device) == CUDA_SUCCESS)
    driver.pool_attribute(pool, CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT, &bytes);
  return bytes;
}

void complete_allocation(Call& call, uint64_t address, uint64_t size) {
  wire::Block& block = call.payload<wire::Block>();
  block.address = address;
  block.size = size;
  add_allocation({address, size, call.event->begin, 0, call.event->site, block.device, block.kind});
  if (wire::is_owned_device_memory(block.kind)) call.note_use(block.device);
  if (block.kind == Memory::kPool) physical.uses_pools.store(true, kRelaxed);
  if (block.kind == Memory::kImported && (call.flags & wire::kInsideNccl) == 0)
    call.keep_first_of_caller(call.device());
}

}  // namespace

void Allocate::enter(Call& call) const {
  const uint64_t stream_handle = kind == Memory::kPool ? call.stream(stream) : 0;
  const int16_t stream_device =
      kind == Memory::kPool ? device_of_stream(call, stream_handle) : int16_t{wire::kNoDevice};
  if (kind == Memory::kPool) note_capture(call, stream_handle);
  call.open(Kind::kAllocate,
            wire::Block{0, size, stream_handle, stream_device >= 0 ? stream_device : call.device(), kind});
}

void Allocate::leave(Call& call) const {
  if (call.result != 0) return;
  const uint64_t address = output_of(out);
  size_t true_size = size;
  if (CUdeviceptr base = 0; kind == Memory::kImported && driver.address_range != nullptr)
    driver.address_range(&base, &true_size, address);
  if (pool_decides_device) {
    const wire::Operand place = ask_driver_about(address);
    call.payload<wire::Block>().device = place.device;
    if (place.kind == Memory::kPinned || place.kind == Memory::kManaged) call.payload<wire::Block>().kind = place.kind;
  }
  complete_allocation(call, address, true_size);
}

void AllocatePitched::leave(Call& call) const {
  if (call.result == 0) complete_allocation(call, output_of(out), *pitch * rows);
}

// Before the real call, or another thread could be given the address first.
void Free::enter(Call& call) const {
  const wire::Allocation freed = remove_allocations(address.value, size);
  call.open(Kind::kFree,
            wire::Block{address.value, size != 0 ? size : freed.size, stream.value, freed.device, freed.kind});
}

void CreatePhysical::enter(Call& call) const {
  wire::Block block{0, size, 0, wire::kNoDevice, Memory::kImported};
  if (properties != nullptr) {
    const bool on_device = properties->location.type == CU_MEM_LOCATION_TYPE_DEVICE;
    block.kind = on_device ? Memory::kMapped : Memory::kPinned;
    if (on_device) block.device = static_cast<int16_t>(properties->location.id);
  }
  call.open(Kind::kAllocate, block);
}

void CreatePhysical::leave(Call& call) const {
  const wire::Block& block = call.payload<wire::Block>();
  if (call.result != 0) return;
  physical.places.set(output_of(out), AddressMap::tenant(block.kind, block.device));
  if (block.device >= 0 && block.device < wire::kMaxDevices && physical.sizes.set(output_of(out), size))
    physical.bytes[block.device] += size;
}

void ReleasePhysical::leave(Call& call) const {
  const uint64_t size = call.result == 0 ? physical.sizes.find(handle.value) : 0;
  const int16_t device = AddressMap::device_of(physical.places.find(handle.value));
  if (size == 0 || device < 0) return;
  physical.sizes.erase(handle.value);
  physical.bytes[device] -= size;
}

// A handle may be released while its mapping lives on, so whichever of the two sums is larger counts.
uint64_t bytes_held_on(int device) {
  return bytes_allocated_on(device, Memory::kDevice) +
         std::max(bytes_allocated_on(device, Memory::kMapped), physical.bytes[device].load()) +
         std::max(bytes_allocated_on(device, Memory::kPool), reserve_of_pool(device));
}

bool MemoryQuery::wanted(int result) const {
  constexpr uint32_t kMostQueries = 4;
  return result == 0 && available != nullptr && total != nullptr && *available < *total / 10 * 9 &&
         physical.queries.load(kRelaxed) < kMostQueries && physical.queries++ < kMostQueries;
}

void MemoryQuery::leave(Call& call) const {
  constexpr uint64_t kContextBytes = uint64_t{2} << 30;
  const int device = call.device();
  if (call.result != 0 || available == nullptr || total == nullptr || device >= wire::kMaxDevices) return;
  call.finds_memory_taken = *available + (device >= 0 ? bytes_held_on(device) : 0) + kContextBytes < *total;
}

void MapPhysical::enter(Call& call) const {
  // The device of a handle of unknown origin, such as a multicast object, is unknown, so it must never count as a wrong
  // one.
  const AddressMap::Tenant known = physical.places.find(handle.value);
  const AddressMap::Tenant tenant =
      known != AddressMap::kEmpty ? known : AddressMap::tenant(Memory::kImported, wire::kNoDevice);
  call.open(Kind::kAllocate,
            wire::Block{address.value, size, 0, AddressMap::device_of(tenant), AddressMap::kind_of(tenant)});
}

void MapPhysical::leave(Call& call) const {
  if (call.result == 0) complete_allocation(call, address.value, size);
}

void Copy::enter(Call& call) const {
  const bool blocks = stream.value == kBlockingCopy;
  const uint64_t stream_handle = call.stream(blocks ? Word() : stream);
  if (blocks) call.flags |= wire::kBlocking;
  note_capture(call, stream_handle);
  const int16_t device = device_of_stream(call, stream_handle);
  call.open(kind, wire::Copy{place(destination.value, device), place(source.value, device), size, stream_handle, device,
                             static_cast<wire::Direction>(direction)});
}

void Copy::leave(Call& call) {
  wire::Copy& copy = call.payload<wire::Copy>();
  if (call.result == 0) return call.note_use(copy.stream_device);
  for (wire::Operand* side : {&copy.destination, &copy.source}) {
    if (side->kind == Memory::kUnknown) *side = place_unknown(side->address);
  }
}

}  // namespace gputrace::shim
