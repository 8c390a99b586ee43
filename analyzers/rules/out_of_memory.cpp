#include <algorithm>
#include <bit>

#include "analyzers/rules/shared/leaks.hpp"
#include "analyzers/rules/shared/memory.hpp"

namespace gputrace::rules::out_of_memory {
namespace {

using Kind = Allocator::Kind;

// Works out why one process ran out of memory. Each cause has a function that tests for it, and if it holds fills in
// the finding.
class Inquiry {
 public:
  Inquiry(const Analysis& analysis, const Failing& failing, const MemoryShortage& shortage)
      : analysis_(analysis),
        process_(failing.process),
        incident_(failing.incident),
        shortage_(shortage),
        memory_(memory_on(process_, shortage.ordinal)) {
    if (memory_ != nullptr) libraries_ = libraries_of(process_, *memory_, telling_moment(*memory_), analysis.locator);
    is_nccls_ = incident_.nccl_cause == Meaning::kNcclOutOfGpuMemory ||
                (incident_.call != nullptr && incident_.call->inside_nccl);
  }

  Finding conclude() {
    finding_.summary = fmt::format("{} ran out of memory", gpu_name(process_, shortage_.ordinal));
    if (shortage_.total != 0 || process_.provenance.is_traced) finding_.summary += ": " + shortage_.shares();
    finding_.data = shortage_.facts(process_);
    add_request();
    add_holders();
    const std::string_view cause = find_cause();
    finding_.data.emplace_back("cause", cause);
    add_idle_gpus(cause == "too-large" || cause == "unknown" || (cause == "other-process" && !is_for_context()));
    return finding_;
  }

 private:
  std::string_view find_cause() {
    if (exceeds_gpu()) return "too-large";
    if (is_leak()) return "leak";
    if (is_other_rank()) return "other-rank";
    if (is_other_process()) return "other-process";
    if (is_other_library()) return "other-library";
    if (is_fragmentation()) return "fragmentation";
    return is_too_large() ? "too-large" : "unknown";
  }

  // A process gets a context on a GPU at its first call there, and that takes memory.
  bool is_for_context() const {
    return incident_.call != nullptr && !is_nccls_ && !process_.used(shortage_.ordinal) &&
           incident_.call->kind != CallKind::kAllocate;
  }

  void add_request() {
    if (shortage_.requested != 0)
      tell(fmt::format("the request that failed was for {}", byte_size(shortage_.requested)));
    if (is_nccls_)
      tell("it was NCCL that asked, and it cannot use what a framework keeps in its cache");
    else if (is_for_context())
      tell("there was no room for a context, which the first call on a GPU makes and which takes several hundred MiB");
    else if (shortage_.is_refusal)
      tell(fmt::format("the program refused to start: {}", first_line(incident_.message(), 300)));
    else if (incident_.call == nullptr && process_.provenance.is_traced)
      tell(fmt::format("the framework refused it without asking CUDA: {}", first_line(incident_.message(), 120)));
    const MemoryAccount& account = shortage_.account;
    std::vector<std::string> figures;
    const auto add = [&](const std::optional<uint64_t>& bytes, std::string_view what) {
      if (bytes) figures.push_back(fmt::format("{} {}", byte_size(*bytes), what));
    };
    add(account.allocated, "allocated");
    add(account.in_pools, "of that in private pools, as of CUDA graphs");
    add(account.unallocated, "reserved but unallocated");
    add(account.free, "free");
    add(account.allowed, "allowed");
    if (!figures.empty()) tell("the framework counts " + join(figures));
  }

  void add_holders() {
    std::vector<std::string> parts;
    uint64_t allocated = 0;
    for (const LibraryMemory& library : libraries_) {
      parts.push_back(fmt::format("{} {}", library.allocator.name, byte_size(library.bytes)));
      allocated += library.bytes;
    }
    if (shortage_.own > allocated && !parts.empty())
      parts.push_back(fmt::format("the context, code and pools' reserves {}", byte_size(shortage_.own - allocated)));
    if (!parts.empty()) tell("in this process: " + join(parts, ", ", 6));
    if (!shortage_.holders.empty()) tell(join(shortage_.holders, "; ", 4));
    if (const Device* device = process_.device(shortage_.ordinal);
        device != nullptr && device->smi_index >= 0 && device->smi_index != device->ordinal) {
      tell(fmt::format("\"GPU {}\" in the program's own message is nvidia-smi's GPU {}: {}", device->ordinal,
                       device->smi_index, ordinal_map(process_.devices)));
    }
  }

