#include <algorithm>

#include "analyzers/rules/rule.hpp"
#include "analyzers/rules/shared/ordinals.hpp"

namespace gputrace::rules::invalid_ordinal {
namespace {

Findings check(const Analysis& analysis) {
  Findings found;
  for (const Failing& failing : analysis.own_incidents()) {
    const Process& process = failing.process;
    const std::optional<BadOrdinal> bad = bad_ordinal(failing);
    if (!bad || process.device_count() == 0) continue;
    const int count = process.device_count();
    const bool has_mask = process.start()->mask.has_value();
    const std::string mask = first_line(process.start()->mask.value_or(""), 60);
    Finding finding{.category = Category::kConfig, .evidence = {bad->evidence}};
    const std::string valid = count == 1 ? "0" : fmt::format("0-{}", count - 1);
    const auto meant = std::find_if(process.devices.begin(), process.devices.end(),
                                    [&](const Device& device) { return device.smi_index == bad->ordinal; });
    if (has_mask && meant != process.devices.end()) {
      std::vector<int> indices;
      for (const Device& device : process.devices) indices.push_back(device.smi_index);
      finding.summary = fmt::format("device id {} does not exist: CUDA_VISIBLE_DEVICES={} renumbers {} {} as {}",
                                    bad->ordinal, mask, count == 1 ? "GPU" : "GPUs", ranges(indices), valid);
      finding.evidence.push_back(
          fmt::format("nvidia-smi's GPU {} is cuda:{} in this process", bad->ordinal, meant->ordinal));
      finding.fix =
          fmt::format("use {} in the program; nvidia-smi's numbers belong only in CUDA_VISIBLE_DEVICES", valid);
    } else {
      finding.summary = fmt::format("device id {} does not exist: this process sees {}, numbered {}", bad->ordinal,
                                    counted(count, "GPU"), valid);
      if (has_mask)
        finding.evidence.push_back(fmt::format("CUDA_VISIBLE_DEVICES={} gives {}", mask, ordinal_map(process.devices)));
      finding.fix = fmt::format(
          "use {}{}", valid,
          process.physical.size() > process.devices.size() ? ", or list more GPUs in CUDA_VISIBLE_DEVICES" : "");
      if (process.declared.local_rank == bad->ordinal) {
        finding.fix = count == 1 && has_mask
                          ? "each task has been given one GPU, so use 0 and not the local rank"
                          : fmt::format("start at most {} on each node", counted(count, "process", "processes"));
      } else if (process.declared.rank == bad->ordinal && process.declared.local_rank >= 0) {
        finding.fix =
            fmt::format("choose the device by the local rank ({}), not the global one", process.declared.local_rank);
      }
    }
    finding.data = {
        {"ordinal", bad->ordinal},
        {"device_count", count},
        {"mask", process.start()->mask},
        {"probably_meant", meant != process.devices.end() ? Fact::Value(int64_t{meant->ordinal}) : Fact::Value()}};
    found.push_back(about(failing, finding));
  }
  return found;
}

}  // namespace

extern const Rule kRule{
    .name = "invalid-ordinal",
    .meaning =
        "The program asked for a device beyond those it can see. Visible GPUs are always numbered from 0, whatever "
        "their numbers in CUDA_VISIBLE_DEVICES.",
    .example = "CUDA_VISIBLE_DEVICES=4,5 with torch.cuda.set_device(5).",
    .fix = "Use numbers from 0 in the program, and the local rank in a job on several nodes.",
    .data = "ordinal, device_count, mask, probably_meant",
    .depth = Depth::kRefusal,
    .may_be_the_machines = true,
    .check = check};

}  // namespace gputrace::rules::invalid_ordinal
