#include "analyzers/knowledge/toolkits.hpp"
#include "analyzers/rules/rule.hpp"

namespace gputrace::rules::driver_too_old {
namespace {

Finding describe_problem(const CudaStart& start, int32_t result) {
  Finding finding{.category = Category::kConfig, .merge_key = fmt::format("{}/{}", result, start.driver_version)};
  const std::string release = start.driver_release.empty() ? "" : ' ' + start.driver_release;
  if (result == cuda_result::kStubLibrary) {
    finding.summary = "the libcuda.so that was loaded is the toolkit's stub, not a driver";
    finding.fix = "take the toolkit's `stubs` folder out of LD_LIBRARY_PATH";
  } else if (result == cuda_result::kDriverMismatch || result == cuda_result::kCompatUnsupported) {
    finding.summary = fmt::format("libcuda (CUDA {}) does not work with the running kernel driver{}",
                                  cuda_version(start.driver_version), release);
    finding.fix =
        "reboot if the driver was just updated; in a container, take /usr/local/cuda/compat out of the library path";
  } else if (start.driver_version == 0) {
    finding.summary = "there is no NVIDIA driver here: libcuda.so.1 could not be loaded";
    finding.fix = "run on a machine with a GPU and its driver; start a container with --gpus all";
  } else {
    const auto needed = first_toolkit_with(&Toolkit::version, result == cuda_result::kCallNeedsNewerDriver
                                                                  ? start.runtime_version
                                                                  : start.runtime_version / 1000 * 1000);
    finding.summary = fmt::format(
        "the driver{} serves CUDA up to {}, but the program needs {}", release, cuda_version(start.driver_version),
        start.runtime_version != 0 ? "CUDA " + cuda_version(start.runtime_version) : "a newer one");
    finding.fix =
        fmt::format("update the driver{}, or install a build of the program for CUDA {}",
                    needed && start.runtime_version != 0 ? fmt::format(" to {} or later", needed->driver_branch) : "",
                    cuda_version(start.driver_version));
  }
  const auto version = [](int number) { return number != 0 ? Fact::Value(cuda_version(number)) : Fact::Value(); };
  finding.data = {{"driver_cuda_version", version(start.driver_version)},
                  {"runtime_version", version(start.runtime_version)},
                  {"result", result}};
  return finding;
}

Findings check(const Analysis& analysis) {
  Findings found;
  for (const auto& process : analysis.job.processes) {
    const Incident* incident = own_incident(*process);
    const bool call_says_so = incident != nullptr && incident->call != nullptr && !incident->call->is_nccl() &&
                              cuda_result::is_about_driver_version(incident->call->result);
    const bool never_started = !process->started && process->failed_start &&
                               cuda_result::is_about_driver_version(process->failed_start->result);
    if ((!call_says_so && !never_started) || process->start() == nullptr) continue;
    const CudaStart& start = process->failed_start ? *process->failed_start : *process->start();
    Finding finding = describe_problem(start, call_says_so ? incident->call->result : start.result);
    if (call_says_so) finding.evidence.push_back(outcome_of(*process, *incident->call));
    if (call_says_so ||
        (incident != nullptr && (incident->exception == nullptr || incident->means(Meaning::kAboutCuda)))) {
      if (incident->call == nullptr && incident->exception == nullptr) finding.place = {process.get(), start.site};
      found.push_back(about({*process, *incident}, finding));
      continue;
    }
    // Looking for a GPU on a machine that has none is what portable programs do.
    finding.severity = start.driver_version == 0 && start.result == cuda_result::kInsufficientDriver
                           ? Severity::kNote
                           : Severity::kWarning;
    finding.summary += "; the job went on without a GPU";
    finding.culprits = {{process.get()}};
    finding.place = {process.get(), start.site};
    found.push_back(finding);
  }
  return found;
}

}  // namespace

extern const Rule kRule{
    .name = "driver-too-old",
    .meaning =
        "CUDA could not start, because the driver is older than the program's runtime, is missing, is a stub, or does "
        "not match the kernel module. Many programs then fall back to the CPU without a word; that is a warning, or a "
        "note if the machine has no driver at all.",
    .example = "PyTorch for CUDA 13 on driver 550: torch.cuda.is_available() is False.",
    .fix =
        "Update the driver (525 for CUDA 12, 580 for CUDA 13), or install a build for the CUDA version that it serves.",
    .data = "driver_cuda_version, runtime_version, result",
    .depth = Depth::kSetUp,
    .may_be_the_machines = true,
    .check = check};

}  // namespace gputrace::rules::driver_too_old
