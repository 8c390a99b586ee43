#include "analyzers/describe/ordinals.hpp"
#include "analyzers/model/device_mask.hpp"
#include "analyzers/rule.hpp"

namespace gputrace {
namespace {

void check(Diagnosis& diagnosis) {
  for (const auto& process : diagnosis.job.processes) {
    const wire::Initialisation* start = process->start();
    if (start == nullptr || start->mask == 0) continue;
    if (start->result != 0 && start->result != cuda_result::kNoDevice && start->result != cuda_result::kInvalidDevice)
      continue;
    const std::string_view mask = process->trace.text(start->mask);
    const MaskReading reading = read_mask(mask, process->physical);
    // The driver has the last word on what a value means.
    const bool machine_has_none = start->inventory_complete != 0 && process->physical.empty();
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
    const bool has_better = !usable.empty() && join(usable, ",", wire::kMaxDevices) != mask;
    finding.fix = has_better ? fmt::format("write CUDA_VISIBLE_DEVICES={}", join(usable, ",", wire::kMaxDevices))
                             : "list numbers or UUIDs that `nvidia-smi -L` shows here, separated by commas";
    finding.data = {{"mask", mask}, {"device_count", process->devices.size()}, {"meant", reading.meant}};
    for (const auto& change : process->trace.all<wire::MaskChange>()) {
      if (change.value == start->mask && change.ticks < start->ticks) finding.place = {process.get(), change.site};
    }
    const Incident* incident = diagnosis.open_incident(*process);
    const auto bad = incident != nullptr ? bad_ordinal({*process, *incident}) : std::nullopt;
    if (!bad || static_cast<size_t>(bad->ordinal) >= reading.meant.size()) {
      diagnosis.report(finding);
      continue;
    }
    finding.severity = Severity::kError;
    finding.evidence.push_back(bad->evidence);
    diagnosis.report({*process, *incident}, finding);
  }
}

}  // namespace

extern const Rule kMaskMalformed{
    .name = "mask-malformed",
    .meaning =
        "CUDA_VISIBLE_DEVICES does not mean what it seems to. CUDA takes plain numbers or UUIDs separated by commas, "
        "and silently stops at the first entry that it does not understand.",
    .example = "CUDA_VISIBLE_DEVICES=0-3 shows one GPU; [0,1] or a value with its quotes in it shows none.",
    .fix = "Write the plain list: CUDA_VISIBLE_DEVICES=0,1,2,3.",
    .data = "mask, device_count, meant",
    .check = check};

}  // namespace gputrace
