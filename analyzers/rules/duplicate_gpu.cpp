#include <algorithm>

#include "analyzers/describe/ranks.hpp"
#include "analyzers/rule.hpp"

namespace gputrace {
namespace {

// The first choice of this device before the communicator was made.
const Event* selection_of(const Member& member) {
  const Event* selection = nullptr;
  for (const Event* call : member.process->trace.calls) {
    const bool chooses_it = call->kind == Kind::kSelectDevice && call->result == 0 &&
                            call->payload<wire::Ordinals>().ordinal == member.record.device;
    // Frameworks select the same device again and again; the first time is the program's own.
    if (chooses_it && call->begin < member.record.ticks && !call->has(wire::kInsideNccl) && selection == nullptr)
      selection = call;
  }
  return selection;
}

bool went_wrong(const Diagnosis& diagnosis, const Member& member) {
  const Process& process = *member.process;
  if (member.record.collectives != 0 && member.record.result == 0) return false;
  const bool nccl_failed =
      std::any_of(process.trace.collectives.begin(), process.trace.collectives.end(),
                  [&](const Event* call) { return call->failed() && call->begin >= member.record.ticks; });
  return member.record.result != 0 || nccl_failed ||
         (member.stuck_creating &&
          time_waited(diagnosis.job, process, process.trace.time_ns(member.record.ticks)) >= kLongWait);
}

void check_communicator(Diagnosis& diagnosis, const Communicator& communicator, std::set<const Process*>& reported) {
  if (std::none_of(communicator.members.begin(), communicator.members.end(),
                   [&](const Member* member) { return went_wrong(diagnosis, *member); }))
    return;
  std::map<std::pair<std::string_view, std::string_view>, Members> by_gpu;
  for (const Member* member : communicator.members) {
    const wire::Device* device = member->process->device(member->record.device);
    // NCCL itself can be told to allow it, or to take the processes for different hosts.
    const bool allowed = member->process->variable("NCCL_MULTI_RANK_GPU_ENABLE") == "1";
    if (device != nullptr && !allowed)
      by_gpu[{field_text(device->uuid), member->process->variable("NCCL_HOSTID").value_or("")}].push_back(member);
  }
  std::erase_if(by_gpu, [](const auto& entry) { return entry.second.size() < 2; });
  if (by_gpu.empty() || !reported.insert(by_gpu.begin()->second.front()->process).second) return;

  const Members& first = by_gpu.begin()->second;
  const Process& process = *first.back()->process;
  const wire::Device& device = *process.device(first.back()->record.device);
  const Event* selection = selection_of(*first.back());
  Finding finding{.category = Category::kCode,
                  .place = {&process, selection != nullptr ? selection->site : first.back()->record.site}};
  finding.summary = fmt::format("{} {} chose the same GPU, {} on {}", names_of(first),
                                first.size() == 2 ? "both" : "all", gpu_name(process, device.ordinal), process.host());
  finding.evidence = {
      fmt::format("NCCL needs a GPU of its own for each rank of {}", communicator_name(diagnosis, communicator))};
  if (by_gpu.size() > 1)
    finding.evidence.push_back(fmt::format("{} are shared in this way", counted(by_gpu.size(), "GPU")));
  finding.table = {{"rank", "host", "GPU", "chosen at"}};
  for (const auto& [gpu, members] : by_gpu) {
    for (const Member* member : members) {
      finding.culprits.push_back({member->process, member->record.device});
      if (finding.table.size() > 8) continue;
      const Event* own = selection_of(*member);
      finding.table.push_back(rank_cells({member}));
      finding.table.back().push_back(own != nullptr ? diagnosis.where(*member->process, own->site)
                                                    : "nowhere, so it is the default");
    }
  }
  const auto on_this_host =
      std::count_if(communicator.members.begin(), communicator.members.end(),
                    [&](const Member* member) { return member->process->host() == process.host(); });
  finding.fix =
      static_cast<size_t>(on_this_host) > std::max(process.physical.size(), process.devices.size())
          ? fmt::format("this host has {} for {} ranks; start fewer", counted(process.devices.size(), "GPU"),
                        on_this_host)
      : process.devices.size() == 1
          ? "give each rank another GPU in CUDA_VISIBLE_DEVICES, or show all of them to each and select by local rank"
          : "select the GPU by local rank before creating the communicator: "
            "torch.cuda.set_device(int(os.environ[\"LOCAL_RANK\"]))";
  finding.data = {{"gpu_uuid", field_text(device.uuid)}, {"ranks", ranks_of(processes_of(first))}};
  for (const Member* member : communicator.members) {
    const Incident* incident = diagnosis.open_incident(*member->process);
    if (incident != nullptr && incident->time_ns >= member->process->trace.time_ns(member->record.ticks))
      diagnosis.claim(*incident);
    diagnosis.account_for(*member->process);
  }
  diagnosis.report(finding);
}

void check(Diagnosis& diagnosis) {
  std::set<const Process*> reported;
  for (const Communicator& communicator : diagnosis.job.communicators)
    check_communicator(diagnosis, communicator, reported);
}

}  // namespace

extern const Rule kDuplicateGpu{
    .name = "duplicate-gpu",
    .meaning =
        "Two ranks of one communicator are on the same physical GPU, and the communicator failed or hung. Separate MIG "
        "instances are different GPUs, and sharing that works is not reported.",
    .example = "Every rank calls torch.cuda.set_device(0), or none selects a device at all.",
    .fix = "Select the GPU by local rank before the first collective.",
    .data = "gpu_uuid, ranks",
    .check = check};

}  // namespace gputrace