  bool exceeds_gpu() {
    finding_.fix = "this one request is larger than the whole GPU; check the size or shape that it was computed from";
    if (shortage_.requested <= shortage_.total || shortage_.total == 0) return false;
    finding_.summary =
        fmt::format("{} ran out of memory: one request was for {}, and it has {}",
                    gpu_name(process_, shortage_.ordinal), byte_size(shortage_.requested), byte_size(shortage_.total));
    return true;
  }

  bool is_leak() {
    const std::optional<Growth> growth = memory_ != nullptr ? growth_of(process_, *memory_) : std::nullopt;
    // Blame the growth only if, without it, the request would have fitted easily.
    if (!growth || growth->bytes < std::max(shortage_.own / 4, 2 * shortage_.requested)) return false;
    // A caching allocator also grows through fragmentation, while the tensors in it do not.
    if (shortage_.account.unallocated.value_or(0) > growth->bytes / 2) return false;
    finding_.summary = fmt::format("{} ran out of memory: what this process holds {}, up to {} of its {}",
                                   gpu_name(process_, shortage_.ordinal), describe(*growth), byte_size(shortage_.own),
                                   byte_size(shortage_.total));
    explain_growth(analysis_, process_, *memory_, finding_);
    return true;
  }

  // The job's other processes that hold much of this GPU, by their own traces.
  std::vector<std::pair<const Process*, const MemoryProfile*>> fellow_holders() const {
    const Device* device = process_.device(shortage_.ordinal);
    std::vector<std::pair<const Process*, const MemoryProfile*>> fellows;
    for (const auto& other : analysis_.job.processes) {
      const bool had_ended = other->ended() && other->last_seen_ns < incident_.time_ns - kSecond;
      if (device == nullptr || other.get() == &process_ || other->host != process_.host || had_ended) continue;
      for (const MemoryProfile& memory : other->memory) {
        const Device* its = other->device(memory.ordinal);
        if (its != nullptr && its->uuid == device->uuid) fellows.emplace_back(other.get(), &memory);
      }
    }
    std::ranges::stable_sort(fellows, std::greater(), [](const auto& fellow) { return fellow.second->peak; });
    return fellows;
  }

  // Whether the process belongs on another GPU, going by its communicators or else by its local rank.
  static bool is_stray(const Process& process, int ordinal) {
    if (!process.members.empty()) return std::ranges::count(process.members, ordinal, &Member::device) == 0;
    return process.declared.local_rank >= 0 && process.device_count() > 1 && process.declared.local_rank != ordinal;
  }

  bool is_other_rank() {
    const auto fellows = fellow_holders();
    uint64_t theirs = 0;
    for (const auto& fellow : fellows) theirs += fellow.second->peak;
    if (theirs <= shortage_.total / 10 || theirs < shortage_.others.value_or(0) / 2) return false;
    Processes holders, strays;
    for (const auto& [fellow, memory] : fellows) {
      holders.push_back(fellow);
      if (!is_stray(*fellow, memory->ordinal)) continue;
      strays.push_back(fellow);
      finding_.culprits.push_back({fellow, memory->ordinal});
      if (finding_.place.process == nullptr && !memory->sites.empty())
        finding_.place = {fellow, memory->sites.front().site};
    }
    finding_.summary = fmt::format("{} ran out of memory: {} of this job put {} on it, and {} holds {} of its {}",
                                   gpu_name(process_, shortage_.ordinal), names_of(holders), byte_size(theirs),
                                   name_of(process_), byte_size(shortage_.own), byte_size(shortage_.total));
    if (is_stray(process_, shortage_.ordinal)) {
      finding_.culprits.insert(finding_.culprits.begin(), {&process_, shortage_.ordinal});
      finding_.place = {};
    } else if (!strays.empty()) {
      tell(fmt::format("the request failed at {}; the place shown is where {} allocated most there",
                       analysis_.where(process_, incident_.site()), name_of(*strays.front())));
    }
    finding_.fix = finding_.culprits.empty() ? "give each process a GPU of its own, or a smaller share of this one"
                                             : "keep each rank on its own GPU: call torch.cuda.set_device(local_rank) "
                                               "first, and give torch.load a map_location";
    return true;
  }

