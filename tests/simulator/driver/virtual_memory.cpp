// The virtual-memory API: address ranges, physical allocations, and mappings between them.
#include <fcntl.h>
#include <unistd.h>

#include "common/ledger.h"
#include "driver/memory.h"
#include "driver/streams.h"

namespace sim {
namespace {

struct Reservation {
  size_t size;
  char* bytes;
};

// Its contents live in its one mapping until they must be shared or outlast it, and only then get a file. Otherwise
// a full GPU would use up the process's descriptors.
struct Physical {
  size_t size = 0;
  CUmemAllocationProp properties{};
  const Gpu* charged_to = nullptr;  // Null when imported.
  int handles = 1;
  int mappings = 0;
  int file = -1;
  char* only_mapping = nullptr;
};

auto& reservations = immortal<std::map<CUdeviceptr, Reservation>>();
auto& physicals = immortal<std::set<Physical*>>();
auto& mapped_at = immortal<std::map<CUdeviceptr, Physical*>>();

Physical* find_physical(CUmemGenericAllocationHandle handle) {
  auto* physical = reinterpret_cast<Physical*>(handle);
  return physicals.contains(physical) && physical->handles > 0 ? physical : nullptr;
}

CUresult give_file(Physical& physical) {
  if (physical.file < 0) physical.file = move_to_file(physical.only_mapping, physical.size, *physical.charged_to);
  REQUIRE(physical.file >= 0, OPERATING_SYSTEM);
  return CUDA_SUCCESS;
}

void free_if_unused(Physical* physical) {
  if (physical->handles > 0 || physical->mappings > 0) return;
  if (physical->charged_to) ledger::refund(*physical->charged_to, physical->size);
  if (physical->file >= 0) close(physical->file);
  physicals.erase(physical);
  delete physical;
}

char* reserved_bytes(CUdeviceptr address, size_t size) {
  auto next = reservations.upper_bound(address);
  if (next == reservations.begin()) return nullptr;
  const auto& [base, reservation] = *--next;
  return address + size <= base + reservation.size ? reservation.bytes + (address - base) : nullptr;
}

bool is_unmapped(CUdeviceptr address, size_t size) {
  const auto next = mapped_at.lower_bound(address);
  return !find_region(address) && (next == mapped_at.end() || next->first >= address + size);
}

}  // namespace

CUresult check_location(const CUmemLocation& location) {
  REQUIRE(location.type == CU_MEM_LOCATION_TYPE_DEVICE, NOT_SUPPORTED);
  REQUIRE(is_device(location.id), INVALID_DEVICE);
  return CUDA_SUCCESS;
}

CUresult update_access(uint32_t& accessible_to, CUdevice owner, const CUmemAccessDesc* changes, size_t count) {
  REQUIRE(changes, INVALID_VALUE);
  for (size_t i = 0; i < count; ++i) {
    TRY(check_location(changes[i].location));
    const CUdevice device = changes[i].location.id;
    REQUIRE(device == owner || can_be_peers(gpu_of(device), gpu_of(owner)), INVALID_DEVICE);
    accessible_to &= ~(1U << device);
    if (changes[i].flags != CU_MEM_ACCESS_FLAGS_PROT_NONE) accessible_to |= 1U << device;
  }
  return CUDA_SUCCESS;
}

extern "C" {

CUresult cuMemGetAllocationGranularity(size_t* size, const CUmemAllocationProp*, CUmemAllocationGranularity_flags) {
  ENTER(kInit);
  return answer(size, kLargePage);
}

CUresult cuMemAddressReserve(CUdeviceptr* address, size_t size, size_t alignment, CUdeviceptr, unsigned long long) {
  ENTER(kInit);
  REQUIRE(address && size > 0 && size % kLargePage == 0, INVALID_VALUE);
  char* start = reserve_addresses(size, std::max(alignment, kLargePage));
  char* bytes = reserve_addresses(size, kLargePage);
  REQUIRE(start && bytes, OUT_OF_MEMORY);
  reservations[to_address(start)] = {size, bytes};
  return answer(address, to_address(start));
}

CUresult cuMemAddressFree(CUdeviceptr address, size_t size) {
  ENTER(kInit);
  const auto found = reservations.find(address);
  REQUIRE(found != reservations.end() && found->second.size == size && is_unmapped(address, size), INVALID_VALUE);
  unmap(to_pointer(address), size);
  unmap(found->second.bytes, size);
  reservations.erase(found);
  return CUDA_SUCCESS;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, size_t size, const CUmemAllocationProp* properties,
                     unsigned long long) {
  ENTER(kInit);
  REQUIRE(handle && properties && size > 0 && size % kLargePage == 0, INVALID_VALUE);
  REQUIRE(properties->requestedHandleTypes <= CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, NOT_SUPPORTED);
  TRY(check_location(properties->location));
  const Gpu& gpu = gpu_of(properties->location.id);
  REQUIRE(ledger::charge(gpu, size), OUT_OF_MEMORY);
  return answer(handle, to_address(*physicals.insert(new Physical{size, *properties, &gpu}).first));
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  ENTER(kInit);
  Physical* physical = find_physical(handle);
  REQUIRE(physical, INVALID_VALUE);
  --physical->handles;
  free_if_unused(physical);
  return CUDA_SUCCESS;
}

CUresult cuMemMap(CUdeviceptr address, size_t size, size_t offset, CUmemGenericAllocationHandle handle,
                  unsigned long long) {
  ENTER(kInit);
  Physical* physical = find_physical(handle);
  char* bytes = reserved_bytes(address, size);
  REQUIRE(physical && bytes && address % kLargePage == 0 && is_unmapped(address, size), INVALID_VALUE);
  REQUIRE(offset == 0 && size == physical->size, NOT_SUPPORTED);
  if (physical->mappings > 0) TRY(give_file(*physical));
  REQUIRE(physical->file >= 0 ? map_file(physical->file, size, bytes) : map_zeros(size, bytes), OUT_OF_MEMORY);
  physical->only_mapping = bytes;
  ++physical->mappings;
  mapped_at[address] = physical;
  add_region({address, size, MemoryKind::kVirtual, nullptr, physical->properties.location.id, bytes});
  return CUDA_SUCCESS;
}

CUresult cuMemUnmap(CUdeviceptr address, size_t size) {
  ENTER(kInit);
  REQUIRE(mapped_at.contains(address) && bytes_of(address, size), INVALID_VALUE);
  catch_up();  // The call is documented as synchronous "for most use cases".
  for (const CUdeviceptr end = address + size; address < end;) {
    Physical* physical = mapped_at[address];
    if (physical->handles > 0) TRY(give_file(*physical));
    map_zeros(physical->size, find_region(address)->bytes);
    forget_region(address);
    mapped_at.erase(address);
    address += physical->size;
    --physical->mappings;
    free_if_unused(physical);
  }
  return CUDA_SUCCESS;
}

CUresult cuMemSetAccess(CUdeviceptr address, size_t size, const CUmemAccessDesc* changes, size_t count) {
  ENTER(kInit);
  REQUIRE(mapped_at.contains(address) && bytes_of(address, size), INVALID_VALUE);
  for (const CUdeviceptr end = address + size; address < end;) {
    Region& region = *find_region(address);
    TRY(update_access(region.accessible_to, region.device, changes, count));
    address += region.size;
  }
  return CUDA_SUCCESS;
}

CUresult cuMemGetAccess(unsigned long long* flags, const CUmemLocation* location, CUdeviceptr address) {
  ENTER(kInit);
  const Region* region = find_region(address);
  REQUIRE(location && region && region->kind == MemoryKind::kVirtual, INVALID_VALUE);
  TRY(check_location(*location));
  return answer(flags, region->accessible_to >> location->id & 1 ? CU_MEM_ACCESS_FLAGS_PROT_READWRITE : 0);
}

CUresult cuMemRetainAllocationHandle(CUmemGenericAllocationHandle* handle, void* pointer) {
  ENTER(kInit);
  const Region* region = find_region(to_address(pointer));
  REQUIRE(handle && region && region->kind == MemoryKind::kVirtual, INVALID_VALUE);
  ++mapped_at[region->base]->handles;
  return answer(handle, to_address(mapped_at[region->base]));
}

CUresult cuMemGetAllocationPropertiesFromHandle(CUmemAllocationProp* properties, CUmemGenericAllocationHandle handle) {
  ENTER(kInit);
  REQUIRE(find_physical(handle), INVALID_VALUE);
  return answer(properties, find_physical(handle)->properties);
}

CUresult cuMemExportToShareableHandle(void* shareable, CUmemGenericAllocationHandle handle,
                                      CUmemAllocationHandleType type, unsigned long long) {
  ENTER(kInit);
  Physical* physical = find_physical(handle);
  REQUIRE(shareable && physical && (physical->properties.requestedHandleTypes & type), INVALID_VALUE);
  TRY(give_file(*physical));
  return answer(static_cast<int*>(shareable), fcntl(physical->file, F_DUPFD_CLOEXEC, 0));
}

CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle* handle, void* shareable,
                                        CUmemAllocationHandleType type) {
  ENTER(kContext);
  REQUIRE(type == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, NOT_SUPPORTED);
  const int file = static_cast<int>(to_address(shareable));
  const Gpu* owner = gpu_of_file(file);
  REQUIRE(handle && owner, INVALID_VALUE);
  // Memory of a GPU that the mask hides counts as the importer's.
  CUmemAllocationProp properties{CU_MEM_ALLOCATION_TYPE_PINNED, type};
  properties.location = {CU_MEM_LOCATION_TYPE_DEVICE, current_context()->device};
  for (CUdevice device = 0; is_device(device); ++device) {
    if (&gpu_of(device) == owner) properties.location.id = device;
  }
  auto* physical = new Physical{.size = static_cast<size_t>(lseek(file, 0, SEEK_END)),
                                .properties = properties,
                                .file = fcntl(file, F_DUPFD_CLOEXEC, 0)};
  return answer(handle, to_address(*physicals.insert(physical).first));
}

}  // extern "C"
}  // namespace sim
