#include <algorithm>

#include "analyzers/describe/memory.hpp"
#include "analyzers/describe/ordinals.hpp"
#include "analyzers/model/device_mask.hpp"
#include "analyzers/rule.hpp"

namespace gputrace {
namespace {

// The entries of a mask that would have selected this GPU.
bool selects(std::string_view entry, const wire::Device& device) {
  return entry == fmt::format("{}", device.smi_index) ||
         (entry.size() > 4 && field_text(device.uuid).starts_with(entry));
}

// An ordinal that the process used, and that the late value would have made another GPU.
std::optional<int> misplaced_ordinal(const Process& process, std::string_view name, std::string_view value,
                                     std::optional<int> failed_on) {
  const std::vector<std::string> meant = read_mask(value, process.physical).meant;
  for (const wire::Device& device : process.devices) {
    if (!process.used(device.ordinal) && device.ordinal != failed_on) continue;
    const bool as_meant = name == "CUDA_DEVICE_ORDER" ? value != "PCI_BUS_ID" || process.start()->mask != 0 ||
                                                            device.smi_index < 0 || device.smi_index == device.ordinal
                                                      : static_cast<size_t>(device.ordinal) < meant.size() &&
                                                            selects(meant[device.ordinal], device);
    if (!as_meant) return device.ordinal;
  }
  return std::nullopt;
}

void check_change(Diagnosis& diagnosis, const Process& process, const wire::MaskChange& change) {
  const wire::Initialisation& start = *process.start();
  const std::string_view name = process.trace.text(change.name);
  const std::string_view value = process.trace.text(change.value);
  const wire::Id read = name == "CUDA_DEVICE_ORDER" ? start.order : start.mask;
  if (change.ticks < start.ticks || change.value == read) return;

  const Incident* incident = diagnosis.open_incident(process);
  if (incident != nullptr && incident->time_ns < process.trace.time_ns(change.ticks)) incident = nullptr;
  const auto shortage = incident != nullptr ? memory_shortage(diagnosis.job, {process, *incident}) : std::nullopt;
  const auto bad = incident != nullptr ? bad_ordinal({process, *incident}) : std::nullopt;
  const bool would_exist =
      bad && (change.value == 0 ? process.physical.size() : read_mask(value, process.physical).meant.size()) >
                 static_cast<size_t>(bad->ordinal);
  const auto ordinal = change.value != 0 ? misplaced_ordinal(process, name, value,
                                                             shortage ? std::optional(shortage->ordinal) : std::nullopt)
                                         : std::nullopt;
  // A value that is set and then handed to child processes is meant for them.
  const bool meant_for_itself = change.next_use_ticks != 0 && change.children_started == 0;
  if (!would_exist && !(ordinal && (meant_for_itself || (shortage && change.children_started == 0)))) return;

  Finding finding{.severity = Severity::kWarning,
                  .category = Category::kCode,
                  .culprits = {{&process, ordinal.value_or(wire::kNoDevice)}},
                  .place = {&process, change.site},
                  .merge_key = ""};
  const std::string set_at = diagnosis.where(process, change.site);
  const std::string read_at = diagnosis.where(process, start.site);
  finding.summary = fmt::format("{}={} was set too late: CUDA had already read the variable at {}", name,
                                first_line(value, 60), read_at);
  const wire::Device* device = process.device(ordinal.value_or(-1));
  if (device != nullptr && device->smi_index >= 0)
    finding.summary += fmt::format(", so cuda:{} is nvidia-smi's GPU {}", device->ordinal, device->smi_index);
  finding.evidence = {
      fmt::format("CUDA reads it once, when it starts; it was then {}, and the change at {} had no effect",
                  read != 0 ? fmt::format("\"{}\"", first_line(process.trace.text(read), 60)) : "unset", set_at)};
  finding.fix = fmt::format(
      "move the assignment at {} ahead of {}, best to the top of the program, before its imports; or put "
      "{}={} in front of the command that starts the job",
      set_at, read_at, name, first_line(value, 60));
  finding.data = {{"variable", name},
                  {"value", value},
                  {"value_read", read != 0 ? Fact::Value(std::string(process.trace.text(read))) : Fact::Value()},
                  {"read_at", read_at},
                  {"set_at", set_at}};
  if (!shortage && !would_exist) return diagnosis.report(finding);

  // The line that failed is where the user is looking.
  finding.severity = Severity::kError;
  finding.place = {&process, incident->site()};
  finding.evidence.push_back(shortage ? fmt::format("that GPU then ran out of memory: {}", shortage->shares())
                                      : bad->evidence);
  if (shortage) {
    for (Fact& fact : shortage->facts(process)) finding.data.push_back(std::move(fact));
  }
  diagnosis.report({process, *incident}, finding);
}

void check(Diagnosis& diagnosis) {
  for (const auto& process : diagnosis.job.processes) {
    if (process->start() == nullptr) continue;
    // The last value, or an earlier one under which the process went to work.
    std::map<wire::Id, wire::MaskChange> in_force;
    for (const auto& change : process->trace.all<wire::MaskChange>()) {
      const auto known = in_force.find(change.name);
      if (known == in_force.end() || change.next_use_ticks != 0 || known->second.next_use_ticks == 0 ||
          change.value == process->start()->mask)
        in_force[change.name] = change;
    }
    for (const auto& [name, change] : in_force) check_change(diagnosis, *process, change);
  }
}

}  // namespace

extern const Rule kMaskSetTooLate{
    .name = "mask-set-too-late",
    .meaning =
        "CUDA_VISIBLE_DEVICES or CUDA_DEVICE_ORDER was changed after CUDA had read it, so the process runs on other "
        "GPUs than it asked for. Even torch.cuda.is_available() starts CUDA. A change that is only for child processes "
        "is fine.",
    .example = R"(torch.cuda.is_available()
os.environ["CUDA_VISIBLE_DEVICES"] = "1"  # no effect)",
    .fix = "Set the variable in the shell, or before anything touches CUDA.",
    .data = "variable, value, value_read, read_at, set_at; and those of out-of-memory, if memory ran out",
    .check = check};

}  // namespace gputrace