  bool is_other_process() {
    if (!shortage_.others_matter()) return false;
    finding_.category = Category::kConfig;
    // Memory that a dead job left behind fails every job that gets this GPU.
    finding_.may_be_the_machines = true;
    finding_.fix = "choose a free GPU with CUDA_VISIBLE_DEVICES (see nvidia-smi), or stop the other process";
    if (shortage_.is_refusal) finding_.fix += "; or ask for a smaller share of the GPU, as with gpu_memory_utilization";
    if (!is_for_context() || process_.used_devices == 0) return true;
    const int own = std::countr_zero(process_.used_devices);
    finding_.category = Category::kCode;
    finding_.summary = fmt::format("the job works on {}, but this call needs a context on {}, which is full: {}",
                                   gpu_name(process_, own), gpu_name(process_, shortage_.ordinal), shortage_.shares());
    finding_.fix = fmt::format(
        "make cuda:{0} the current device, with torch.cuda.set_device({0}) at the start, or hide the others with "
        "CUDA_VISIBLE_DEVICES",
        own);
    return true;
  }

  bool is_other_library() {
    if (libraries_.empty() || (incident_.call == nullptr && !is_nccls_)) return false;
    const LibraryMemory& largest = libraries_.front();
    const std::string asker = is_nccls_ ? "NCCL" : allocator_of(process_.stacks, incident_.call->site).name;
    if (largest.allocator.name == asker || largest.lines.empty() || largest.bytes < shortage_.total / 4) return false;
    const MemoryLine& line = largest.lines.front();
    finding_.summary = fmt::format("{} ran out of memory when {} asked: in this process, {} holds {} of its {}",
                                   gpu_name(process_, shortage_.ordinal), asker, largest.allocator.name,
                                   byte_size(largest.bytes), byte_size(shortage_.total));
    if (is_nccls_) {
      finding_.fix =
          "leave NCCL room: make the process groups and run one collective on each before the model fills the GPU, or "
          "call torch.cuda.empty_cache() first";
      return true;
    }
    finding_.fix =
        !largest.allocator.limit.empty()
            ? fmt::format("make {} leave room: {}", largest.allocator.name, largest.allocator.limit)
            : fmt::format("make {} reserve less, or free it before {} needs the GPU", largest.allocator.name, asker);
    if (largest.allocator.kind == Kind::kCache || !line.frame) return true;
    tell(fmt::format("{} of that was reserved at the place shown; the request failed at {}", byte_size(line.bytes),
                     analysis_.where(process_, incident_.site())));
    finding_.place = {&process_, line.site};
    return true;
  }

  bool is_fragmentation() {
    const uint64_t unallocated = shortage_.account.unallocated.value_or(0);
    const uint64_t spare = unallocated + shortage_.account.free.value_or(0);
    if (unallocated == 0 || spare < shortage_.requested ||
        unallocated < shortage_.account.allowed.value_or(shortage_.total) / 20)
      return false;
    finding_.summary = fmt::format(
        "{} ran out of memory although {} is reserved but unallocated: no piece of that has the {} asked for",
        gpu_name(process_, shortage_.ordinal), byte_size(unallocated), byte_size(shortage_.requested));
    const bool expands = std::ranges::any_of(process_.allocations, [](const Allocation& block) {
      return block.kind == Memory::kMapped && block.site.python != 0 && block.size == 20 << 20;
    });
    finding_.fix = expands ? "the reserve belongs to other streams or to private pools: let CUDA graphs share one "
                             "pool, and use fewer streams"
                           : "this is fragmentation: set PYTORCH_ALLOC_CONF=expandable_segments:True "
                             "(PYTORCH_CUDA_ALLOC_CONF before PyTorch 2.9)";
    return true;
  }

