#include "shim/process/libraries.hpp"

#include "shim/process/registrations.hpp"
#include "shim/recording/session.hpp"
#include "shim/stacks/native_stack.hpp"

namespace gputrace::shim {
namespace {

PER_TRACE(std::atomic<uint64_t>, described_loads);

}  // namespace

uint32_t library_version(const LoadedObject& object) {
  const std::string_view name = base_name(object.path);
  // CUDA 11's runtime would start CUDA in order to answer.
  if (name.starts_with("libcudart") && contains(name, ".so.11")) return 11000;
  const char* query = name.starts_with("libcudart") ? "cudaRuntimeGetVersion" : "ncclGetVersion";
  if (!name.starts_with("libcudart") && !name.starts_with("libnccl.") && !name.starts_with("libnccl-")) return 0;
  void* function = symbol_beside(reinterpret_cast<void*>(object.start), query);
  int version = 0;
  if (object.holds(word(function))) reinterpret_cast<int (*)(int*)>(function)(&version);
  return version;
}

void describe_libraries() {
  if (const uint64_t loads = load_count(); described_loads.exchange(loads) == loads) return;
  for (size_t index = 0; const auto object = object_number(index); ++index) {
    const std::string_view name = base_name(object->path);
    const uint32_t fat_binaries = fat_binaries_in(*object);
    if (fat_binaries == 0 && !name.starts_with("libcu") && !name.starts_with("libnccl")) continue;
    const uint32_t version = library_version(*object);
    const Note note;
    if (auto* library = note ? session.writer.find<wire::Library>(library_id(*object)) : nullptr) {
      library->fat_binaries = fat_binaries;
      library->version = version;
    }
  }
}

}  // namespace gputrace::shim
