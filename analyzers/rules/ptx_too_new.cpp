#include "analyzers/knowledge/toolkits.hpp"
#include "analyzers/rules/rule.hpp"

namespace gputrace::rules::ptx_too_new {
namespace {

Findings check(const Analysis& analysis) {
  Findings found;
  for (const Failing& failing : analysis.own_incidents()) {
    const auto& [process, incident] = failing;
    if (!incident.call_returned(cuda_result::kUnsupportedPtx)) continue;
    const Call& call = *incident.call;
    const Module& code = process.module_of(call);
    const Device* device = process.device(call.device);
    const int sm = device != nullptr ? device->sm : 0;
    const Code* ptx = code.best_for(sm);
    const int version = ptx != nullptr ? ptx->ptx_version : 0;
    const int driver = process.start() != nullptr ? process.start()->driver_version : 0;
    const auto needed = version != 0 ? first_toolkit_with(&Toolkit::ptx_version, version) : std::nullopt;
    Finding finding{.category = Category::kConfig, .merge_key = code.owner};
    finding.summary = fmt::format(
        "the driver serves CUDA {} and cannot compile the newer PTX{} in {}", cuda_version(driver),
        needed ? fmt::format(" {}.{} (CUDA {})", version / 10, version % 10, cuda_version(needed->version)) : "",
        code.owner_name());
    finding.evidence = {fmt::format("there is no machine code for {}, which is sm_{}, only {}",
                                    gpu_name(process, call.device), sm, code_list(code.codes)),
                        outcome_of(process, call)};
    finding.fix = fmt::format(
        "update the driver{0}, or rebuild with -gencode arch=compute_{1},code=sm_{1} so that no PTX is needed, or "
        "build with CUDA {2}",
        needed ? fmt::format(" to {} or later", needed->driver_branch) : "", sm, cuda_version(driver));
    finding.data = {
        {"library", code.owner},
        {"ptx_version", version != 0 ? Fact::Value(fmt::format("{}.{}", version / 10, version % 10)) : Fact::Value()},
        {"driver_cuda_version", cuda_version(driver)}};
    found.push_back(about(failing, finding, call.device));
  }
  return found;
}

}  // namespace

extern const Rule kRule{
    .name = "ptx-too-new",
    .meaning =
        "The GPU needs PTX compiled for it, and the PTX comes from a newer toolkit than the driver knows. Within a "
        "major release a driver runs newer machine code, but never newer PTX.",
    .example = "An extension built with CUDA 12.9 for compute_80 only, on an H100 with driver 550 (CUDA 12.4).",
    .fix = "Update the driver, or build machine code for the GPU.",
    .data = "library, ptx_version, driver_cuda_version",
    .depth = Depth::kSetUp,
    .may_be_the_machines = true,
    .check = check};

}  // namespace gputrace::rules::ptx_too_new
