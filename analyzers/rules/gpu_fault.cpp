#include "analyzers/rules/rule.hpp"
#include "analyzers/rules/shared/suspects.hpp"

namespace gputrace {
namespace {

std::string_view hardware_problem(const Process& process, const Incident& incident) {
  if (incident.call == nullptr || incident.call->is_nccl()) return "";
  const int32_t result = incident.call->result;
  if (result == cuda_result::kUncorrectableEcc) return "had an uncorrectable memory (ECC) error";
  if (result == cuda_result::kUncorrectableNvlink) return "had an uncorrectable NVLink error";
  if (result == cuda_result::kContained) return "had a hardware error that the driver contained";
  if (result == cuda_result::kSystemNotReady) return "is not ready: the fabric manager is not running";
  // Kernels that misbehave cause Xids too, so for other errors the driver must say that it lost the GPU.
  for (const Exception& record : process.exceptions) {
    if (record.means(Meaning::kGpuLost)) return "was reported as failed by the driver";
  }
  return "";
}

Findings check(const Analysis& analysis) {
  Findings found;
  for (const Failing& failing : analysis.own_incidents()) {
    const auto& [process, incident] = failing;
    const std::string_view problem = hardware_problem(process, incident);
    if (problem.empty()) continue;
    const Call& call = *incident.call;
    const int ordinal = call.work_device;
    const Device* device = process.device(ordinal);
    const std::string uuid = device != nullptr ? device->uuid : "";
    Finding finding{.category = Category::kHardware, .merge_key = fmt::format("{}{}", process.host, uuid)};
    finding.summary = fmt::format("{} on {} {}", gpu_name(process, ordinal), process.host, problem);
    finding.evidence = {
        fmt::format("{} returned {}; that call only happened to notice", describe(process, call), result_name(call))};
    if (device != nullptr)
      finding.evidence.push_back(fmt::format("the GPU is {}, at PCI address {}", uuid, device->pci_bus_id));
    add_driver_log(process, incident.time_ns, finding);
    finding.fix = fmt::format(
        "this is not the job's fault: drain {}, look for Xid lines in `dmesg` and at `nvidia-smi -q -d ECC`, and run "
        "the job elsewhere",
        process.host);
    finding.data = {{"host", process.host}, {"gpu_uuid", uuid}, {"result", call.result}};
    found.push_back(about(failing, finding, ordinal));
  }
  return found;
}

}  // namespace

extern const Rule kGpuFault{.name = "gpu-fault",
                            .meaning =
                                "A GPU failed: an uncorrectable ECC or NVLink error, or a GPU that the driver lost. "
                                "The category is `hardware`.",
                            .example = "cudaErrorECCUncorrectable on one rank, then timeouts on all others.",
                            .fix = "Drain the node and have the GPU checked.",
                            .data = "host, gpu_uuid, result",
                            .depth = Depth::kHardware,
                            .needs_history = false,
                            .check = check};

}  // namespace gputrace
