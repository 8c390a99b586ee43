#include "shim/inject/imports.hpp"

#include "shim/api/lookups.hpp"
#include "shim/base/thread_state.hpp"
#include "shim/loader/import_table.hpp"

namespace gputrace::shim {
namespace {

using Choose = void*(const Api& api, void* present);

bool is_cuda_or_nccl(const LoadedObject& object) {
  const std::string_view name = base_name(object.path);
  return name.starts_with("libcuda.") || name.starts_with("libcudart") || name.starts_with("libnccl");
}

void rewrite(const LoadedObject& object, Choose choose) {
  const ImportTable imports(object);
  imports.for_each([&](const ImportSlot& import) {
    const Api* api = api_named(import.name);
    if (api == nullptr) return;
    void* present = load_acquire(*import.slot);
    if (void* target = choose(*api, present); target != present) imports.store(import, target);
  });
}

void rewrite_all(Choose choose) {
  for (size_t index = 0; const HeldObject held{index}; ++index) {
    const std::optional<LoadedObject> object = held.object();
    if (object && !is_cuda_or_nccl(*object) && object->start != shim_object().start) rewrite(*object, choose);
  }
}

}  // namespace

void redirect_imports() {
  rewrite_all([](const Api& api, void* present) {
    const auto owner = object_holding(present);
    return owner && is_cuda_or_nccl(*owner) ? bind(api, present) : present;
  });
}

void restore_imports() {
  rewrite_all([](const Api& api, void* present) {
    for (int binding = 0; binding < kBindings; ++binding) {
      if (present == api.bound[binding]) return api.real[binding];
    }
    return present;
  });
}

}  // namespace gputrace::shim
