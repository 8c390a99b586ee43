#include "tools/check/this_machine.hpp"

#include <cuda.h>
#include <dlfcn.h>

#include <memory>

#include "tracer/format/text.hpp"
#include "tracer/inspect/gpu_inventory.hpp"

namespace gputrace {
namespace {

template <class Function, class... Arguments>
bool call(void* driver, const char* name, Arguments... arguments) {
  auto* function = driver != nullptr ? reinterpret_cast<Function*>(dlsym(driver, name)) : nullptr;
  return function != nullptr && function(arguments...) == CUDA_SUCCESS;
}

}  // namespace

Targets targets_here() {
  void* driver = dlopen("libcuda.so.1", RTLD_LAZY);
  const Nvml nvml(dlsym);
  // NVML answers without starting CUDA, but some containers lack it.
  const bool started = !nvml.available() && call<decltype(cuInit)>(driver, "cuInit", 0U);
  const auto inventory = std::make_unique<Inventory>();
  take_inventory(started ? driver : nullptr, dlsym, nvml, *inventory);

  Targets targets;
  for (const wire::Device& device : std::span(inventory->devices, inventory->count)) {
    const auto is_same = [&](const TargetGpu& gpu) { return gpu.sm == device.sm; };
    if (device.sm > 0 && std::none_of(targets.gpus.begin(), targets.gpus.end(), is_same))
      targets.gpus.push_back({std::string(field_text(device.name)), device.sm});
  }
  // libcuda's own version counts: a forward-compatible one is newer than the kernel's driver.
  if (int version = 0; call<decltype(cuDriverGetVersion)>(driver, "cuDriverGetVersion", &version) && version > 0) {
    char release[80]{};
    nvml.driver_release(release);
    targets.driver = {std::string(field_text(release)), version};
  }
  return targets;
}

}  // namespace gputrace