  bool is_too_large() {
    finding_.fix =
        "use a smaller batch or model, or let go of what is no longer needed, such as tensors kept in a list";
    const Allocator* largest = libraries_.empty() ? nullptr : &libraries_.front().allocator;
    const MemoryAccount& account = shortage_.account;
    if (account.allowed) finding_.fix = "raise the limit that set_per_process_memory_fraction sets, or " + finding_.fix;
    if (account.in_pools.value_or(0) > shortage_.total / 4)
      finding_.fix = "capture fewer CUDA graphs, or let them share one pool; or " + finding_.fix;
    if (largest != nullptr && largest->kind == Kind::kArena) {
      tell(
          fmt::format("{} takes a fixed share of the GPU at its start, and allocates only within that", largest->name));
      if (libraries_.front().bytes < shortage_.total / 100 * 85)
        finding_.fix = "give it a larger share, as with XLA_PYTHON_CLIENT_MEM_FRACTION=0.95, or " + finding_.fix;
      return true;
    }
    // A caching allocator reuses its blocks for other lines, so name the allocating line only for direct allocations.
    if (largest != nullptr && largest->kind == Kind::kDirect && !libraries_.front().lines.empty()) {
      const MemoryLine& line = libraries_.front().lines.front();
      tell(fmt::format("the largest share, {} in {}, was allocated at {}", byte_size(line.bytes),
                       counted(blocks_at(line.site), "block"), analysis_.where(process_, line.site)));
    }
    // A message alone cannot tell a leak from a model that never fitted.
    if (!process_.provenance.is_traced) return false;
    return account.allowed ||
           shortage_.own + shortage_.requested + shortage_.others.value_or(0) >= shortage_.total / 10 * 9;
  }

  size_t blocks_at(Site site) const {
    return std::max<size_t>(std::ranges::count(process_.allocations, site, &Allocation::site), 1);
  }

  void add_idle_gpus(bool would_help) {
    std::vector<int> idle = idle_ordinals(analysis_.job, process_);
    std::erase(idle, shortage_.ordinal);
    finding_.data.emplace_back("idle_ordinals", idle);
    if (idle.empty() || !would_help) return;
    tell(fmt::format("{} {} visible and never used; making a GPU visible does not spread work over it",
                     idle.size() == 1 ? gpu_name(process_, idle.front()) : "cuda:" + ranges(idle),
                     idle.size() == 1 ? "was" : "were"));
    finding_.fix +=
        "; to use more GPUs, place work on them yourself, or split the batch (DistributedDataParallel) or the model "
        "(FSDP)";
  }

  void tell(std::string evidence) { finding_.evidence.push_back(std::move(evidence)); }

  const Analysis& analysis_;
  const Process& process_;
  const Incident& incident_;
  const MemoryShortage& shortage_;
  const MemoryProfile* memory_;
  std::vector<LibraryMemory> libraries_;
  bool is_nccls_;
  Finding finding_;
};

Findings check(const Analysis& analysis) {
  Findings found;
  std::vector<Failing> incidents = analysis.own_incidents();
  std::ranges::copy(analysis.logged_incidents(), std::back_inserter(incidents));
  for (const Failing& failing : incidents) {
    const auto shortage = memory_shortage(analysis.job, failing);
    if (!shortage) continue;
    found.push_back(about(failing, Inquiry(analysis, failing, *shortage).conclude(), shortage->ordinal));
    if (const Device* device = failing.process.device(shortage->ordinal); device != nullptr && device->integrated) {
      found.back().evidence.emplace_back(
          "this GPU has no memory of its own, so every program on the host and its file cache take from the same RAM");
    }
  }
  return found;
}

}  // namespace

extern const Rule kRule{
    .name = "out-of-memory",
    .meaning =
        "A GPU's memory ran out, and the job did not recover, or a program refused to start on what was free. The "
        "finding says which physical GPU it was, who held its memory, and why that was too much. A failure that the "
        "job "
        "retried with success is not reported.",
    .example =
        "\"GPU 0 has a total capacity of 32 GiB\", while nvidia-smi shows GPU 0 half empty: the process's GPU 0 is "
        "another card.",
    .fix = "It depends on the cause, which the finding names. `gputrace memory` shows all holders.",
    .data =
        "cause (too-large, leak, fragmentation, other-library, other-rank, other-process or unknown), ordinal, "
        "nvidia_smi_index, requested_bytes, total_bytes, own_bytes, other_bytes, idle_ordinals",
    .depth = Depth::kRefusal,
    .reads_logs = true,
    .check = check};

}  // namespace gputrace::rules::out_of_memory
