#include <algorithm>

#include "analyzers/rules/rule.hpp"

namespace gputrace::rules::ordinal_remap {
namespace {

Findings check(const Analysis& analysis) {
  Finding finding{.severity = Severity::kNote,
                  .category = Category::kConfig,
                  .fix =
                      "nothing, if this is intended; `gputrace devices` shows the map, and "
                      "CUDA_DEVICE_ORDER=PCI_BUS_ID makes CUDA count as nvidia-smi does"};
  std::map<std::string, Processes> by_map;
  for (const auto& process : analysis.job.processes) {
    const auto moved = [](const Device& device) { return device.smi_index >= 0 && device.smi_index != device.ordinal; };
    if (!process->is_launcher && std::any_of(process->devices.begin(), process->devices.end(), moved))
      by_map[ordinal_map(process->devices)].push_back(process.get());
  }
  if (by_map.empty()) return {};
  const Process& first = *by_map.begin()->second.front();
  const std::optional<std::string> mask = first.start() != nullptr ? first.start()->mask : std::nullopt;
  const std::string cause =
      mask ? fmt::format("CUDA_VISIBLE_DEVICES={}", first_line(*mask, 60)) : "CUDA's fastest-first order";
  finding.summary = by_map.size() == 1
                        ? fmt::format("{} renumbers the GPUs: {}", cause, by_map.begin()->first)
                        : "the processes number the GPUs differently from nvidia-smi, and from each other";
  std::vector<Facts> maps;
  for (const auto& [map, processes] : by_map) {
    std::vector<int> indices;
    for (const Device& device : processes.front()->devices) indices.push_back(device.smi_index);
    maps.push_back({{"ranks", ranks_of(processes)}, {"nvidia_smi_indices", indices}});
    if (by_map.size() > 1 && finding.evidence.size() < 16)
      finding.evidence.push_back(fmt::format("{}: {}", names_of(processes), map));
  }
  finding.data = {{"maps", maps}};
  return {finding};
}

}  // namespace

extern const Rule kRule{
    .name = "ordinal-remap",
    .meaning =
        "cuda:N is not nvidia-smi's GPU N. CUDA puts the fastest GPU first, then keeps those that CUDA_VISIBLE_DEVICES "
        "lists and numbers them from 0. nvidia-smi counts in PCI bus order and ignores both.",
    .example = "With CUDA_VISIBLE_DEVICES=4,5, an error about \"GPU 0\" means nvidia-smi's GPU 4.",
    .fix = "Usually nothing. Identify GPUs by UUID where it matters.",
    .data = "maps: ranks, nvidia_smi_indices (by ordinal)",
    .depth = Depth::kObservation,
    .lists_evidence_of_notes = true,
    .check = check};

}  // namespace gputrace::rules::ordinal_remap
