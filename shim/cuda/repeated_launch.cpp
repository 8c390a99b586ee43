#include "shim/cuda/repeated_launch.hpp"

#include "shim/cuda/allocations.hpp"
#include "shim/cuda/machine.hpp"
#include "tracer/arch/word_scan.hpp"

namespace gputrace::shim {
namespace {

// Operands that are all on one device. Small enough to live in registers.
struct OwnOperands {
  wire::Operand* next;
  wire::Operand* end;  // One slot past the last. `next` reaches it only if an operand did not fit.
  uint64_t device;

  bool is_own(AddressMap::Tenant tenant) const { return (tenant & 0xff) == device && tenant > AddressMap::kMixed; }
  bool overflowed() const { return next == end; }

  [[gnu::always_inline]] void add(uint64_t address, uint64_t parameter, uint64_t offset, AddressMap::Tenant tenant,
                                  uint64_t flags) {
    static_assert(offsetof(wire::Operand, flags) == 15 && std::endian::native == std::endian::little);
    const uint64_t words[] = {address, parameter | offset << 16 | device << 32 | uint64_t{tenant} >> 8 << 48 |
                                           (flags | wire::kReachable) << 56};
    if (next < end - 1) [[likely]]
      memcpy(next++, words, sizeof words);
    else
      next = end;
  }
};

// Returns where the next operand goes, or null if one is not on the device.
[[gnu::noinline, gnu::hot]] wire::Operand* scan_block(const void* block, const Parameter& parameter,
                                                      wire::Operand* next, wire::Operand* end, uint64_t device) {
  OwnOperands operands{next, end, device};
  bool plain = true;
  for_each_word_in_range(block, parameter.size / 8, address_map.lowest.load(kRelaxed),
                         address_map.extent.load(kRelaxed), [&](size_t index, uint64_t address) {
                           const AddressMap::Tenant tenant = address_map.at(address);
                           if (operands.is_own(tenant))
                             operands.add(address, parameter.index, index * 8, tenant, 0);
                           else
                             plain = tenant == AddressMap::kEmpty || operands.overflowed();
                           return plain && !operands.overflowed();
                         });
  return plain ? operands.next : nullptr;
}

// Adds the operands. Returns false, for the general path to take over, if one is on another device or this is the
// device's first launch.
[[gnu::always_inline]] inline bool finish_plain_launch(wire::Event& event, const Layout& layout, void** arguments) {
  auto& launch = *reinterpret_cast<wire::Launch*>(&event + 1);
  const auto device = static_cast<uint16_t>(launch.stream_device >= 0 ? launch.stream_device : event.device);
  if (arguments == nullptr || !layout.known || device >= wire::kMaxDevices || !has_seen(Kind::kLaunch, device) ||
      session.mask_unsettled.load(kRelaxed))
    return false;
  auto* const first = reinterpret_cast<wire::Operand*>(&launch + 1);
  OwnOperands operands{first, first + wire::kMaxOperands + 1, device};
  for (const Parameter& parameter : std::span(layout.parameters, layout.count)) {
    const void* value = arguments[parameter.index];
    if (parameter.size != sizeof(void*)) [[unlikely]] {
      operands.next = scan_block(value, parameter, operands.next, operands.end, device);
      if (operands.next == nullptr) return false;
      continue;
    }
    uint64_t address = 0;
    memcpy(&address, value, sizeof address);
    const AddressMap::Tenant tenant = address_map.at(address);
    if (operands.is_own(tenant)) [[likely]]
      operands.add(address, parameter.index, 0, tenant, wire::kWholeParameter);
    else if (could_be_address(address))
      return false;
  }
  if (operands.overflowed()) [[unlikely]] {
    event.flags |= wire::kMoreOperands;
    --operands.next;
  }
  const size_t bytes = (operands.next - first) * sizeof(wire::Operand);
  store_release(event.size, sizeof event + sizeof launch + bytes);
  this_thread.calls.extend(bytes);
  store_release(event.result, 0);
  return true;
}

[[gnu::noinline, gnu::cold]] void finish_launch(const Entry& entry, Launch& launch, wire::Event& event, int result,
                                                Level outer) {
  const Restore keep_errno(errno);
  this_thread.level = Level::kShim;
  Call call(entry, outer);
  call.resume(event);
  call.result = result;
  call.timed = false;
  launch.leave(call);
  note_if_out_of_memory(call);
  call.finish();
}

}  // namespace

[[gnu::flatten, gnu::hot]] wire::Event* RepeatedLaunch::enter(const Entry& entry, Launch& launch, Level outer) {
  if (!recording() || this_thread.id == 0 || streams.captures.load(kRelaxed) > 0 ||
      (launch.grid.y | launch.grid.z | launch.block.x | launch.block.y | launch.block.z) > UINT16_MAX) [[unlikely]]
    return nullptr;
  // The ring's next lines were last touched a lap ago. Asked for now, they arrive while the call site is read.
  __builtin_prefetch(this_thread.calls.next + 192, 1);
  __builtin_prefetch(this_thread.calls.next + 256, 1);
  Kernel* kernel = kernels_by_handle.find(word(launch.handle));
  if (kernel == nullptr || load_acquire(kernel->layout) == nullptr || kernel->epoch != unload_epoch.load(kRelaxed) ||
      wire::is_late(kernel->id)) [[unlikely]]
    return nullptr;
  __builtin_prefetch(kernel->layout);

  launch.kernel = kernel;
  const Restore keep_errno(*this_thread.error_number);
  this_thread.level = Level::kShim;
  const int16_t device = current_device();
  const wire::Site site = capture_site(entry, word(launch.handle));
  Cursor& cursor = this_thread.calls;
  char* place = session.writer.reserve(cursor, wire::kCallRing, Call::kLargestEvent);
  if (place == nullptr) [[unlikely]]
    return this_thread.level = outer, nullptr;

  constexpr size_t kSize = sizeof(wire::Event) + sizeof(wire::Launch);
  const uint8_t flags = outer == Level::kNccl ? wire::kInsideNccl : 0;
  const uint64_t stream = entry.stream(launch.stream.value);
  auto* event = new (place)
      wire::Event{kSize, Kind::kLaunch, flags, entry.api, device, wire::kNotReturned, this_thread.id, site, ticks(), 0};
  new (event + 1) wire::Launch{stream,
                               kernel->id,
                               launch.grid.x,
                               static_cast<uint16_t>(launch.grid.y),
                               static_cast<uint16_t>(launch.grid.z),
                               static_cast<uint16_t>(launch.block.x),
                               static_cast<uint16_t>(launch.block.y),
                               static_cast<uint16_t>(launch.block.z),
                               stream <= wire::kPerThreadStream ? device : device_of_handle(stream),
                               static_cast<uint32_t>(launch.shared_bytes)};
  ++cursor.chunk->launches;
  cursor.commit(kSize);
  if (outer != Level::kNccl) [[likely]] {
    this_thread.last_launch_stream = stream;
    count_work(*event);
  }
  this_thread.level = Level::kCuda;
  return event;
}

[[gnu::hot]] void RepeatedLaunch::leave(const Entry& entry, Launch& launch, wire::Event& event, int result,
                                        Level outer) {
  if (this_thread.times_launch) [[unlikely]]
    clock_finished_launch(event);
  // The id is zero in a child that the call forked, which must not touch its parent's event.
  if (this_thread.id != 0 && (result != 0 || !finish_plain_launch(event, *launch.kernel->layout, launch.arguments)))
      [[unlikely]]
    finish_launch(entry, launch, event, result, outer);
  this_thread.level = outer;
}

}  // namespace gputrace::shim
