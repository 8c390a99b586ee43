#include <cuda.h>
#include <dlfcn.h>

#include "analyzers/rules/shared/device_mask.hpp"
#include "analyzers/sources/trace_view.hpp"
#include "tools/commands/commands.hpp"
#include "tools/report/json.hpp"
#include "tools/report/terminal.hpp"
#include "tracer/inspect/gpu_inventory.hpp"

namespace gputrace {

// Asks the driver itself, since only it knows how it reads the variables. That needs cuInit, but no context.
int devices_command(const std::string& output_format) {
  void* driver = dlopen("libcuda.so.1", RTLD_LAZY);
  const auto initialise = reinterpret_cast<decltype(&cuInit)>(driver != nullptr ? dlsym(driver, "cuInit") : nullptr);
  if (initialise == nullptr) throw InputError("there is no NVIDIA driver here: libcuda.so.1 could not be loaded");
  const CUresult result = initialise(0);
  if (result != CUDA_SUCCESS && result != CUDA_ERROR_NO_DEVICE && result != CUDA_ERROR_INVALID_DEVICE) {
    throw InputError(fmt::format("the driver does not start: cuInit returned {}; see what nvidia-smi says",
                                 static_cast<int>(result)));
  }
  const Nvml nvml(dlsym);
  const auto inventory = std::make_unique<Inventory>();
  take_inventory(driver, dlsym, nvml, *inventory);

  std::vector<Device> physical;
  std::vector<std::vector<std::string>> rows{
      {"CUDA", "nvidia-smi", "GPU", "capability", "memory", "PCI address", "UUID"}};
  Json devices = Json::array();
  for (const wire::Device& record : std::span(inventory->devices, inventory->count)) {
    const Device device = device_of(record);
    if (device.smi_index >= 0) physical.push_back(device);
    devices.push_back(to_json(device));
    rows.push_back({device.ordinal >= 0 ? fmt::format("cuda:{}", device.ordinal) : "hidden",
                    device.smi_index >= 0 ? fmt::format("{}", device.smi_index) : "?", device.name,
                    fmt::format("sm_{}", device.sm), byte_size(device.total_bytes), device.pci_bus_id, device.uuid});
  }
  const char* mask = variable("CUDA_VISIBLE_DEVICES");
  const char* order = variable("CUDA_DEVICE_ORDER");
  MaskReading reading = mask != nullptr ? read_mask(mask, physical) : MaskReading{};
  if (reading.meant.size() == static_cast<size_t>(inventory->visible)) reading.problem.clear();
  if (output_format == "json") {
    const auto or_null = [](const char* text) { return text != nullptr ? Json(text) : Json(); };
    write_output("", json_text({{"mask", or_null(mask)},
                                {"order", or_null(order)},
                                {"problem", reading.problem.empty() ? Json() : Json(reading.problem)},
                                {"devices", devices}},
                               1));
    return kClean;
  }
  std::string text = printable(fmt::format("CUDA_VISIBLE_DEVICES{}, CUDA_DEVICE_ORDER{}",
                                           mask != nullptr ? fmt::format("={}", mask) : " is unset",
                                           order != nullptr ? fmt::format("={}", order) : " is unset (fastest first)"));
  text += "\n\n" + (inventory->count != 0 ? table_text(rows, "") : "the driver shows no GPU\n");
  if (!reading.problem.empty())
    text += fmt::format("\nwarning: CUDA_VISIBLE_DEVICES gives {}, not {}: {}\n", counted(inventory->visible, "GPU"),
                        reading.meant.size(), printable(reading.problem));
  if (!nvml.available()) text += "\nNVML did not answer, so nvidia-smi's numbers and hidden GPUs are unknown\n";
  write_output("", text);
  return kClean;
}

}  // namespace gputrace
