#include <algorithm>

#include "analyzers/blame/nccl_words.hpp"
#include "analyzers/rules/shared/gpu_events.hpp"
#include "analyzers/rules/shared/ordinals.hpp"
#include "analyzers/rules/shared/suspects.hpp"

namespace gputrace::rules::gpu_fault {
namespace {

// All the evidence that one GPU has failed.
struct Trouble {
  const Process* process;
  const Device* device;
  const Incident* incident = nullptr;  // The process's incident, if the GPU may have caused it.
  XidKind kind = XidKind::kHarmless;
  std::string_view what;
  std::optional<int64_t> time_ns;
  // If false, the GPU can still work, so its state explains only errors that a program cannot cause.
  bool stops_work = false;
  bool is_certain = false;
  bool is_lost = false;
  std::vector<std::string> evidence;
  std::vector<int> xids;

  void add(XidMeaning meaning, std::string sign) {
    if (what.empty()) what = meaning.what;
    kind = std::max(kind, meaning.kind);
    evidence.push_back(std::move(sign));
  }
};

bool may_be_a_gpus_doing(const Incident& incident) {
  if (incident.kind == Incident::Kind::kSecondHand) return false;
  if (incident.kind != Incident::Kind::kOwn || incident.is_only_an_ending()) return true;
  if (incident.call == nullptr) return incident.means(Meaning::kAboutCuda) || incident.means(Meaning::kAboutNccl);
  return incident.call->is_nccl() || cuda_result::may_be_the_machines(incident.call->result);
}

const Incident* incident_of_gpu(const Process& process) {
  const auto found = std::find_if(process.incidents.rbegin(), process.incidents.rend(), may_be_a_gpus_doing);
  return found != process.incidents.rend() ? &*found : nullptr;
}

// Whether the error names a mistake of a kernel's, such as an illegal address or a failed assertion.
bool is_a_kernels_doing(const Incident* incident) {
  return incident != nullptr && incident->call != nullptr && incident->call->failed_for_good() &&
         (incident->call->result == cuda_result::kIllegalAddress || incident->call->result == cuda_result::kAssert ||
          (incident->call->result >= cuda_result::kStackError && incident->call->result < cuda_result::kLaunchFailure));
}

bool worked_after(const Process& process, const Device& device, int64_t time_ns) {
  return std::ranges::any_of(process.calls, [&](const Call& call) {
    return call.kind == CallKind::kSynchronize && call.succeeded() && call.work_device == device.ordinal &&
           !call.inside_nccl && call.begin_ns > time_ns + 2 * kSecond &&
           call.begin_ns < process.gave_up_ns.value_or(INT64_MAX);
  });
}

void add_xids(const Job& job, int64_t until_ns, Trouble& trouble) {
  const Process& process = *trouble.process;
  bool follows_a_kernels_fault = false;
  for (const KernelEvent& event : events_on(job, process, *trouble.device, until_ns)) {
    const XidMeaning meaning = meaning_of(event);
    follows_a_kernels_fault |= meaning.kind == XidKind::kApplication;
    if (meaning.kind < XidKind::kContained || std::ranges::count(trouble.xids, event.code) != 0) continue;
    trouble.add(meaning, fmt::format("the driver reported {}", describe(event)));
    if (event.code != 0) trouble.xids.push_back(event.code);
    if (trouble.time_ns || worked_after(process, *trouble.device, event.time_ns)) continue;
    trouble.time_ns = event.time_ns;
    trouble.stops_work = event.recovery != Recovery::kDrainAndReset;
    trouble.is_certain = !follows_a_kernels_fault && event.is_undated == 0;
  }
}

void add_health(const Job& job, int64_t until_ns, Trouble& trouble) {
  const auto [before, after] = health_of(job, *trouble.process, *trouble.device, until_ns);
  if (after == nullptr) return;
  if (after->is_lost != 0) {
    trouble.add({XidKind::kNeedsReboot, "it has fallen off the bus"}, "NVML says that the GPU is lost");
    trouble.stops_work = trouble.is_certain = trouble.is_lost = true;
  }
  if (before != nullptr && before->uncorrected_errors >= 0 && after->uncorrected_errors > before->uncorrected_errors) {
    trouble.add({XidKind::kContained, "an uncorrectable error in its memory"},
                fmt::format("its count of uncorrected ECC errors rose from {} to {} during the job",
                            before->uncorrected_errors, after->uncorrected_errors));
  }
  const XidMeaning recovery = meaning_of(after->recovery);
  if (recovery.kind == XidKind::kHarmless) return;
  const bool is_new = before != nullptr && before->recovery == Recovery::kNone;
  trouble.add(recovery,
              fmt::format("NVML says that {}{}", recovery.what, is_new ? ", which it did not at the start" : ""));
  trouble.stops_work |= is_new && after->recovery != Recovery::kDrainAndReset;
}

void add_error(Trouble& trouble) {
  const Call* call = trouble.incident != nullptr ? trouble.incident->call : nullptr;
  int32_t result = trouble.incident != nullptr ? trouble.incident->printed_cuda_result() : 0;
  if (call != nullptr && !call->is_nccl() && call->work_device == trouble.device->ordinal) result = call->result;
  const bool is_logged = std::ranges::any_of(
      trouble.process->exceptions, [](const Exception& record) { return record.means(Meaning::kUncorrectable); });
  const bool is_of_link = result == cuda_result::kUncorrectableNvlink;
  if (!is_of_link && result != cuda_result::kUncorrectableEcc && !(is_logged && cuda_result::is_sticky(result))) return;
  if (trouble.what.empty())
    trouble.what = is_of_link ? "an uncorrectable NVLink error" : "an uncorrectable memory (ECC) error";
  // An Xid, if there is one, says more reliably whether the error was contained.
  if (trouble.xids.empty()) trouble.kind = std::max(trouble.kind, XidKind::kNeedsReset);
  trouble.stops_work = trouble.is_certain = true;
}

// Whether the process asked for a GPU that CUDA does not list, or counted the GPUs and gave up.
bool misses_a_gpu(const Failing& failing) {
  const bool has_counted = failing.incident.call == nullptr && failing.incident.means(Meaning::kAboutDevices) &&
                           failing.process.used_devices == 0;
  return has_counted || bad_ordinal(failing);
}

// The GPUs whose failure could have affected the process. If it never got a GPU, that is any GPU of the host.
std::vector<const Device*> gpus_of(const Process& process, const Incident* incident) {
  if (!process.provenance.is_traced) return {&process.devices.front()};
  std::vector<const Device*> gpus;
  const bool lacks_a_gpu = process.used_devices == 0 && incident != nullptr && process.start() != nullptr &&
                           !process.start()->mask && (!process.started || misses_a_gpu({process, *incident}));
  const bool could_not_start =
      !process.started && process.failed_start && process.failed_start->result == cuda_result::kUnknown;
  for (const Device& device : lacks_a_gpu || could_not_start ? process.physical : process.devices) {
    const bool is_used =
        process.used(device.ordinal) || std::ranges::count(process.members, device.ordinal, &Member::device) != 0 ||
        (incident != nullptr && incident->call != nullptr && incident->call->work_device == device.ordinal);
    if (is_used || lacks_a_gpu || could_not_start) gpus.push_back(&device);
  }
  return gpus;
}

// An NVSwitch serves all GPUs of its host, so its errors count for each of them.
void add_switch_errors(const Job& job, int64_t until_ns, Trouble& trouble) {
  for (const KernelEvent& event : job.host_of(*trouble.process).events) {
    const bool is_in_time = event.time_ns >= trouble.process->started_ns && event.time_ns <= until_ns;
    if (event.kind != KernelEvent::Kind::kSwitchXid || !is_in_time || meaning_of(event).kind < XidKind::kNeedsReset ||
        worked_after(*trouble.process, *trouble.device, event.time_ns))
      continue;
    trouble.add({XidKind::kNeedsReboot, "a fatal error of an NVSwitch that serves it"},
                fmt::format("the driver reported {}", describe(event)));
    trouble.time_ns = trouble.time_ns.value_or(event.time_ns);
    trouble.stops_work = true;
    return;
  }
}

std::vector<Trouble> troubles_of(const Job& job) {
  std::vector<Trouble> troubles;
  for (const auto& process : job.processes) {
    const Incident* incident = incident_of_gpu(*process);
    if (const Incident* own = own_incident(*process);
        incident == nullptr && own != nullptr && process->provenance.is_traced && misses_a_gpu({*process, *own}))
      incident = own;
    int64_t until_ns = process->ended() ? process->ended_ns.value_or(job.last_seen_ns) + kReportingDelay : INT64_MAX;
    if (!process->provenance.is_traced) until_ns = INT64_MAX;
    if (incident != nullptr && incident->call != nullptr) until_ns = incident->call->latest_ns() + kReportingDelay;
    for (const Device* device : gpus_of(*process, incident)) {
      Trouble trouble{process.get(), device, incident};
      add_xids(job, until_ns, trouble);
      add_health(job, until_ns, trouble);
      add_switch_errors(job, until_ns, trouble);
      add_error(trouble);
      if (trouble.kind >= XidKind::kContained) troubles.push_back(std::move(trouble));
    }
  }
  // One GPU's failure spreads to its peers over NVLink, so put a lost GPU first, and then the earliest failure.
  std::ranges::stable_sort(troubles, {}, [](const Trouble& trouble) {
    const int64_t time_ns =
        trouble.time_ns.value_or(trouble.incident != nullptr ? trouble.incident->time_ns : INT64_MAX / 2);
    return std::tuple(!trouble.is_lost, !trouble.is_certain, !trouble.time_ns, job_time(*trouble.process, time_ns));
  });
  return troubles;
}

bool has_hurt_the_job(const Analysis& analysis, const Trouble& trouble) {
  const Process& process = *trouble.process;
  if (trouble.incident == nullptr) {
    const bool never_started = !process.started && (trouble.stops_work || process.provenance.is_only_its_gpu);
    // A peer's short timeout may have ended the job before the wait was a long one.
    const int64_t least_wait_ns = process.ended() && !process.succeeded() ? 1 : kLongWait;
    return never_started || (trouble.stops_work && analysis.waits.any_wait_ns(process) >= least_wait_ns);
  }
  if (trouble.stops_work) return true;
  // If the GPU is degraded but still works, a timeout or a crash probably has another cause.
  return trouble.incident->call != nullptr && !trouble.incident->call->is_nccl() &&
         !is_a_kernels_doing(trouble.incident);
}

// The incidents that a GPU's failure explains: on the other GPUs of its host, and on ranks that were connected to it.
Explains fallout_of(const Job& job, const Trouble& trouble) {
  const Process& own = *trouble.process;
  const int64_t since_ns =
      job_time(own, trouble.time_ns.value_or(trouble.incident != nullptr ? trouble.incident->time_ns : 0));
  Explains explains{.standstills = {&own}};
  for (const auto& process : job.processes) {
    for (const Incident& incident : process->incidents) {
      const bool is_reached =
          process->host == own.host || own.provenance.is_only_its_gpu
              ? may_be_a_gpus_doing(incident) && (process.get() == &own || !incident.is_only_an_ending())
              : is_of_transport(incident);
      if (&incident != trouble.incident &&
          (!is_reached || job_time(*process, incident.time_ns) < since_ns - kReportingDelay))
        continue;
      explains.incidents.push_back(&incident);
      if (process.get() != &own && incident.kind == Incident::Kind::kOwn) explains.standstills.push_back(process.get());
    }
    // The evidence does not say which rank had that GPU, so the wait graph cannot find its victims. Take all that wait.
    if (own.provenance.is_only_its_gpu && !process->waits.empty()) explains.standstills.push_back(process.get());
  }
  return explains;
}

std::string name_of(const Process& process, const Device& device) {
  if (device.ordinal >= 0 || !process.provenance.is_traced) return gpu_name(process, device.ordinal);
  return fmt::format("nvidia-smi's GPU {}", device.smi_index);
}

void add_remedy(const Trouble& trouble, const std::string& uuid, Finding& finding) {
  const std::string& host = trouble.process->host;
  const Device& device = *trouble.device;
  const std::string gpu = uuid.empty() ? name_of(*trouble.process, device) : uuid;
  std::string selector = device.smi_index >= 0 ? std::to_string(device.smi_index) : device.pci_bus_id;
  if (!uuid.empty() || selector.empty()) selector = uuid.empty() ? "INDEX" : uuid;
  if (trouble.kind == XidKind::kNeedsReboot) {
    finding.action = Action::kDrainNode;
    finding.fix =
        fmt::format("drain {} and reboot it, and have {} checked if this comes back; run the job elsewhere", host, gpu);
  } else if (trouble.kind == XidKind::kNeedsReset) {
    finding.action = Action::kResetGpu;
    finding.fix = fmt::format(
        "once nothing uses it, reset that GPU with `nvidia-smi --gpu-reset -i {}` on {}; until then, run the job "
        "elsewhere",
        selector, host);
  } else {
    finding.action = finding.severity == Severity::kNote ? Action::kNone : Action::kRestart;
    finding.fix = fmt::format(
        "the GPU needs no reset, so the job can be restarted; have {} on {} checked if this comes back", gpu, host);
  }
}

Finding describe_trouble(const Analysis& analysis, const Trouble& trouble) {
  const Process& process = *trouble.process;
  const Device& device = *trouble.device;
  const bool has_hurt = has_hurt_the_job(analysis, trouble);
  const Call* call = has_hurt && trouble.incident != nullptr ? trouble.incident->call : nullptr;
  Finding finding{.severity = has_hurt ? Severity::kError : Severity::kNote,
                  .confidence = proven_if(trouble.is_certain || !has_hurt),
                  .category = Category::kHardware,
                  .summary = fmt::format("{}{} {}: {}", name_of(process, device), on_host(process),
                                         has_hurt ? "failed" : "needs attention", trouble.what),
                  .evidence = trouble.evidence,
                  .culprits = {{&process, device.ordinal}},
                  .merge_key = fmt::format("{}/{}/{}", process.host, device.uuid, device.smi_index)};
  if (call != nullptr) {
    finding.evidence.push_back(fmt::format("{}; that call only happened to notice", outcome_of(process, *call)));
    add_driver_log(process, trouble.incident->time_ns, finding);
  }
  if (!device.uuid.empty())
    finding.evidence.push_back(fmt::format("the GPU is {}, at PCI address {}", device.uuid, device.pci_bus_id));
  finding.data = {
      {"host", process.named_host()},
      {"gpu_uuid", device.uuid.empty() && !process.provenance.is_traced ? std::nullopt : std::optional(device.uuid)},
      {"pci_bus_id", device.pci_bus_id.empty() ? std::nullopt : std::optional(device.pci_bus_id)},
      {"result", call != nullptr ? std::optional(call->result) : std::nullopt},
      {"xids", trouble.xids}};
  add_remedy(trouble, device.uuid, finding);
  if (!has_hurt) return finding;
  if (trouble.is_certain) finding.fix = "this is not the job's fault: " + finding.fix;
  if (trouble.incident != nullptr)
    finding = about({process, *trouble.incident}, std::move(finding));
  else if (!process.waits.empty())
    finding.place = {&process, process.waits.front().site};
  else if (process.start() != nullptr)
    finding.place = {&process, process.start()->site};
  finding.explains = fallout_of(analysis.job, trouble);
  return finding;
}

Findings check(const Analysis& analysis) {
  Findings found;
  std::set<std::string_view> failed_hosts;
  for (const Trouble& trouble : troubles_of(analysis.job)) {
    Finding finding = describe_trouble(analysis, trouble);
    if (finding.severity == Severity::kNote && failed_hosts.contains(trouble.process->host)) continue;
    if (finding.severity != Severity::kNote) failed_hosts.insert(trouble.process->host);
    found.push_back(std::move(finding));
  }
  return found;
}

}  // namespace

extern const Rule kRule{
    .name = "gpu-fault",
    .meaning =
        "A GPU of the job failed, by the hardware's own account: an uncorrectable ECC or NVLink error, an Xid that "
        "NVIDIA ascribes to the hardware, a GPU that NVML has lost, or a recovery action that the driver asks for. "
        "Errors and hangs that follow on other ranks are part of the finding. If the job was not hurt, it is a note.",
    .example = "A GPU falls off the bus. Its rank gets \"unspecified launch failure\", and all others time out.",
    .fix = "Follow the finding's action: restart the job, reset the GPU, or drain the node.",
    .data = "host, gpu_uuid, pci_bus_id, result, xids",
    .depth = Depth::kHardware,
    .needs_history = false,
    .lists_evidence_of_notes = true,
    .reads_logs = true,
    .check = check};

}  // namespace gputrace::rules::gpu_fault
