#include <algorithm>

#include "analyzers/rules/rule.hpp"

namespace gputrace::rules::duplicate_gpu {
namespace {

// Frameworks select the same device again and again; the first time is the program's own.
const Call* selection_of(const Member& member) {
  const auto found = std::ranges::find_if(member.process->calls, [&](const Call& call) {
    const bool chooses_it =
        call.kind == CallKind::kSelectDevice && call.succeeded() && call.as<Call::Ordinals>().ordinal == member.device;
    return chooses_it && call.begin_ns < member.began_ns && !call.inside_nccl;
  });
  return found != member.process->calls.end() ? &*found : nullptr;
}

bool went_wrong(const Member& member) {
  if (member.collective_count != 0 && member.error == 0) return false;
  return member.error != 0 || std::ranges::any_of(member.process->calls, [&](const Call& call) {
           return call.is_nccl() && call.failed() && call.begin_ns >= member.began_ns;
         });
}

// A creation that lacks some members waits for them whatever the GPUs are, so only a stall with all members counts.
bool hangs_in_creation(const Analysis& analysis, const Communicator& communicator) {
  return std::ranges::any_of(analysis.waits.stalls(), [&](const Stall& stall) {
    return stall.gathering != nullptr && stall.gathering->kind == Gathering::Kind::kCreation &&
           stall.gathering->communicator == &communicator;
  });
}

// Before 2.30, NCCL tells GPUs apart by their PCI address, which the MIG instances of one GPU share.
std::string_view identity_of(const Process& process, const Device& device) {
  const bool is_blind_to_mig = std::ranges::any_of(process.stacks.libraries, [](const auto& entry) {
    return base_name(entry.second.path).starts_with("libnccl") && entry.second.version != 0 &&
           entry.second.version < 23000;
  });
  return device.partition && is_blind_to_mig ? device.pci_bus_id : device.uuid;
}

void check_communicator(const Analysis& analysis, const Communicator& communicator, std::set<const Process*>& reported,
                        Findings& found) {
  if (std::ranges::none_of(communicator.members, [](const Member* member) { return went_wrong(*member); }) &&
      !hangs_in_creation(analysis, communicator))
    return;
  std::map<std::tuple<std::string_view, std::string_view, std::string_view>, Members> by_gpu;
  for (const Member* member : communicator.members) {
    const Device* device = member->process->device(member->device);
    // NCCL_MULTI_RANK_GPU_ENABLE allows ranks to share a GPU, and NCCL_HOSTID can make them count as different hosts.
    const bool allowed = member->process->variable("NCCL_MULTI_RANK_GPU_ENABLE") == "1";
    if (device != nullptr && !allowed)
      by_gpu[{identity_of(*member->process, *device), device->partition ? std::string_view(member->process->host) : "",
              member->process->variable("NCCL_HOSTID").value_or("")}]
          .push_back(member);
  }
  std::erase_if(by_gpu, [](const auto& entry) { return entry.second.size() < 2; });
  if (by_gpu.empty() || !reported.insert(by_gpu.begin()->second.front()->process).second) return;

  const Members& first = by_gpu.begin()->second;
  const Process& process = *first.back()->process;
  const Device& device = *process.device(first.back()->device);
  const Call* selection = selection_of(*first.back());
  Finding finding{.category = Category::kCode,
                  .place = {&process, selection != nullptr ? selection->site : first.back()->site}};
  finding.summary = fmt::format("{} {} chose the same GPU, {} on {}", names_of(first),
                                first.size() == 2 ? "both" : "all", gpu_name(process, device.ordinal), process.host);
  finding.evidence = {fmt::format("NCCL needs a GPU of its own for each rank of {}",
                                  communicator_name(analysis.locator, communicator))};
  if (by_gpu.size() > 1)
    finding.evidence.push_back(fmt::format("{} are shared in this way", counted(by_gpu.size(), "GPU")));
  finding.table = {{"rank", "host", "GPU", "chosen at"}};
  for (const auto& [gpu, members] : by_gpu) {
    for (const Member* member : members) {
      finding.culprits.push_back({member->process, member->device});
      if (finding.table.size() > 8) continue;
      const Call* own = selection_of(*member);
      finding.table.push_back(rank_cells({member}));
      finding.table.back().push_back(own != nullptr ? analysis.where(*member->process, own->site)
                                                    : "nowhere, so it is the default");
    }
  }
  const auto on_this_host = std::count_if(communicator.members.begin(), communicator.members.end(),
                                          [&](const Member* member) { return member->process->host == process.host; });
  finding.fix =
      static_cast<size_t>(on_this_host) > std::max(process.physical.size(), process.devices.size())
          ? fmt::format("this host has {} for {} ranks; start fewer", counted(process.devices.size(), "GPU"),
                        on_this_host)
      : process.devices.size() == 1
          ? "give each rank another GPU in CUDA_VISIBLE_DEVICES, or show all of them to each and select by local rank"
          : "select the GPU by local rank before creating the communicator: "
            "torch.cuda.set_device(int(os.environ[\"LOCAL_RANK\"]))";
  finding.data = {{"gpu_uuid", device.uuid}, {"ranks", ranks_of(processes_of(first))}};
  if (device.partition && first.front()->process->device(first.front()->device)->uuid != device.uuid) {
    finding.category = Category::kConfig;
    finding.summary = fmt::format("{} are on MIG instances of one GPU on {}, which this NCCL takes for the same GPU",
                                  names_of(first), process.host);
    finding.fix = "use NCCL 2.30 or later, or give each rank an instance of another GPU";
  }
  finding.explains = everything_on(communicator);
  found.push_back(finding);
}

Findings check(const Analysis& analysis) {
  Findings found;
  std::set<const Process*> reported;
  for (const Communicator& communicator : analysis.job.communicators)
    check_communicator(analysis, communicator, reported, found);
  return found;
}

}  // namespace

extern const Rule kRule{
    .name = "duplicate-gpu",
    .meaning =
        "Two ranks of one communicator are on the same physical GPU, and the communicator failed or hung. Separate MIG "
        "instances are different GPUs from NCCL 2.30 on. Sharing that works is not reported.",
    .example = "Every rank calls torch.cuda.set_device(0), or none selects a device at all.",
    .fix = "Select the GPU by local rank before the first collective.",
    .data = "gpu_uuid, ranks",
    .depth = Depth::kMisuse,
    .check = check};

}  // namespace gputrace::rules::duplicate_gpu
