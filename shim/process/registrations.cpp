#include "shim/process/registrations.hpp"

#include "shim/base/containers.hpp"

namespace gputrace::shim {
namespace {

// A framework registers tens of thousands of kernels and launches a few, so registering only appends.
template <class Item, size_t kCapacity>
struct Registry {
  std::atomic<size_t> count;
  Mapped<Item, kCapacity> items;

  void add(const Item& item) {
    Item* slots = items.for_writing();
    if (slots == nullptr) return;
    if (const size_t index = count.fetch_add(1); index < kCapacity) slots[index] = item;
  }
  std::span<const Item> all() {
    const size_t size = std::min(count.load(), kCapacity);
    return {items.if_present(), size};
  }
  // The newest, since a library may have been unloaded and another loaded in its place.
  const Item* find(const void* key) {
    const std::span<const Item> known = all();
    for (size_t index = known.size(); index-- > 0;) {
      if (known[index].key == key) return &known[index];
    }
    return nullptr;
  }
};

struct Binary {
  const void* key;
  const void* image;
};

struct Function {
  const void* key;
  const void* binary;
  const char* name;
};

Registry<Binary, 1 << 14> binaries;
Registry<Function, 1 << 18> functions;

}  // namespace

void register_binary(const void* handle, const void* image) { binaries.add({handle, image}); }

void register_function(const void* stub, const void* binary, const char* name) { functions.add({stub, binary, name}); }

std::optional<RegisteredKernel> registered_kernel(const void* stub) {
  const Function* function = functions.find(stub);
  const Binary* binary = function != nullptr ? binaries.find(function->binary) : nullptr;
  if (binary == nullptr || !object_holding(function->name)) return std::nullopt;
  return RegisteredKernel{function->name, binary->image};
}

uint32_t fat_binaries_in(const LoadedObject& object) {
  return std::ranges::count_if(binaries.all(), [&](const Binary& binary) { return object.holds(word(binary.image)); });
}

}  // namespace gputrace::shim
