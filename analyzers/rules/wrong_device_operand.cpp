#include <algorithm>

#include "analyzers/model/stream_order.hpp"
#include "analyzers/rule.hpp"
#include "analyzers/rules/wrong_device_tensors.hpp"

namespace gputrace {
namespace {

bool out_of_reach(const wire::Operand& operand) {
  return operand.kind != wire::Memory::kUnknown && (operand.flags & wire::kReachable) == 0;
}

std::string place_name(const Process& process, const wire::Operand& operand) {
  return operand.kind == wire::Memory::kPageable ? "the CPU" : gpu_name(process, operand.device);
}

// The illegal access that came to light while this work was still unfinished.
const Incident* fault_after(const Diagnosis& diagnosis, const Process& process, const Event& work) {
  const Incident* incident = diagnosis.open_incident(process);
  const bool follows = incident != nullptr && incident->call_returned(cuda_result::kIllegalAddress) &&
                       std::max(incident->call->begin, incident->call->end) >= work.begin;
  return follows && !process.is_finished(work) ? incident : nullptr;
}

void add_allocation_place(const Diagnosis& diagnosis, const Process& process, const wire::Operand& operand,
                          Finding& finding) {
  for (const wire::Allocation& allocation : process.trace.allocations) {
    // A framework's allocator hands out pieces of blocks that some unrelated line first asked for.
    if (operand.address - allocation.address < allocation.size && allocation.site.python == 0) {
      finding.evidence.push_back(
          fmt::format("that memory was allocated at {}", diagnosis.where(process, allocation.site)));
    }
  }
}

void report_work(Diagnosis& diagnosis, const Process& process, const Event& work, const Incident* incident, int device,
                 Finding finding) {
  finding.place = {&process, work.site};
  finding.culprits = {{&process, device}};
  finding.merge_key = "";
  if (incident == nullptr) return diagnosis.report(finding);
  if (incident->call != &work) {
    finding.evidence.push_back(fmt::format("the fault came to light later, at {}: {}",
                                           diagnosis.where(process, incident->site()), result_name(*incident->call)));
  }
  diagnosis.report({process, *incident}, finding);
}

// Parameter blocks hold stale addresses in their unused bytes, so an accusation needs more than an address.
void check_launch(Diagnosis& diagnosis, const Process& process, const Event& launch, bool pointers_only,
                  std::set<wire::Id>& accused) {
  const std::span<const wire::Operand> operands = launch.operands();
  const wire::Launch& details = launch.payload<wire::Launch>();
  if (std::none_of(operands.begin(), operands.end(), out_of_reach) || accused.contains(details.kernel) ||
      launch.has(wire::kInsideNccl))
    return;
  const auto kernel = process.trace.find<wire::Kernel>(details.kernel);
  const std::vector<std::string> types = parameter_types(kernel ? kernel->tail : "");
  const int device = device_concerned(launch);
  const Incident* fault = fault_after(diagnosis, process, launch);
  const bool reads_host_memory = process.device(device) == nullptr || process.device(device)->pageable_access != 0;

  const auto is_pointer = [&](const wire::Operand& operand) {
    return (operand.flags & wire::kWholeParameter) != 0 &&
           (operand.parameter >= types.size() ||
            contains(slice(types[operand.parameter], types[operand.parameter].rfind('>') + 1), "*"));
  };
  // A host address that the kernel never follows does no harm, and integers can look like one.
  const auto counts = [&](const wire::Operand& operand) {
    return out_of_reach(operand) &&
           (operand.kind != wire::Memory::kPageable || (fault != nullptr && !reads_host_memory && is_pointer(operand)));
  };
  auto guilty = std::find_if(operands.begin(), operands.end(),
                             [&](const wire::Operand& operand) { return counts(operand) && is_pointer(operand); });
  const bool by_pointer = guilty != operands.end();
  const bool all_elsewhere = std::all_of(operands.begin(), operands.end(), counts);
  if (!by_pointer) {
    const bool too_small_for_leftovers = kernel && kernel->parameter_bytes <= 32;
    if (pointers_only || !all_elsewhere || (fault == nullptr && operands.size() < 2 && !too_small_for_leftovers))
      return;
    guilty = operands.begin();
  }
  accused.insert(details.kernel);

  const std::string name = kernel_name(process.trace, details.kernel);
  const std::string type = by_pointer && guilty->parameter < types.size()
                               ? fmt::format(" ({})", first_line(types[guilty->parameter], 40))
                               : "";
  const bool on_host = guilty->kind == wire::Memory::kPageable;
  Finding finding{.confidence = proven_if(fault != nullptr || (by_pointer && !types.empty()))};
  finding.summary = fmt::format("{} runs on {}, but its argument {}{} {} memory on {}", name, gpu_name(process, device),
                                guilty->parameter + 1, type, by_pointer ? "points to" : "holds a pointer to",
                                place_name(process, *guilty));
  if (!on_host)
    finding.evidence.push_back(fmt::format("cuda:{} has no peer access to cuda:{}", device, guilty->device));
  add_allocation_place(diagnosis, process, *guilty, finding);
  if (on_host) {
    finding.fix = "copy the data to the GPU and pass that pointer, or allocate it as pinned or managed memory";
  } else if (all_elsewhere) {
    finding.evidence.emplace_back("none of the kernel's operands is on the GPU that runs it");
    finding.fix = fmt::format(
        "make the operands' device current before the launch: cudaSetDevice({}), or in a PyTorch extension `const "
        "c10::cuda::CUDAGuard guard(tensor.device());`",
        guilty->device);
  } else {
    finding.fix = fmt::format("copy that operand to cuda:{} first, or enable peer access", device);
  }
  finding.data = {{"kernel", name},
                  {"argument", guilty->parameter + 1},
                  {"device", fmt::format("cuda:{}", device)},
                  {"operand_device", on_host ? "cpu" : fmt::format("cuda:{}", guilty->device)}};
  report_work(diagnosis, process, launch, fault, device, finding);
}

void check_collective(Diagnosis& diagnosis, const Process& process, const Event& call) {
  const wire::Collective& collective = call.payload<wire::Collective>();
  const auto communicator = process.trace.find<wire::Communicator>(collective.communicator);
  const wire::Device* device = communicator ? process.device(communicator->device) : nullptr;
  for (const wire::Operand* buffer : {&collective.input, &collective.output}) {
    if (device == nullptr || !out_of_reach(*buffer) ||
        (buffer->kind == wire::Memory::kPageable && device->pageable_access != 0))
      continue;
    const Incident* incident = diagnosis.open_incident(process);
    if (incident != nullptr && incident->call != &call) incident = fault_after(diagnosis, process, call);
    Finding finding{
        .summary = fmt::format("the {} buffer of {} is on {}, but the communicator is on {}",
                               buffer == &collective.input ? "send" : "receive", describe(process.trace, call),
                               place_name(process, *buffer), gpu_name(process, device->ordinal)),
        .fix = fmt::format("give NCCL buffers on the communicator's GPU, cuda:{}; select it before allocating",
                           device->ordinal)};
    add_allocation_place(diagnosis, process, *buffer, finding);
    finding.data = {
        {"device", fmt::format("cuda:{}", device->ordinal)},
        {"operand_device", buffer->kind == wire::Memory::kPageable ? "cpu" : fmt::format("cuda:{}", buffer->device)}};
    return report_work(diagnosis, process, call, incident, device->ordinal, finding);
  }
}

void check_copy(Diagnosis& diagnosis, const OpenIncident& open) {
  const Event& call = *open.incident.call;
  const wire::Copy& copy = call.payload<wire::Copy>();
  const auto direction = static_cast<int>(copy.direction);
  for (const bool is_source : {true, false}) {
    const wire::Operand& side = is_source ? copy.source : copy.destination;
    const bool must_be_on_gpu = call.kind == Kind::kFill ||
                                (copy.direction < wire::Direction::kInferred && (direction & (is_source ? 2 : 1)) != 0);
    if (!must_be_on_gpu || side.kind != wire::Memory::kPageable) continue;
    return diagnosis.report(
        open,
        {.summary = fmt::format("the {} of {} is in CPU memory, but the call says that it is on the GPU",
                                is_source ? "source" : "destination", describe(open.process.trace, call)),
         .evidence = {fmt::format("it returned {}", result_name(call))},
         .fix = "check the order of the pointers (the destination comes first) and the direction, or pass "
                "cudaMemcpyDefault",
         .data = {{"device", fmt::format("cuda:{}", call.device)}, {"operand_device", "cpu"}}},
        call.device);
  }
}

void check(Diagnosis& diagnosis) {
  for (const auto& process : diagnosis.job.processes) {
    std::set<wire::Id> accused;
    for (const bool pointers_only : {true, false}) {
      // Once a pointer is known to be wrong, weaker signs add nothing.
      for (const Event* call : process->trace.calls) {
        if (call->kind == Kind::kLaunch && (pointers_only ? accused.size() < 4 : accused.empty()))
          check_launch(diagnosis, *process, *call, pointers_only, accused);
      }
    }
    for (const Event* call : process->trace.collectives) {
      if (call->kind == Kind::kCollective) check_collective(diagnosis, *process, *call);
    }
  }
  for (const OpenIncident& open : diagnosis.open_incidents()) {
    const Event* call = open.incident.call;
    if (call != nullptr && (call->kind == Kind::kCopy || call->kind == Kind::kFill) &&
        call->result == cuda_result::kInvalidValue)
      check_copy(diagnosis, open);
    else if (call == nullptr)
      check_framework_operands(diagnosis, open);
  }
}

}  // namespace

extern const Rule kWrongDeviceOperand{
    .name = "wrong-device-operand",
    .meaning =
        "An operand is not where the work runs: a tensor on the CPU or another GPU, a kernel argument or NCCL buffer "
        "on a GPU without peer access, or a copy whose direction is wrong. Peer, IPC, managed and pinned memory are "
        "legal. An address inside a struct counts only if none of the kernel's operands is within reach, since structs "
        "hold stale bytes.",
    .example = "An extension launches its kernel on cuda:0, the current device, with tensors on cuda:1.",
    .fix = "Move the operand, or make its device current before the launch.",
    .data =
        "device, operand_device; for a kernel, kernel and argument (from 1); for a framework's refusal, operand and "
        "tensors",
    .check = check};

}  // namespace gputrace
