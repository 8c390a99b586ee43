#include <algorithm>
#include <csignal>

#include "analyzers/rules/rule.hpp"
#include "analyzers/rules/shared/device_mask.hpp"
#include "analyzers/rules/shared/gpu_events.hpp"

namespace gputrace::rules::cuda_unavailable {
namespace {

// CUDA did not start, or would give the process no context.
struct Refusal {
  const Process& process;
  int32_t result;
  Site site;
  int64_t time_ns;
  int ordinal = kNoDevice;
};

struct Reason {
  std::string_view cause;
  std::string summary;
  std::string fix;
  Action action = Action::kFixJob;
  bool is_certain = true;
  bool is_usual = false;  // Portable programs routinely get this error, and go on without a GPU.
};

bool refuses_a_context(const Call& call) {
  const bool may_make_one = call.kind == CallKind::kSelectDevice || call.kind == CallKind::kCreateContext;
  return call.failed() && !call.is_nccl() &&
         (call.result == cuda_result::kDeviceUnavailable || call.result == cuda_result::kSystemNotReady ||
          cuda_result::is_about_mps(call.result) || (may_make_one && call.result == cuda_result::kUnknown));
}

std::optional<Refusal> refusal_of(const Process& process) {
  if (process.forked_after_start) return std::nullopt;
  if (!process.started && process.failed_start) {
    const CudaStart& start = *process.failed_start;
    const bool is_the_masks = start.mask && !hides_all(*start.mask) &&
                              !(start.lists_all_gpus && process.physical.empty()) &&
                              (start.result == cuda_result::kNoDevice || start.result == cuda_result::kInvalidDevice) &&
                              !read_mask(*start.mask, process.physical).problem.empty();
    if (is_the_masks || cuda_result::is_about_driver_version(start.result)) return std::nullopt;
    return Refusal{process, start.result, start.site, start.time_ns};
  }
  const Incident* incident = own_incident(process);
  const Call* call =
      incident != nullptr && incident->call != nullptr && refuses_a_context(*incident->call) ? incident->call : nullptr;
  // A program may try one GPU after another until it finds a free one.
  const auto first = std::ranges::find_if(process.calls, refuses_a_context);
  if (call == nullptr && process.used_devices == 0 && first != process.calls.end()) call = &*first;
  if (call == nullptr) return std::nullopt;
  const int ordinal = call->has_ordinals() ? call->as<Call::Ordinals>().ordinal : std::max<int>(call->device, 0);
  return Refusal{process, call->result, call->site, call->begin_ns, ordinal};
}

Reason no_gpu(const Process& process) {
  const CudaStart& start = *process.start();
  if (start.mask && hides_all(*start.mask)) {
    return {
        "empty-mask",
        start.mask->empty() ? "CUDA_VISIBLE_DEVICES is empty, which hides all GPUs"
                            : fmt::format("CUDA_VISIBLE_DEVICES=\"{}\" hides all of them", first_line(*start.mask, 60)),
        "unset CUDA_VISIBLE_DEVICES, or list the GPUs to use in it; schedulers and Ray empty it for a task that has "
        "not asked for a GPU (--gpus, num_gpus)",
        Action::kFixJob,
        true,
        true};
  }
  const int granted = parse_integer(process.variable("SLURM_GPUS_ON_NODE").value_or("")).value_or(0);
  if (process.physical.empty() && granted == 0) {
    return {"no-gpu",
            "the driver shows no GPU",
            process.variable("SLURM_JOB_ID")
                ? "this Slurm job was given none, so ask for one, as with --gpus=1"
                : "check nvidia-smi; ask the scheduler for a GPU, or start the container with --gpus all",
            Action::kFixJob,
            true,
            true};
  }
  return {"hidden-gpus",
          fmt::format("CUDA finds no GPU, though {}", granted != 0
                                                          ? "Slurm granted " + std::to_string(granted)
                                                          : "NVML lists " + std::to_string(process.physical.size())),
          "check that the job may open /dev/nvidia*, and that a GPU in MIG mode has an instance; a container that has "
          "lost its devices needs a restart",
          Action::kRestart};
}

Reason taken_gpu(const Job& job, const Refusal& refusal) {
  const Process& process = refusal.process;
  const Device* device = process.device(refusal.ordinal);
  const GpuHealth* health =
      device != nullptr ? health_of(job, process, *device, refusal.time_ns + kReportingDelay).after : nullptr;
  const std::string gpu = gpu_name(process, refusal.ordinal);
  if (health != nullptr && health->compute_mode == ComputeMode::kProhibited)
    return {"prohibited-mode", fmt::format("{} is in the compute mode that allows no program", gpu),
            fmt::format("use another GPU, or have an administrator run `nvidia-smi -c DEFAULT` on {}", process.host),
            Action::kRestart};
  if (health == nullptr || health->compute_mode != ComputeMode::kExclusiveProcess)
    return {"unknown", fmt::format("{} is busy or unavailable", gpu),
            "look at its compute mode and its processes with `nvidia-smi -q`; try again, or on another GPU",
            Action::kRestart};
  const auto holds_it = [&](const auto& other) {
    const bool uses_it = std::ranges::any_of(
        other->devices, [&](const Device& one) { return one.uuid == device->uuid && other->used(one.ordinal); });
    return other.get() != &process && other->host == process.host && (other->pid == health->first_holder || uses_it);
  };
  const auto holder = std::ranges::find_if(job.processes, holds_it);
  if (holder != job.processes.end())
    return {"exclusive-mode", fmt::format("{} is in exclusive mode, and {} of this job has it", gpu, name_of(**holder)),
            "give each process a GPU of its own, and select it before anything else touches CUDA"};
  return {"exclusive-mode",
          fmt::format("{} is in exclusive mode, and {} has it", gpu,
                      health->first_holder != 0 ? fmt::format("process {}", health->first_holder) : "another process"),
          "choose a free GPU with CUDA_VISIBLE_DEVICES, or wait until that process has ended", Action::kRestart};
}

Reason failed_driver(const Process& process, int32_t result) {
  const HostEvidence& host = process.host_evidence;
  const int64_t address_limit = host.sample_at(0).address_limit;
  if (result == cuda_result::kOutOfMemory && address_limit >= 0 && address_limit != kUnlimited)
    return {"address-space",
            fmt::format("it could not reserve addresses under a limit of {}", byte_size(address_limit)),
            "lift the limit with `ulimit -v unlimited`", Action::kFixJob, false};
  if (result == cuda_result::kOutOfMemory)
    return {"address-space", "it could not reserve addresses, which has nothing to do with the GPU's memory",
            host.has(kIsWsl)
                ? "under WSL 2, list fewer GPUs in CUDA_VISIBLE_DEVICES, or set CUDA_DEVICE_ORDER=PCI_BUS_ID"
                : "under WSL 2, list fewer GPUs in CUDA_VISIBLE_DEVICES; under AddressSanitizer, set "
                  "protect_shadow_gap=0; otherwise look at the host's free RAM",
            Action::kFixJob, false};
  if (host.has(kHasControlDevice) && !host.has(kHasUvmDevice))
    return {"nvidia-uvm", "/dev/nvidia-uvm is missing, which nvidia-smi does not need, but CUDA does",
            fmt::format("load the nvidia_uvm module on {} with `nvidia-modprobe -u -c 0`, and then start the container "
                        "or the job again",
                        process.host),
            Action::kRestart};
  return {
      "unknown", "the driver is in a bad state",
      fmt::format("reload the nvidia_uvm module on {} (`rmmod nvidia_uvm; modprobe nvidia_uvm`), which helps after a "
                  "suspend or a driver update, or else reboot; look for Xids in `dmesg`",
                  process.host),
      Action::kRestart, false};
}

Reason reason_for(const Job& job, const Refusal& refusal) {
  const Process& process = refusal.process;
  if (refusal.result == cuda_result::kNoDevice) return no_gpu(process);
  if (refusal.result == cuda_result::kDeviceUnavailable) return taken_gpu(job, refusal);
  if (refusal.result == cuda_result::kSystemNotReady)
    return {
        "fabric-manager",
        fmt::format(
            "the NVSwitch fabric of {} is not ready: its Fabric Manager is not running, or has not finished starting",
            process.host),
        "start it with `systemctl start nvidia-fabricmanager`, in the same version as the driver; until then, run the "
        "job on another node",
        Action::kRestart};
  if (refusal.result == cuda_result::kMpsClientTerminated)
    return {"mps", "the MPS server ended this client",
            "look in the MPS server's log for who asked for that, and start the job again", Action::kRestart};
  if (cuda_result::is_about_mps(refusal.result))
    return {"mps", "the MPS server did not accept this client",
            "check that the MPS daemon runs, serves this user, and has room for another client; without MPS, unset "
            "CUDA_MPS_PIPE_DIRECTORY",
            Action::kRestart};
  return failed_driver(process, refusal.result);
}

// Whether the incident was caused by the refusal. A program that fell back to the CPU may fail much later for another
// reason.
bool failed_on(const Refusal& refusal, const Incident& incident) {
  if (incident.means(Meaning::kAboutFile)) return false;
  if (incident.call != nullptr) return !incident.call->is_nccl() || incident.call->result == nccl_result::kCudaError;
  if (incident.failure() != nullptr && incident.failure()->how != Raised::kAbort)
    return incident.means(Meaning::kAboutCuda);
  return refusal.process.signal != SIGKILL && incident.time_ns - refusal.time_ns < kLongWait;
}

Findings check(const Analysis& analysis) {
  Findings found;
  for (const auto& process : analysis.job.processes) {
    const std::optional<Refusal> refusal = refusal_of(*process);
    if (!refusal) continue;
    const Reason reason = reason_for(analysis.job, *refusal);
    const Call outcome{.api = Api::kDriver, .result = refusal->result};
    Finding finding{.confidence = proven_if(reason.is_certain),
                    .category = reason.cause == "unknown" ? Category::kUnknown : Category::kConfig,
                    .summary = fmt::format("CUDA {}: {}", process->started ? "refused the process" : "could not start",
                                           reason.summary),
                    .evidence = {fmt::format("it returned {} at {}", result_name(outcome),
                                             analysis.where(*process, refusal->site))},
                    .fix = reason.fix,
                    .action = reason.action,
                    .data = {{"cause", reason.cause},
                             {"result", refusal->result},
                             {"host", process->host},
                             {"mask", process->start() != nullptr ? process->start()->mask : std::nullopt}},
                    .merge_key = std::string(reason.cause)};
    for (const MaskChange& change : process->mask_changes) {
      if (reason.cause == "empty-mask" && change.value == process->start()->mask && change.time_ns < refusal->time_ns &&
          change.site.is_known()) {
        finding.evidence.push_back(fmt::format("the variable was set at {}", analysis.where(*process, change.site)));
        break;
      }
    }
    if (const Incident* incident = own_incident(*process); incident != nullptr && failed_on(*refusal, *incident)) {
      if (incident->exception != nullptr) finding.evidence.push_back(describe(*incident->exception));
      if (incident->is_only_an_ending()) finding.place = {process.get(), refusal->site};
      found.push_back(about({*process, *incident}, finding, refusal->ordinal));
      continue;
    }
    // In a job that did use GPUs, a helper process that sees none is probably meant not to.
    if (reason.is_usual && !analysis.job.used_gpus.empty()) continue;
    finding.severity = reason.is_usual ? Severity::kNote : Severity::kWarning;
    if (reason.is_usual) finding.action = Action::kNone;
    finding.summary += "; the job went on without a GPU";
    finding.culprits = {{process.get(), refusal->ordinal}};
    finding.place = {process.get(), refusal->site};
    found.push_back(finding);
  }
  return found;
}

}  // namespace

extern const Rule kRule{
    .name = "cuda-unavailable",
    .meaning =
        "CUDA could not start, or could not make a context, although the driver is new enough. Many programs then fall "
        "back to the CPU without a word; that is a warning. A machine that has no GPU, or a mask that hides them all, "
        "is only a note, unless the job fails on it.",
    .example = "nvidia-smi lists eight GPUs, but Fabric Manager is down, and torch.cuda.is_available() is False.",
    .fix = "It depends on the cause, which the finding names.",
    .data =
        "cause (empty-mask, no-gpu, hidden-gpus, fabric-manager, nvidia-uvm, exclusive-mode, prohibited-mode, mps, "
        "address-space or unknown), result, host, mask",
    .depth = Depth::kSetUp,
    .may_be_the_machines = true,
    .check = check};

}  // namespace gputrace::rules::cuda_unavailable
