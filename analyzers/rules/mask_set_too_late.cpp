#include <algorithm>

#include "analyzers/rules/rule.hpp"
#include "analyzers/rules/shared/device_mask.hpp"
#include "analyzers/rules/shared/memory.hpp"
#include "analyzers/rules/shared/ordinals.hpp"

namespace gputrace::rules::mask_set_too_late {
namespace {

// Whether this entry of a mask would have selected the GPU.
bool selects(const Process& process, std::string_view entry, const Device& device) {
  // CUDA may number GPUs differently from nvidia-smi. The mask that CUDA read at start-up gives CUDA's numbers.
  const std::optional<std::string>& mask = process.start()->mask;
  const std::vector<std::string> read = read_mask(mask.value_or(""), process.physical).meant;
  const bool is_its_number = mask ? device.ordinal < std::ssize(read) && read[device.ordinal] == entry
                                  : entry == std::to_string(device.ordinal);
  return is_its_number || entry == std::to_string(device.smi_index) ||
         (entry.size() > 4 && device.uuid.starts_with(entry));
}

// An ordinal that the process used, and that would have been another GPU if the value had been set in time.
std::optional<int> misplaced_ordinal(const Process& process, std::string_view name, std::string_view value,
                                     std::optional<int> failed_on) {
  const std::vector<std::string> meant = read_mask(value, process.physical).meant;
  for (const Device& device : process.devices) {
    if (!process.used(device.ordinal) && device.ordinal != failed_on) continue;
    const bool as_meant = name == "CUDA_DEVICE_ORDER" ? value != "PCI_BUS_ID" || process.start()->mask ||
                                                            device.smi_index < 0 || device.smi_index == device.ordinal
                                                      : static_cast<size_t>(device.ordinal) < meant.size() &&
                                                            selects(process, meant[device.ordinal], device);
    if (!as_meant) return device.ordinal;
  }
  return std::nullopt;
}

void check_change(const Analysis& analysis, const Process& process, const MaskChange& change, Findings& found) {
  const CudaStart& start = *process.start();
  const std::string_view name = change.name;
  const std::string value = change.value.value_or("");
  const std::optional<std::string>& read = name == "CUDA_DEVICE_ORDER" ? start.order : start.mask;
  if (change.time_ns < start.time_ns || change.value == read) return;

  const Incident* incident = own_incident(process);
  if (incident != nullptr && incident->time_ns < change.time_ns) incident = nullptr;
  const auto shortage = incident != nullptr ? memory_shortage(analysis.job, {process, *incident}) : std::nullopt;
  const auto bad = incident != nullptr ? bad_ordinal({process, *incident}) : std::nullopt;
  const bool would_exist =
      bad && (!change.value ? process.physical.size() : read_mask(value, process.physical).meant.size()) >
                 static_cast<size_t>(bad->ordinal);
  const auto ordinal =
      change.value ? misplaced_ordinal(process, name, value, shortage ? std::optional(shortage->ordinal) : std::nullopt)
                   : std::nullopt;
  // A value that is set and then handed to child processes is meant for them.
  const bool meant_for_itself = change.gpu_used_after && change.children_started == 0;
  if (!would_exist && !(ordinal && (meant_for_itself || (shortage && change.children_started == 0)))) return;

  Finding finding{.severity = Severity::kWarning,
                  .category = Category::kCode,
                  .culprits = {{&process, ordinal.value_or(kNoDevice)}},
                  .place = {&process, change.site},
                  .merge_key = ""};
  const std::string set_at = analysis.where(process, change.site);
  const std::string read_at = analysis.where(process, start.site);
  finding.summary = fmt::format("{}={} was set too late: CUDA had already read the variable at {}", name,
                                first_line(value, 60), read_at);
  const Device* device = process.device(ordinal.value_or(-1));
  if (device != nullptr && device->smi_index >= 0)
    finding.summary += fmt::format(", so cuda:{} is nvidia-smi's GPU {}", device->ordinal, device->smi_index);
  finding.evidence = {
      fmt::format("CUDA reads it once, when it starts; it was then {}, and the change at {} had no effect",
                  read ? fmt::format("\"{}\"", first_line(*read, 60)) : "unset", set_at)};
  finding.fix = fmt::format(
      "move the assignment at {} ahead of {}, best to the top of the program, before its imports; or put "
      "{}={} in front of the command that starts the job",
      set_at, read_at, name, first_line(value, 60));
  finding.data = {{"variable", name}, {"value", value}, {"value_read", read}, {"read_at", read_at}, {"set_at", set_at}};
  if (!shortage && !would_exist) return found.push_back(finding);

  // Point at the line that failed, since that is where the user is looking.
  finding.severity = Severity::kError;
  finding.place = {&process, incident->site()};
  finding.evidence.push_back(shortage ? fmt::format("that GPU then ran out of memory: {}", shortage->shares())
                                      : bad->evidence);
  if (shortage) {
    for (Fact& fact : shortage->facts(process)) finding.data.push_back(std::move(fact));
  }
  found.push_back(about({process, *incident}, finding));
}

Findings check(const Analysis& analysis) {
  Findings found;
  for (const auto& process : analysis.job.processes) {
    if (process->start() == nullptr) continue;
    // For each variable, take its last value, or an earlier one under which the process used a GPU.
    std::map<std::string, MaskChange> in_force;
    for (const auto& change : process->mask_changes) {
      const auto known = in_force.find(change.name);
      if (known == in_force.end() || change.gpu_used_after || !known->second.gpu_used_after ||
          change.value == process->start()->mask)
        in_force[change.name] = change;
    }
    for (const auto& [name, change] : in_force) check_change(analysis, *process, change, found);
  }
  return found;
}

}  // namespace

extern const Rule kRule{
    .name = "mask-set-too-late",
    .meaning =
        "CUDA_VISIBLE_DEVICES or CUDA_DEVICE_ORDER was changed after CUDA had read it, so the process runs on other "
        "GPUs than it asked for. Even torch.cuda.is_available() starts CUDA. A change that is only for child processes "
        "is fine.",
    .example = R"(torch.cuda.is_available()
os.environ["CUDA_VISIBLE_DEVICES"] = "1"  # no effect)",
    .fix = "Set the variable in the shell, or before anything touches CUDA.",
    .data = "variable, value, value_read, read_at, set_at; and those of out-of-memory, if memory ran out",
    .depth = Depth::kSetUp,
    .check = check};

}  // namespace gputrace::rules::mask_set_too_late
