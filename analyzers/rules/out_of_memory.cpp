#include <algorithm>

#include "analyzers/rules/rule.hpp"
#include "analyzers/rules/shared/memory.hpp"

namespace gputrace {
namespace {

// Frameworks reserve large blocks and hand out pieces, so only a native program's call sites own their memory.
void add_largest_holder(const Analysis& analysis, const Process& process, int ordinal, Finding& finding) {
  std::map<uint32_t, std::pair<uint64_t, int>> by_site;
  for (const Allocation& allocation : process.allocations) {
    if (allocation.device != ordinal || !is_owned_device_memory(allocation.kind)) continue;
    if (allocation.site.python != 0) return;
    by_site[allocation.site.native].first += allocation.size;
    ++by_site[allocation.site.native].second;
  }
  const auto largest = std::max_element(by_site.begin(), by_site.end(),
                                        [](const auto& a, const auto& b) { return a.second < b.second; });
  if (largest == by_site.end()) return;
  finding.evidence.push_back(fmt::format("the largest share, {} in {}, was allocated at {}",
                                         byte_size(largest->second.first), counted(largest->second.second, "block"),
                                         analysis.where(process, {largest->first, 0})));
}

Findings check(const Analysis& analysis) {
  Findings found;
  for (const Failing& failing : analysis.own_incidents()) {
    const Process& process = failing.process;
    const auto shortage = memory_shortage(analysis.job, failing);
    if (!shortage) continue;
    Finding finding{.category = shortage->others_matter() ? Category::kConfig : Category::kCode,
                    .data = shortage->facts(process)};
    finding.summary = fmt::format("{} ran out of memory: {}", gpu_name(process, shortage->ordinal), shortage->shares());
    if (shortage->requested != 0)
      finding.evidence.push_back(fmt::format("the request that failed was for {}", byte_size(shortage->requested)));
    const bool is_nccls = failing.incident.nccl_cause == Meaning::kNcclOutOfGpuMemory ||
                          (failing.incident.call != nullptr && failing.incident.call->inside_nccl);
    if (is_nccls)
      finding.evidence.emplace_back("it was NCCL that asked, and it cannot use what a framework keeps in its cache");
    else if (failing.incident.call == nullptr)
      finding.evidence.push_back(
          fmt::format("the framework refused it without asking CUDA: {}", first_line(failing.incident.message(), 120)));
    if (!shortage->holders.empty()) finding.evidence.push_back(join(shortage->holders, "; ", 4));
    if (const Device* device = process.device(shortage->ordinal);
        device != nullptr && device->smi_index >= 0 && device->smi_index != device->ordinal) {
      finding.evidence.push_back(fmt::format("\"GPU {}\" in the program's own message is nvidia-smi's GPU {}: {}",
                                             device->ordinal, device->smi_index, ordinal_map(process.devices)));
    }
    add_largest_holder(analysis, process, shortage->ordinal, finding);

    if (shortage->requested > shortage->total && shortage->total != 0)
      finding.fix = "this one request is larger than the whole GPU; check the size or shape that it was computed from";
    else if (shortage->others_matter())
      finding.fix = "choose a free GPU with CUDA_VISIBLE_DEVICES (see nvidia-smi), or stop the other process";
    else if (is_nccls)
      finding.fix =
          "leave NCCL room: make the process groups and run one collective on each before the model fills the GPU, or "
          "call torch.cuda.empty_cache() first";
    else
      finding.fix =
          "use a smaller batch or model, or let go of what is no longer needed, such as tensors kept in a list";
    std::vector<int> idle = idle_ordinals(analysis.job, process);
    std::erase(idle, shortage->ordinal);
    if (!idle.empty()) {
      finding.evidence.push_back(
          fmt::format("{} {} visible and never used; making a GPU visible does not spread work over it",
                      idle.size() == 1 ? gpu_name(process, idle.front()) : "cuda:" + ranges(idle),
                      idle.size() == 1 ? "was" : "were"));
      finding.fix +=
          "; to use more GPUs, place work on them yourself, or split the batch (DistributedDataParallel) or the model "
          "(FSDP)";
    }
    finding.data.emplace_back("idle_ordinals", idle);
    found.push_back(about(failing, finding, shortage->ordinal));
  }
  return found;
}

}  // namespace

extern const Rule kOutOfMemory{
    .name = "out-of-memory",
    .meaning =
        "A GPU's memory ran out, and the job did not recover. The finding says which physical GPU it was and who held "
        "its memory. A failure that the job retried with success is not reported.",
    .example =
        "\"GPU 0 has a total capacity of 32 GiB\", while nvidia-smi shows GPU 0 half empty: the process's GPU 0 is "
        "another card.",
    .fix = "Use less memory, a freer GPU, or more GPUs.",
    .data = "ordinal, nvidia_smi_index, requested_bytes, total_bytes, own_bytes, other_bytes, idle_ordinals",
    .depth = Depth::kRefusal,
    .check = check};

}  // namespace gputrace
