#include "shim/cuda/launch.hpp"

#include "shim/cuda/allocations.hpp"
#include "shim/cuda/graph_kernels.hpp"
#include "shim/cuda/refusals.hpp"
#include "shim/cuda/streams.hpp"
#include "tracer/arch/word_scan.hpp"
#include "tracer/format/hash.hpp"
#include "tracer/format/text.hpp"

namespace gputrace::shim {
namespace {

// Collects a launch's operands. If there are too many, it keeps the unreachable ones, and at least one of the others.
class OperandList {
 public:
  OperandList(wire::Operand* slots, int device) : slots_(slots), device_(static_cast<int16_t>(device)) {}

  [[gnu::always_inline]] void scan(const void* value, uint16_t parameter, size_t size) {
    if (size != sizeof(void*)) return scan_block(value, parameter, size);
    uint64_t address = 0;
    memcpy(&address, value, sizeof address);
    if (!add_if_own(address, parameter, 0, wire::kWholeParameter)) add_pointer(address, parameter);
  }

  // Returns how many operands there are.
  size_t finish() {
    if (suspect_count_ == 0) [[likely]]
      return count_;
    const size_t taken = std::min(suspect_count_, wire::kMaxOperands - (count_ != 0 ? 1 : 0));
    overflowed |= count_ + suspect_count_ > wire::kMaxOperands;
    count_ = std::min(count_, wire::kMaxOperands - taken);
    for (size_t i = 0; i < taken; ++i) slots_[count_ + i] = suspects_[i];
    return count_ + taken;
  }

  // Whether the evidence of a wrong-device operand is strong enough to keep a permanent copy of the launch.
  bool suspicious() const { return whole_suspects_ != 0 || (suspect_count_ != 0 && count_ == 0); }

  bool overflowed = false;

 private:
  // Nearly every operand is on the device that runs the kernel.
  [[gnu::always_inline]] bool add_if_own(uint64_t address, uint16_t parameter, uint16_t offset, uint8_t flags) {
    const AddressMap::Tenant tenant = address_map.at(address);
    if (tenant <= AddressMap::kMixed || AddressMap::device_of(tenant) != device_) return false;
    if (count_ == wire::kMaxOperands) return overflowed = true;
    slots_[count_++] = {address,
                        parameter,
                        offset,
                        device_,
                        AddressMap::kind_of(tenant),
                        static_cast<uint8_t>(flags | wire::kReachable)};
    return true;
  }

  [[gnu::noinline]] void add_pointer(uint64_t address, uint16_t parameter) {
    add(place_pointer(address, device_), parameter, 0);
  }

  [[gnu::noinline]] void scan_block(const void* value, uint16_t parameter, size_t size) {
    for_each_word_in_range(value, size / 8, address_map.lowest.load(kRelaxed), address_map.extent.load(kRelaxed),
                           [&](size_t index, uint64_t address) {
                             // The list is full of reachable operands. A stray address inside a struct would then not
                             // be reported anyway, so stop.
                             if (overflowed && count_ != 0) return false;
                             if (!add_if_own(address, parameter, index * 8, 0))
                               add(place(address, device_), parameter, index * 8);
                             return true;
                           });
  }

  void add(wire::Operand operand, uint16_t parameter, size_t offset) {
    if (operand.kind == Memory::kUnknown) return;
    operand.parameter = parameter;
    operand.offset = offset;
    if ((operand.flags & wire::kReachable) == 0) return add_suspect(operand);
    if (count_ < wire::kMaxOperands)
      slots_[count_++] = operand;
    else
      overflowed = true;
  }

  void add_suspect(const wire::Operand& operand) {
    if (suspect_count_ == wire::kMaxOperands) {
      overflowed = true;
      --suspect_count_;
    }
    suspects_[suspect_count_++] = operand;
    if ((operand.flags & wire::kWholeParameter) != 0 && whole_suspects_ < suspect_count_) {
      std::swap(suspects_[whole_suspects_++], suspects_[suspect_count_ - 1]);
    }
  }

  wire::Operand* slots_;
  int16_t device_;
  size_t count_ = 0;
  size_t suspect_count_ = 0;
  size_t whole_suspects_ = 0;
  wire::Operand suspects_[wire::kMaxOperands];
};

std::string_view packed_arguments(void** extra) {
  const char* buffer = nullptr;
  size_t size = 0;
  for (; extra != nullptr && extra[0] != CU_LAUNCH_PARAM_END; extra += 2) {
    if (extra[0] == CU_LAUNCH_PARAM_BUFFER_POINTER) buffer = static_cast<const char*>(extra[1]);
    if (extra[0] == CU_LAUNCH_PARAM_BUFFER_SIZE) size = output_of(extra[1]);
  }
  return {buffer, buffer != nullptr ? size : 0};
}

}  // namespace

void Launch::enter(Call& call) {
  kernel = find_kernel(handle);
  this_thread.nested_kernel = nullptr;
  graph = word(note_capture(call, call.stream(stream)));
  call.timed = false;
  call.open(Kind::kLaunch, payload(call, kernel), word(handle));
  call.count_as_work(call.stream(stream));
}

// Arguments are read only now: the GPU has its work sooner, and CUDA has shown that they can be read.
void Launch::leave(Call& call) {
  wire::Launch& launch = call.payload<wire::Launch>();
  if (call.result != 0) this_thread.refused_kernel = handle;
  if (cuda_result::may_be_about_size(call.result)) add_limits(call, handle, grid, block);
  if (call.result != 0 && !(cuda_result::is_sticky(call.result) && kernel != nullptr)) return;
  if (kernel == nullptr) [[unlikely]] {
    const void* driver_handle = call.entry.library() == Library::kDriver ? handle : this_thread.nested_kernel;
    if (driver_handle != nullptr) {
      handle = driver_handle;
      kernel = find_kernel(handle);
      if (kernel == nullptr) kernel = adopt_kernel(handle);
    } else if (handle != nullptr) {
      kernel = adopt_runtime_kernel(handle, call);
    }
    if (kernel != nullptr) launch.kernel = kernel->id;
  }
  const Layout* layout = kernel != nullptr ? load_acquire(kernel->layout) : nullptr;
  if (layout == nullptr && kernel != nullptr) [[unlikely]]
    layout = learn_layout(*kernel, handle, call);

  // A launch that succeeds on another device's stream runs there.
  const int device = launch.stream_device >= 0 ? launch.stream_device : call.event->device;
  OperandList operands(reinterpret_cast<wire::Operand*>(&launch + 1), device);
  const std::string_view packed = arguments == nullptr ? packed_arguments(extra) : std::string_view();
  if (layout != nullptr && layout->known) {
    for (const Parameter& parameter : std::span(layout->parameters, layout->count)) {
      if (arguments != nullptr) {
        operands.scan(arguments[parameter.index], parameter.index, parameter.size);
      } else if (const auto value = slice(packed, parameter.offset, parameter.size); value.size() >= sizeof(void*)) {
        operands.scan(value.data(), parameter.index, value.size());
      }
    }
  } else {
    call.event->flags |= wire::kNoLayout;
  }
  call.grow(operands.finish() * sizeof(wire::Operand));
  if (operands.overflowed) call.event->flags |= wire::kMoreOperands;
  if (operands.suspicious()) [[unlikely]]
    call.keep(mix(mix(launch.kernel, device), call.event->site.python));
  if (call.result == 0) call.note_use(device);
  if (graph != 0) add_captured_kernel(graph, launch.kernel, call.event->site);
}

}  // namespace gputrace::shim
