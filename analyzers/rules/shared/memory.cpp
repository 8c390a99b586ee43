#include "analyzers/rules/shared/memory.hpp"

#include <algorithm>

namespace gputrace {
namespace {

// A framework may refuse an allocation by its own limit, with no failing CUDA call to name the GPU. So take the GPU on
// which the process holds the most.
int fullest_device(const Process& process) {
  std::map<int, uint64_t> bytes;
  for (const Allocation& allocation : process.allocations) {
    if (is_owned_device_memory(allocation.kind)) bytes[allocation.device] += allocation.size;
  }
  const auto fullest =
      std::max_element(bytes.begin(), bytes.end(), [](const auto& a, const auto& b) { return a.second < b.second; });
  if (fullest != bytes.end()) return fullest->first;
  return process.devices.size() == 1 || process.calls.empty() ? 0 : process.calls.back().device;
}

void add_holders(const Job& job, const Process& process, const MemoryState& state, MemoryShortage& shortage) {
  std::vector<MemoryState::Holder> holders = state.holders;
  // Inside a container, NVML reports the host's pids. Our process is then taken to be the smallest holder that has at
  // least our allocations.
  std::sort(holders.begin(), holders.end(), [](const auto& a, const auto& b) { return a.bytes < b.bytes; });
  auto own = std::find_if(holders.begin(), holders.end(),
                          [&](const MemoryState::Holder& holder) { return holder.pid == process.pid; });
  if (own == holders.end()) {
    own = std::find_if(holders.begin(), holders.end(), [&](const MemoryState::Holder& holder) {
      return holder.bytes >= shortage.own && holder.bytes - shortage.own < (2ULL << 30);
    });
  }
  // If there is only one holder, it must be our process, however much more the driver charges to it.
  if (own == holders.end() && holders.size() == 1 && shortage.own != 0 && holders.front().bytes >= shortage.own)
    own = holders.begin();
  const bool is_listed = own != holders.end();
  if (is_listed) {
    shortage.own = std::max(shortage.own, own->bytes);
    holders.erase(own);
  }
  // What NVML calls used includes the driver's own reserve, which is nobody's.
  uint64_t listed = 0;
  for (const MemoryState::Holder& holder : holders) listed += holder.bytes;
  const uint64_t rest = state.used_bytes - std::min(state.used_bytes, shortage.own);
  const bool rest_is_reserve = is_listed && rest < listed + (uint64_t{1} << 30);
  if (state.used_bytes != 0) shortage.others = rest_is_reserve ? listed : rest;
  // For an integrated GPU, NVML gives no total in use, only what each process holds.
  if (state.used_bytes == 0 && is_listed) shortage.others = listed;
  for (auto holder = holders.rbegin(); holder != holders.rend(); ++holder) {
    const auto relative = std::find_if(job.processes.begin(), job.processes.end(), [&](const auto& other) {
      return other->pid == holder->pid && other->host == process.host;
    });
    shortage.holders.push_back(fmt::format(
        "{} holds {}",
        relative != job.processes.end() ? name_of(**relative) + " of this job" : fmt::format("pid {}", holder->pid),
        byte_size(holder->bytes)));
  }
}

}  // namespace

std::string MemoryShortage::shares() const {
  if (others_matter()) {
    return fmt::format("{} {} of its {}, and this process {}",
                       holders.size() == 1 ? "another process holds" : "other processes hold",
                       byte_size(others.value_or(0)), byte_size(total), byte_size(own));
  }
  return fmt::format("this process {} {} of its {}", own > total / 10 * 8 ? "filled it, holding" : "holds",
                     byte_size(own), byte_size(total));
}

Facts MemoryShortage::facts(const Process& process) const {
  const Device* device = process.device(ordinal);
  return {{"ordinal", ordinal},
          {"nvidia_smi_index",
           device != nullptr && device->smi_index >= 0 ? Fact::Value(int64_t{device->smi_index}) : Fact::Value()},
          {"requested_bytes", requested != 0 ? Fact::Value(static_cast<int64_t>(requested)) : Fact::Value()},
          {"total_bytes", total},
          {"own_bytes", own},
          {"other_bytes", others ? Fact::Value(static_cast<int64_t>(*others)) : Fact::Value()}};
}

std::optional<MemoryShortage> memory_shortage(const Job& job, const Failing& failing) {
  const auto& [process, incident] = failing;
  MemoryShortage shortage{};
  // An out-of-memory error from CUDA's start-up is about the host's address space, not GPU memory.
  if (!process.started && process.provenance.is_traced) return std::nullopt;
  if (!process.provenance.is_traced) {
    const bool says_so =
        incident.means(Meaning::kOutOfMemory) || incident.nccl_cause == Meaning::kNcclOutOfGpuMemory ||
        incident.printed_cuda_result() == cuda_result::kOutOfMemory ||
        (incident.failure() != nullptr && incident.failure()->memory && incident.means(Meaning::kAboutCuda));
    if (!says_so) return std::nullopt;
    shortage.ordinal = incident.failure()->full_gpu;
  } else if (incident.call_returned(cuda_result::kOutOfMemory)) {
    const Call& call = *incident.call;
    shortage.ordinal = call.has_ordinals() ? call.as<Call::Ordinals>().ordinal : call.device;
    if (call.kind == CallKind::kAllocate) {
      if (call.as<Call::Block>().kind == Memory::kPinned) return std::nullopt;
      shortage.ordinal = call.as<Call::Block>().device;
      shortage.requested = call.as<Call::Block>().size;
    }
  } else if (incident.nccl_cause == Meaning::kNcclOutOfGpuMemory) {
    shortage.ordinal = process.members.empty() ? fullest_device(process) : process.members.back().device;
  } else if (incident.call == nullptr && incident.means(Meaning::kOutOfMemory)) {
    shortage.ordinal = fullest_device(process);
  } else if (incident.call == nullptr && incident.means(Meaning::kTooLittleFree) && !process.memory_states.empty()) {
    shortage.ordinal = process.memory_states.back().ordinal;
    shortage.is_refusal = true;
  } else {
    return std::nullopt;
  }
  if (const Device* device = process.device(shortage.ordinal)) shortage.total = device->total_bytes;
  // A framework may have asked CUDA for its request in pieces, or rounded it up.
  if (incident.failure() != nullptr && incident.failure()->memory) {
    shortage.account = *incident.failure()->memory;
    shortage.requested = *shortage.account.requested;
  }
  const MemoryState* latest = nullptr;
  for (const auto& state : process.memory_states) {
    const int64_t age = incident.time_ns - state.time_ns;
    if (state.ordinal == shortage.ordinal && age > -kSecond && (age < 60 * kSecond || shortage.is_refusal))
      latest = &state;
  }
  if (latest != nullptr) {
    shortage.own = latest->own_bytes;
    add_holders(job, process, *latest, shortage);
  } else {
    for (const Allocation& allocation : process.allocations) {
      if (allocation.device == shortage.ordinal && is_owned_device_memory(allocation.kind))
        shortage.own += allocation.size;
    }
  }
  if (shortage.is_refusal && !shortage.others_matter()) return std::nullopt;
  // By the time of its message, the framework has freed the pieces that it got for the failed request.
  const MemoryAccount& account = shortage.account;
  if (!process.provenance.is_traced) {
    shortage.total = account.capacity.value_or(0);
    shortage.own = account.allocated.value_or(0) + account.unallocated.value_or(0);
  }
  if (account.in_use) shortage.own = *account.in_use;
  if (!shortage.others && (account.in_use || !process.provenance.is_traced) && account.free && account.capacity)
    shortage.others = *account.capacity - std::min(*account.capacity, shortage.own + *account.free);
  return shortage;
}

std::vector<int> idle_ordinals(const Job& job, const Process& process) {
  std::vector<int> idle;
  for (const Device& device : process.devices) {
    if (process.provenance.is_traced && !job.used_gpus.contains(device.uuid)) idle.push_back(device.ordinal);
  }
  return idle;
}

}  // namespace gputrace
