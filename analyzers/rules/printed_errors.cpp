#include "analyzers/rules/printed_errors.hpp"

#include "analyzers/rules/shared/gpu_events.hpp"

namespace gputrace {
namespace {

using enum Category;

struct Kind {
  std::string_view rule;
  int32_t result;  // Zero if the row matches by `meaning` instead.
  std::optional<Meaning> meaning;
  Category category;
  std::string_view what;
  std::string_view fix;
};

constexpr std::string_view kFindTheKernel =
    "run with CUDA_LAUNCH_BLOCKING=1 to single out the kernel, then under compute-sanitizer to find the access";
constexpr std::string_view kFindTheKernelOrGpu =
    "look for Xids in `dmesg` on that host, and give that log to gputrace too; if there is none, run with "
    "CUDA_LAUNCH_BLOCKING=1 to single out the kernel";
constexpr std::string_view kCheckCode =
    "`gputrace check` lists which library lacks code for this GPU, and what to install";
constexpr std::string_view kCheckLaunch =
    "check the grid, the block size and the shared memory that this line leads to";
constexpr std::string_view kKeepOutOfCapture =
    "move what synchronises or copies to the CPU, such as .item() or a print, out of the captured region";

constexpr Kind kKinds[] = {
    {"delayed-error",
     cuda_result::kIllegalAddress,
     {},
     kCode,
     "an earlier kernel used a bad address, and a later call noticed",
     kFindTheKernel},
    {"delayed-error",
     cuda_result::kIllegalInstruction,
     {},
     kCode,
     "an earlier kernel ran an illegal instruction, and a later call noticed",
     kFindTheKernel},
    {"delayed-error",
     cuda_result::kIllegalInstruction + 1,
     {},
     kCode,
     "an earlier kernel used a misaligned address, and a later call noticed",
     kFindTheKernel},
    {"delayed-error",
     cuda_result::kLaunchFailure,
     {},
     Category::kUnknown,
     "an earlier kernel or its GPU failed, and a later call noticed",
     kFindTheKernelOrGpu},
    {"delayed-error",
     cuda_result::kContained,
     {},
     Category::kUnknown,
     "a kernel's access to another GPU failed, by its own fault or that GPU's",
     kFindTheKernelOrGpu},
    {"delayed-error",
     cuda_result::kLaunchTimeout,
     {},
     Category::kUnknown,
     "an earlier kernel ran for longer than its GPU allows",
     kFindTheKernelOrGpu},
    {"device-assert",
     cuda_result::kAssert,
     {},
     kCode,
     "an assertion failed in an earlier kernel, and a later call noticed",
     "check labels and indices against the number of classes or rows; CUDA_LAUNCH_BLOCKING=1 gives the true line"},
    {"invalid-ordinal",
     cuda_result::kInvalidDevice,
     {},
     kCode,
     "the program asked for a GPU that it cannot see",
     "number GPUs from 0 within CUDA_VISIBLE_DEVICES, select by local rank, and start no more ranks than there are "
     "GPUs"},
    {"no-kernel-image", cuda_result::kNoKernelImage, {}, kConfig, "a library has no code for this GPU", kCheckCode},
    {"ptx-too-new",
     cuda_result::kUnsupportedPtx,
     {},
     kConfig,
     "a library's PTX is newer than the driver",
     "update the driver, or use a build for an older CUDA; `gputrace check` names the library"},
    {"driver-too-old",
     cuda_result::kInsufficientDriver,
     {},
     kConfig,
     "the driver is too old for this CUDA runtime, or is missing",
     "update the driver, or install a build for the CUDA version that nvidia-smi shows"},
    {"cuda-unavailable",
     cuda_result::kDriverMismatch,
     {},
     kConfig,
     "the driver's library and its kernel module differ in version",
     "reboot after a driver's update, and keep other copies of libcuda.so off LD_LIBRARY_PATH"},
    {"cuda-unavailable",
     cuda_result::kCompatUnsupported,
     {},
     kConfig,
     "a forward-compatibility driver is loaded, which this GPU does not support",
     "take the cuda-compat folder off LD_LIBRARY_PATH, or update the host's driver"},
    {"cuda-unavailable",
     cuda_result::kNoDevice,
     {},
     kConfig,
     "CUDA found no GPU",
     "check that the job was given one (--gpus in Slurm and Docker), and CUDA_VISIBLE_DEVICES; `gputrace devices` "
     "shows both"},
    {"cuda-unavailable",
     cuda_result::kDeviceUnavailable,
     {},
     Category::kUnknown,
     "the GPU is busy or unavailable",
     "look with nvidia-smi for an exclusive compute mode, and for another process on that GPU"},
    {"cuda-unavailable",
     cuda_result::kSystemNotReady,
     {},
     Category::kUnknown,
     "CUDA cannot start, as when Fabric Manager is not running",
     "have nvidia-fabricmanager started on that host, in the driver's version"},
    {"cuda-unavailable",
     cuda_result::kUnknown,
     {},
     Category::kUnknown,
     "CUDA gave an unknown error",
     "look at nvidia-smi and `dmesg` on that host, and give that log to gputrace too"},
    {"launch-limit",
     cuda_result::kInvalidConfiguration,
     {},
     kCode,
     "a launch was beyond the GPU's limits, or empty",
     kCheckLaunch},
    {"launch-limit",
     cuda_result::kOutOfResources,
     {},
     kCode,
     "a kernel needs more registers or shared memory than the GPU has",
     kCheckLaunch},
    {"capture-violation",
     cuda_result::kCaptureUnsupported,
     {},
     kCode,
     "a call is not allowed while a CUDA graph is captured",
     kKeepOutOfCapture},
    {"capture-violation",
     cuda_result::kCaptureInvalidated,
     {},
     kCode,
     "an earlier call spoiled the capture of a CUDA graph",
     kKeepOutOfCapture},
    {"fork-after-init", 0, Meaning::kUsedAfterFork, kCode, "a forked process used CUDA, which its parent had started",
     "keep CUDA out of workers, or start them with the `spawn` method"},
    {"cpu-only-build", 0, Meaning::kPyTorchWithoutCuda, kConfig, "this PyTorch was built without CUDA",
     "install a build with CUDA; `gputrace check` says which"},
    {"wrong-device-operand", 0, Meaning::kMixedDevices, kCode, "an operation's tensors are on different devices",
     "move the operands of this line to one device with .to(device)"},
    {"wrong-device-operand", 0, Meaning::kCpuTensorInCollective, kCode,
     "a collective of NCCL's was given a tensor on the CPU", "move the tensor to this rank's GPU before the call"},
    {"duplicate-gpu", 0, Meaning::kDuplicateGpu, kCode, "two ranks are on one GPU",
     "call torch.cuda.set_device(local_rank) first, and start no more ranks than there are GPUs"},
    {"library-conflict", 0, Meaning::kMixedVersions, kConfig, "the ranks have different versions of NCCL",
     "use one environment or image on all hosts"},
    {"stalled-kernel", 0, Meaning::kWatchdogStuck, Category::kUnknown,
     "PyTorch's watchdog was itself stuck, probably in a call of CUDA or on Python's lock",
     "look for Xids in `dmesg` on that host; while a job hangs, `gputrace attach PID` shows where each thread is"},
    {"dead-rank", 0, Meaning::kNodeFailed, Category::kUnknown, "Slurm ended the job, because one of its nodes failed",
     "run it again; slurmctld's log names the node, which need not be the one in this line"},
};

const Kind* kind_of(const Incident& incident) {
  const auto* found = std::ranges::find_if(kKinds, [&](const Kind& kind) {
    return kind.meaning ? incident.means(*kind.meaning) : incident.printed_cuda_result() == kind.result;
  });
  return found != std::end(kKinds) ? found : nullptr;
}

// Returns the gravest kind among those that a program can cause.
XidKind add_xids(const Job& job, const Process& process, Finding& finding) {
  std::vector<int> codes;
  XidKind gravest = XidKind::kHarmless;
  for (const KernelEvent& event : events_on(job, process, process.devices.front(), INT64_MAX)) {
    const XidKind kind = meaning_of(event).kind;
    if ((kind != XidKind::kApplication && kind != XidKind::kUnclear) || std::ranges::count(codes, event.code) != 0)
      continue;
    codes.push_back(event.code);
    gravest = std::max(gravest, kind);
    finding.evidence.push_back(fmt::format("the driver reported {}, which {}", describe(event),
                                           kind == XidKind::kApplication
                                               ? "points to the program and not to the hardware"
                                               : "the driver or the GPU can cause too"));
  }
  finding.data.emplace_back("xids", codes);
  return gravest;
}

Finding describe_error(const Analysis& analysis, const Failing& failing, const Kind& kind) {
  const auto& [process, incident] = failing;
  Finding finding{.category = kind.category,
                  .summary = std::string(kind.what),
                  .fix = std::string(kind.fix),
                  .data = {{"result", kind.result != 0 ? std::optional(kind.result) : std::nullopt},
                           {"message", incident.message()}},
                  .merge_key = std::string(kind.what)};
  if (kind.rule == "delayed-error" && add_xids(analysis.job, process, finding) == XidKind::kApplication)
    std::tie(finding.category, finding.fix) = std::pair(kCode, kFindTheKernel);
  finding = about(failing, std::move(finding));
  if (process.is_launcher) finding.culprits.clear();
  return finding;
}

// Findings from the Linux kernel's log alone, for GPUs of which there is no other evidence.
void add_faults_of_kernels(const Job& job, Findings& found) {
  for (const auto& process : job.processes) {
    if (!process->provenance.is_only_its_gpu) continue;
    Finding finding{.culprits = {{process.get()}}, .explains = {.standstills = {process.get()}}};
    const XidKind kind = add_xids(job, *process, finding);
    if (kind == XidKind::kHarmless) continue;
    const bool is_programs = kind == XidKind::kApplication;
    finding.category = is_programs ? kCode : Category::kUnknown;
    finding.summary = fmt::format("{}{} failed on {}{}", is_programs ? "a kernel" : "work",
                                  process->pid != 0 ? " of " + name_of(*process) : "",
                                  gpu_name(*process, gputrace::kNoDevice), on_host(*process));
    finding.fix = fmt::format("{}; suspect the GPU only if this comes back on it under other programs",
                              is_programs ? kFindTheKernel : "restart the job");
    found.push_back(std::move(finding));
  }
}

}  // namespace

Findings printed_errors(const Analysis& analysis, std::string_view rule) {
  Findings found;
  if (std::ranges::count(kKinds, rule, &Kind::rule) == 0) return found;
  for (const Failing& failing : analysis.logged_incidents()) {
    const Kind* kind = kind_of(failing.incident);
    if (kind != nullptr && kind->rule == rule) found.push_back(describe_error(analysis, failing, *kind));
  }
  if (rule == "delayed-error") add_faults_of_kernels(analysis.job, found);
  return found;
}

}  // namespace gputrace
