#include <algorithm>

#include "analyzers/describe/toolkits.hpp"
#include "analyzers/model/code.hpp"
#include "analyzers/rule.hpp"

namespace gputrace {
namespace {

std::string remedy(const DeviceCode& code, int sm, bool too_old) {
  const std::string toolkit = last_major_for(sm) != 0
                                  ? fmt::format("CUDA {} or older", last_major_for(sm))
                                  : fmt::format("CUDA {} or newer", cuda_version(first_toolkit_for(sm)));
  const std::string flag = fmt::format("-gencode arch=compute_{0},code=sm_{0}", sm);
  const std::string list = fmt::format("TORCH_CUDA_ARCH_LIST=\"{}.{}\"", sm / 10, sm % 10);
  if (code.owner_name().starts_with("libtorch")) {
    return fmt::format(
        "install {} PyTorch build that includes sm_{} ({}; torch.cuda.get_arch_list() shows what a build includes), or "
        "build PyTorch from source with {}",
        too_old ? "an older" : "a newer", sm, toolkit, list);
  }
  if (is_installed(code.owner))
    return fmt::format("install {} build of this package ({}), or rebuild it with {}", too_old ? "an older" : "a newer",
                       toolkit, flag);
  return fmt::format("rebuild {} with {} ({}); for a PyTorch extension, set {}", code.owner_name(), flag, toolkit,
                     list);
}

void check(Diagnosis& diagnosis) {
  for (const OpenIncident& open : diagnosis.open_incidents()) {
    const auto& [process, incident] = open;
    if (incident.call == nullptr || incident.call->is_nccl()) continue;
    const Event& call = *incident.call;
    const DeviceCode code = code_of_call(process.trace, call);
    const wire::Device* device = process.device(call.device);
    if (device == nullptr) continue;
    const wire::Code* usable = code.best_for(device->sm);
    const bool cannot_compile = call.result == cuda_result::kNoJitCompiler || call.result == cuda_result::kJitDisabled;
    // These errors have other causes too, so for them the code itself must show it.
    const bool may_mean_it = call.result == cuda_result::kInvalidDeviceFunction ||
                             call.result == cuda_result::kNotFound || call.result == cuda_result::kInvalidPtx ||
                             call.result == cuda_result::kInvalidImage;
    if (call.result != cuda_result::kNoKernelImage && !cannot_compile &&
        !(may_mean_it && !code.codes.empty() && usable == nullptr))
      continue;

    const bool too_old =
        !code.codes.empty() &&
        std::all_of(code.codes.begin(), code.codes.end(), [&](const wire::Code& held) { return held.sm > device->sm; });
    const bool too_new =
        !code.codes.empty() &&
        std::all_of(code.codes.begin(), code.codes.end(), [&](const wire::Code& held) { return held.sm < device->sm; });
    Finding finding{.category = Category::kConfig,
                    .fix = remedy(code, device->sm, too_old),
                    .merge_key = fmt::format("{}{}", code.owner, device->sm)};
    finding.summary = fmt::format("{} has no code for {}, {}, which is sm_{}{}", code.owner_name(),
                                  gpu_name(process, call.device), field_text(device->name), device->sm,
                                  too_old   ? ": the GPU is too old for this build"
                                  : too_new ? ": the GPU is too new for this build"
                                            : "");
    if (!code.owner.empty()) finding.evidence.push_back(fmt::format("{} holds {}", code.owner, code_list(code.codes)));
    finding.evidence.push_back(fmt::format("{} returned {}", describe(process.trace, call), result_name(call)));
    if (cannot_compile)
      finding.evidence.emplace_back(
          "its PTX would do, but compiling PTX is disabled (CUDA_DISABLE_PTX_JIT) or the driver's compiler library is "
          "missing");
    if (device->integrated != 0)
      finding.evidence.emplace_back(
          "code built for desktop GPUs is not supported on Tegra; use a build made for this board");
    if (process.succeeded()) finding.evidence.emplace_back("the program went on, but the kernel never ran");
    std::vector<std::string> held;
    for (const wire::Code& one : code.codes) held.push_back(code_list({one}));
    finding.data = {{"library", code.owner},
                    {"kernel", kernel_name(process.trace, code.kernel)},
                    {"gpu", fmt::format("sm_{}", device->sm)},
                    {"architectures", held},
                    {"direction", too_old   ? Fact::Value("older")
                                  : too_new ? Fact::Value("newer")
                                            : Fact::Value()}};
    diagnosis.report(open, finding, call.device);
  }
}

}  // namespace

extern const Rule kNoKernelImage{
    .name = "no-kernel-image",
    .meaning =
        "A kernel's library holds neither machine code for this GPU nor PTX that can be compiled for it. Machine code "
        "runs only on GPUs of the same major version and an equal or higher minor one.",
    .example = "A PyTorch build for sm_75 to sm_120 on a GeForce GTX TITAN, which is sm_35.",
    .fix = "Install a build that covers the GPU, or rebuild with the flag that the finding gives.",
    .data = "library, kernel, gpu, architectures, direction",
    .check = check};

}  // namespace gputrace
