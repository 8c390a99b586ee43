#include "shim/process/libraries.hpp"

#include "shim/loader/dynamic_section.hpp"
#include "shim/process/registrations.hpp"
#include "shim/recording/session.hpp"
#include "shim/stacks/native_stack.hpp"

namespace gputrace::shim {
namespace {

PER_TRACE(std::atomic<uint64_t>, described_loads);

using LibrarySet = WordMap<uint32_t, 1 << 9>;
PER_TRACE(LibrarySet, with_origin);

bool is_nvidias(std::string_view name) {
  return name.starts_with("libcu") || name.starts_with("libnccl") || name.starts_with("libnvJitLink");
}

// Whether `wanted` is an entry of the list, ignoring a slash at the end of an entry.
bool lists(std::string_view list, std::string_view wanted) {
  while (!list.empty()) {
    std::string_view entry = slice(list, 0, list.find_first_of(": "));
    list = slice(list, entry.size() + 1);
    if (entry.ends_with('/')) entry.remove_suffix(1);
    if (entry == wanted) return true;
  }
  return false;
}

wire::LoadReason reason_for(std::string_view path) {
  const std::string_view preloaded = variable_text("LD_PRELOAD");
  if (lists(preloaded, path) || lists(preloaded, base_name(path))) return wire::LoadReason::kPreloaded;
  return lists(variable_text("LD_LIBRARY_PATH"), slice(path, 0, path.rfind('/'))) ? wire::LoadReason::kLibraryPath
                                                                                  : wire::LoadReason::kUnknown;
}

// The loader lists a library before those that it brings in.
void note_origin(const LoadedObject& library) {
  std::optional<LoadedObject> user;
  bool has_passed = false;
  for_each_object([&](const LoadedObject& other) {
    has_passed |= other.start == library.start;
    if (!has_passed && !user && needs(other, library)) user = other;
  });
  const Note note;
  const wire::Id id = note ? library_id(library) : 0;
  if (id != 0 && with_origin.increment(id) == 1)
    session.writer.try_define(wire::LibraryOrigin{{}, id, user ? library_id(*user) : 0, reason_for(library.path)});
}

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
    if (fat_binaries == 0 && !is_nvidias(name)) continue;
    if (is_nvidias(name)) note_origin(*object);
    const uint32_t version = library_version(*object);
    const Note note;
    if (auto* library = note ? session.writer.find<wire::Library>(library_id(*object)) : nullptr) {
      library->fat_binaries = fat_binaries;
      library->version = version;
    }
  }
}

}  // namespace gputrace::shim
