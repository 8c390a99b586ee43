#include <algorithm>

#include "analyzers/describe/missing_code.hpp"
#include "analyzers/knowledge/installed_code.hpp"
#include "analyzers/rules/rule.hpp"

namespace gputrace::rules::no_kernel_image {
namespace {

Findings check(const Analysis& analysis) {
  Findings found;
  for (const Failing& failing : analysis.own_incidents()) {
    const auto& [process, incident] = failing;
    if (incident.call == nullptr || incident.call->is_nccl()) continue;
    const Call& call = *incident.call;
    const Module& code = process.module_of(call);
    const Device* device = process.device(call.device);
    if (device == nullptr) continue;
    const Code* usable = code.best_for(device->sm);
    const bool cannot_compile = call.result == cuda_result::kNoJitCompiler || call.result == cuda_result::kJitDisabled;
    // These errors have other causes too, so they count only if the binary really has no usable code for the GPU.
    const bool may_mean_it = call.result == cuda_result::kInvalidDeviceFunction ||
                             call.result == cuda_result::kNotFound || call.result == cuda_result::kInvalidPtx ||
                             call.result == cuda_result::kInvalidImage;
    if (call.result != cuda_result::kNoKernelImage && !cannot_compile &&
        !(may_mean_it && !code.codes.empty() && usable == nullptr))
      continue;

    const MissingCode missing{code.owner, std::string(code.owner_name()), is_installed(code.owner), code.codes,
                              device->sm};
    Finding finding{.category = Category::kConfig,
                    .fix = missing.remedy(),
                    .merge_key = fmt::format("{}{}", code.owner, device->sm)};
    finding.summary = fmt::format("{} has no code for {}, {}, which is sm_{}{}", code.owner_name(),
                                  gpu_name(process, call.device), device->name, device->sm, missing.reason());
    if (!code.owner.empty()) finding.evidence.push_back(fmt::format("{} holds {}", code.owner, code_list(code.codes)));
    finding.evidence.push_back(outcome_of(process, call));
    if (cannot_compile)
      finding.evidence.emplace_back(
          "its PTX would do, but compiling PTX is disabled (CUDA_DISABLE_PTX_JIT) or the driver's compiler library is "
          "missing");
    if (device->integrated)
      finding.evidence.emplace_back(
          "code built for desktop GPUs is not supported on Tegra; use a build made for this board");
    if (process.succeeded()) finding.evidence.emplace_back("the program went on, but the kernel never ran");
    finding.data = {{"library", code.owner},
                    {"kernel", kernel_name(process, call.as<Call::Launch>().kernel)},
                    {"gpu", fmt::format("sm_{}", device->sm)}};
    std::ranges::copy(missing.facts(), std::back_inserter(finding.data));
    found.push_back(about(failing, finding, call.device));
  }
  return found;
}

}  // namespace

extern const Rule kRule{
    .name = "no-kernel-image",
    .meaning =
        "A kernel's library holds neither machine code for this GPU nor PTX that can be compiled for it. Machine code "
        "runs only on GPUs of the same major version and an equal or higher minor one.",
    .example = "A PyTorch build for sm_75 to sm_120 on a GeForce GTX TITAN, which is sm_35.",
    .fix = "Install a build that covers the GPU, or rebuild with the flag that the finding gives.",
    .data = "library, kernel, gpu, architectures, direction",
    .depth = Depth::kSetUp,
    .may_be_the_machines = true,
    .check = check};

}  // namespace gputrace::rules::no_kernel_image
