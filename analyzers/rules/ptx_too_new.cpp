#include "analyzers/describe/toolkits.hpp"
#include "analyzers/model/code.hpp"
#include "analyzers/rule.hpp"

namespace gputrace {
namespace {

void check(Diagnosis& diagnosis) {
  for (const OpenIncident& open : diagnosis.open_incidents()) {
    const auto& [process, incident] = open;
    if (!incident.call_returned(cuda_result::kUnsupportedPtx)) continue;
    const Event& call = *incident.call;
    const DeviceCode code = code_of_call(process.trace, call);
    const wire::Device* device = process.device(call.device);
    const int sm = device != nullptr ? device->sm : 0;
    const wire::Code* ptx = code.best_for(sm);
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
                        fmt::format("{} returned {}", describe(process.trace, call), result_name(call))};
    finding.fix = fmt::format(
        "update the driver{0}, or rebuild with -gencode arch=compute_{1},code=sm_{1} so that no PTX is needed, or "
        "build with CUDA {2}",
        needed ? fmt::format(" to {} or later", needed->driver_branch) : "", sm, cuda_version(driver));
    finding.data = {
        {"library", code.owner},
        {"ptx_version", version != 0 ? Fact::Value(fmt::format("{}.{}", version / 10, version % 10)) : Fact::Value()},
        {"driver_cuda_version", cuda_version(driver)}};
    diagnosis.report(open, finding, call.device);
  }
}

}  // namespace

extern const Rule kPtxTooNew{
    .name = "ptx-too-new",
    .meaning =
        "The GPU needs PTX compiled for it, and the PTX comes from a newer toolkit than the driver knows. Within a "
        "major release a driver runs newer machine code, but never newer PTX.",
    .example = "An extension built with CUDA 12.9 for compute_80 only, on an H100 with driver 550 (CUDA 12.4).",
    .fix = "Update the driver, or build machine code for the GPU.",
    .data = "library, ptx_version, driver_cuda_version",
    .check = check};

}  // namespace gputrace
