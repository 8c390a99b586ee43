#include <algorithm>

#include "analyzers/rules/rule.hpp"
#include "analyzers/rules/wrong_device_tensors.hpp"

namespace gputrace::rules::wrong_device_operand {
namespace {

std::string place_name(const Process& process, const Operand& operand) {
  return operand.kind == Memory::kPageable ? "the CPU" : gpu_name(process, operand.device);
}

// The illegal access that came to light while this work was still unfinished.
const Incident* fault_after(const Process& process, const Call& work) {
  const Incident* incident = own_incident(process);
  const bool follows = incident != nullptr && incident->call_returned(cuda_result::kIllegalAddress) &&
                       incident->call->latest_ns() >= work.begin_ns;
  return follows && !work.finished ? incident : nullptr;
}

void add_allocation_place(const Analysis& analysis, const Process& process, const Operand& operand, Finding& finding) {
  for (const Allocation& allocation : process.allocations) {
    // A framework's allocator reuses blocks that an unrelated line first asked for, so name only native call sites.
    if (operand.address - allocation.address < allocation.size && allocation.site.python == 0) {
      finding.evidence.push_back(
          fmt::format("that memory was allocated at {}", analysis.where(process, allocation.site)));
    }
  }
}

Finding at_work(const Analysis& analysis, const Process& process, const Call& work, const Incident* incident,
                int device, Finding finding) {
  finding.place = {&process, work.site};
  finding.culprits = {{&process, device}};
  finding.merge_key = "";
  if (incident == nullptr) return finding;
  if (incident->call != &work) {
    finding.evidence.push_back(fmt::format("the fault came to light later, at {}: {}",
                                           analysis.where(process, incident->site()), result_name(*incident->call)));
  }
  return about({process, *incident}, finding);
}

// The unused bytes of a kernel's parameters can hold stale addresses, so an address alone is not enough to accuse.
void check_launch(const Analysis& analysis, const Process& process, const Call& launch, bool pointers_only,
                  std::set<uint32_t>& accused, Findings& found) {
  const Call::Launch& details = launch.as<Call::Launch>();
  const std::vector<Operand>& operands = details.operands;
  if (operands.empty() || accused.contains(details.kernel) || launch.inside_nccl) return;
  const Kernel& kernel = process.kernel(details.kernel);
  const std::vector<std::string> types = parameter_types(kernel.name);
  const int device = launch.work_device;
  const Incident* fault = fault_after(process, launch);
  const bool reads_host_memory = process.device(device) == nullptr || process.device(device)->reads_pageable;

  const auto is_pointer = [&](const Operand& operand) {
    if (operand.parameter < types.size())
      return operand.is_whole_parameter &&
             contains(slice(types[operand.parameter], types[operand.parameter].rfind('>') + 1), "*");
    // A kernel with a C name has no parameter types. In a non-PIE program, heap addresses are small enough to be
    // mistaken for sizes, so only large values count as host pointers.
    constexpr uint64_t kBeyondSizes = uint64_t{1} << 40;
    return operand.is_whole_parameter && (operand.kind != Memory::kPageable || operand.address >= kBeyondSizes);
  };
  // A host address that the kernel never follows does no harm, and integers can look like one.
  const auto counts = [&](const Operand& operand) {
    return operand.out_of_reach() &&
           (operand.kind != Memory::kPageable || (fault != nullptr && !reads_host_memory && is_pointer(operand)));
  };
  auto guilty = std::find_if(operands.begin(), operands.end(),
                             [&](const Operand& operand) { return counts(operand) && is_pointer(operand); });
  const bool by_pointer = guilty != operands.end();
  const bool all_elsewhere = std::all_of(operands.begin(), operands.end(), counts);
  if (!by_pointer) {
    const bool too_small_for_leftovers = !kernel.name.empty() && kernel.parameter_bytes <= 32;
    if (pointers_only || !all_elsewhere || (fault == nullptr && operands.size() < 2 && !too_small_for_leftovers))
      return;
    guilty = operands.begin();
  }
  accused.insert(details.kernel);

  const std::string name = kernel_name(process, details.kernel);
  const std::string type = by_pointer && guilty->parameter < types.size()
                               ? fmt::format(" ({})", first_line(types[guilty->parameter], 40))
                               : "";
  const bool on_host = guilty->kind == Memory::kPageable;
  Finding finding{.confidence = proven_if(fault != nullptr || (by_pointer && !types.empty()))};
  finding.summary = fmt::format("{} runs on {}, but its argument {}{} {} memory on {}", name, gpu_name(process, device),
                                guilty->parameter + 1, type, by_pointer ? "points to" : "holds a pointer to",
                                place_name(process, *guilty));
  if (!on_host)
    finding.evidence.push_back(fmt::format("cuda:{} has no peer access to cuda:{}", device, guilty->device));
  add_allocation_place(analysis, process, *guilty, finding);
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
  found.push_back(at_work(analysis, process, launch, fault, device, finding));
}

void check_collective(const Analysis& analysis, const Process& process, const Call& call, Findings& found) {
  const Call::OnCommunicator& collective = call.as<Call::OnCommunicator>();
  const Member* member = process.member(collective.member);
  const Device* device = member != nullptr ? process.device(member->device) : nullptr;
  for (const Operand& buffer : collective.buffers) {
    if (device == nullptr || !buffer.out_of_reach() || (buffer.kind == Memory::kPageable && device->reads_pageable))
      continue;
    const Incident* incident = own_incident(process);
    if (incident != nullptr && incident->call != &call) incident = fault_after(process, call);
    Finding finding{
        .summary = fmt::format("the {} buffer of {} is on {}, but the communicator is on {}",
                               &buffer == &collective.buffers.front() ? "send" : "receive", describe(process, call),
                               place_name(process, buffer), gpu_name(process, device->ordinal)),
        .fix = fmt::format("give NCCL buffers on the communicator's GPU, cuda:{}; select it before allocating",
                           device->ordinal)};
    add_allocation_place(analysis, process, buffer, finding);
    finding.data = {
        {"device", fmt::format("cuda:{}", device->ordinal)},
        {"operand_device", buffer.kind == Memory::kPageable ? "cpu" : fmt::format("cuda:{}", buffer.device)}};
    return found.push_back(at_work(analysis, process, call, incident, device->ordinal, finding));
  }
}

void check_copy(const Failing& failing, Findings& found) {
  const Call& call = *failing.incident.call;
  const Call::Copy& copy = call.as<Call::Copy>();
  const auto direction = static_cast<int>(copy.direction);
  for (const bool is_source : {true, false}) {
    const Memory side = is_source ? copy.source : copy.destination;
    const bool must_be_on_gpu = call.kind == CallKind::kFill ||
                                (copy.direction < Direction::kInferred && (direction & (is_source ? 2 : 1)) != 0);
    if (!must_be_on_gpu || side != Memory::kPageable) continue;
    return found.push_back(
        about(failing,
              {.summary = fmt::format("the {} of {} is in CPU memory, but the call says that it is on the GPU",
                                      is_source ? "source" : "destination", describe(failing.process, call)),
               .evidence = {fmt::format("it returned {}", result_name(call))},
               .fix = "check the order of the pointers (the destination comes first) and the direction, or pass "
                      "cudaMemcpyDefault",
               .data = {{"device", fmt::format("cuda:{}", call.device)}, {"operand_device", "cpu"}}},
              call.device));
  }
}

Findings check(const Analysis& analysis) {
  Findings found;
  for (const auto& process : analysis.job.processes) {
    std::set<uint32_t> accused;
    for (const bool pointers_only : {true, false}) {
      // Once a pointer is known to be wrong, weaker signs add nothing.
      for (const Call& call : process->calls) {
        if (call.kind == CallKind::kLaunch && (pointers_only ? accused.size() < 4 : accused.empty()))
          check_launch(analysis, *process, call, pointers_only, accused, found);
      }
    }
    for (const Call& call : process->calls) {
      if (call.kind == CallKind::kCollective) check_collective(analysis, *process, call, found);
    }
  }
  for (const Failing& failing : analysis.own_incidents()) {
    const Call* call = failing.incident.call;
    if (call != nullptr && (call->kind == CallKind::kCopy || call->kind == CallKind::kFill) &&
        call->result == cuda_result::kInvalidValue)
      check_copy(failing, found);
    else if (call == nullptr)
      check_framework_operands(analysis, failing, found);
  }
  return found;
}

}  // namespace

extern const Rule kRule{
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
    .depth = Depth::kMisuse,
    .check = check};

}  // namespace gputrace::rules::wrong_device_operand
