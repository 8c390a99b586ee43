#include "analyzers/describe/suspects.hpp"
#include "analyzers/model/stream_order.hpp"
#include "analyzers/rule.hpp"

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
  for (const Failure& record : process.trace.failures) {
    if (record.head.kind == wire::FailureKind::kDriverLog &&
        mentions(record.message, {"fallen off the bus", "gpu is lost", "uncorrectable"}))
      return "was reported as failed by the driver";
  }
  return "";
}

void check(Diagnosis& diagnosis) {
  for (const OpenIncident& open : diagnosis.open_incidents()) {
    const auto& [process, incident] = open;
    const std::string_view problem = hardware_problem(process, incident);
    if (problem.empty()) continue;
    const Event& call = *incident.call;
    const int ordinal = device_concerned(call);
    const wire::Device* device = process.device(ordinal);
    const std::string_view uuid = device != nullptr ? field_text(device->uuid) : "";
    Finding finding{.category = Category::kHardware, .merge_key = fmt::format("{}{}", process.host(), uuid)};
    finding.summary = fmt::format("{} on {} {}", gpu_name(process, ordinal), process.host(), problem);
    finding.evidence = {fmt::format("{} returned {}; this line only happened to notice", describe(process.trace, call),
                                    result_name(call))};
    if (device != nullptr)
      finding.evidence.push_back(fmt::format("the GPU is {}, at PCI address {}", uuid, field_text(device->pci_bus_id)));
    add_driver_log(process, incident.time_ns, finding);
    finding.fix = fmt::format(
        "this is not the job's fault: drain {}, look for Xid lines in `dmesg` and at `nvidia-smi -q -d ECC`, and run "
        "the job elsewhere",
        process.host());
    finding.data = {{"host", process.host()}, {"gpu_uuid", uuid}, {"result", call.result}};
    diagnosis.report(open, finding, ordinal);
  }
}

}  // namespace

extern const Rule kGpuFault{.name = "gpu-fault",
                            .meaning =
                                "A GPU failed: an uncorrectable ECC or NVLink error, or a GPU that the driver lost. "
                                "The category is `hardware`.",
                            .example = "cudaErrorECCUncorrectable on one rank, then timeouts on all others.",
                            .fix = "Drain the node and have the GPU checked.",
                            .data = "host, gpu_uuid, result",
                            .check = check};

}  // namespace gputrace
