#include "analyzers/rules/rule.hpp"
#include "analyzers/rules/shared/device_mask.hpp"
#include "analyzers/rules/shared/ordinals.hpp"

namespace gputrace::rules::mask_malformed {
namespace {

Findings check(const Analysis& analysis) {
  Findings found;
  for (const auto& process : analysis.job.processes) {
    const CudaStart* start = process->start();
    if (start == nullptr || !start->mask) continue;
    if (start->result != 0 && start->result != cuda_result::kNoDevice && start->result != cuda_result::kInvalidDevice)
      continue;
    const std::string_view mask = *start->mask;
    const MaskReading reading = read_mask(mask, process->physical);
    // If the driver listed as many GPUs as the mask was meant to select, the mask worked, however it is written.
    const bool machine_has_none = start->lists_all_gpus && process->physical.empty();
    if (reading.problem.empty() || process->devices.size() == reading.meant.size() || machine_has_none) continue;

    std::vector<std::string> usable;
    for (const std::string& entry : reading.meant) {
      const auto index = parse_integer<size_t>(entry);
      if (!index || process->physical.empty() || *index < process->physical.size()) usable.push_back(entry);
    }
    Finding finding{.severity = reading.only_surplus ? Severity::kNote : Severity::kWarning,
                    .category = Category::kConfig,
                    .culprits = {{process.get()}},
                    .merge_key = std::string(mask)};
    finding.summary = fmt::format("CUDA_VISIBLE_DEVICES={} gives {}, not {}: {}", first_line(mask, 80),
                                  process->devices.empty() ? "no GPU" : counted(process->devices.size(), "GPU"),
                                  reading.meant.size(), reading.problem);
    if (!process->devices.empty())
      finding.evidence.push_back(fmt::format("CUDA took {}", ordinal_map(process->devices)));
    const bool has_better = !usable.empty() && join(usable, ",", kMostDevices) != mask;
    finding.fix = has_better ? fmt::format("write CUDA_VISIBLE_DEVICES={}", join(usable, ",", kMostDevices))
                             : "list numbers or UUIDs that `nvidia-smi -L` shows here, separated by commas";
    finding.data = {{"mask", mask}, {"device_count", process->devices.size()}, {"meant", reading.meant}};
    for (const auto& change : process->mask_changes) {
      if (change.value == start->mask && change.time_ns < start->time_ns) finding.place = {process.get(), change.site};
    }
    const Incident* incident = own_incident(*process);
    const auto bad = incident != nullptr ? bad_ordinal({*process, *incident}) : std::nullopt;
    if (!bad || static_cast<size_t>(bad->ordinal) >= reading.meant.size()) {
      found.push_back(finding);
      continue;
    }
    finding.severity = Severity::kError;
    finding.evidence.push_back(bad->evidence);
    found.push_back(about({*process, *incident}, finding));
  }
  return found;
}

}  // namespace

extern const Rule kRule{
    .name = "mask-malformed",
    .meaning =
        "CUDA_VISIBLE_DEVICES does not mean what it seems to. CUDA takes plain numbers or UUIDs separated by commas, "
        "and silently stops at the first entry that it does not understand.",
    .example = "CUDA_VISIBLE_DEVICES=0-3 shows one GPU; [0,1] or a value with its quotes in it shows none.",
    .fix = "Write the plain list: CUDA_VISIBLE_DEVICES=0,1,2,3.",
    .data = "mask, device_count, meant",
    .depth = Depth::kSetUp,
    .check = check};

}  // namespace gputrace::rules::mask_malformed
