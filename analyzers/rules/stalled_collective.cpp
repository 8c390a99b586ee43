#include <algorithm>

#include "analyzers/rules/rule.hpp"
#include "analyzers/rules/shared/absentees.hpp"
#include "analyzers/rules/shared/addresses.hpp"

namespace gputrace::rules::stalled_collective {
namespace {

using Kind = Gathering::Kind;
using Party = Gathering::Party;

// The stalls at one gathering.
struct Jam {
  const Gathering* gathering;
  std::vector<const Stall*> stalls;
  std::vector<Waiter> waiters;
};

bool is_this_rules(const Analysis& analysis, const Stall& stall) {
  if (stall.gathering == nullptr || stall.gathering->kind == Kind::kUnseen || may_wait_for_untraced(analysis, stall))
    return false;
  const Party& party = stall.gathering->parties.front();
  return party.kernel == nullptr || party.process->kernel(party.kernel->kernel).meanings.has(Meaning::kIsNccl);
}

const Work* kernel_ahead(const Party& party) {
  return party.batch != nullptr && party.batch->kernel_ahead ? &*party.batch->kernel_ahead : nullptr;
}

bool has_launched(const Process& process, const Process& other, const Work& work) {
  if (work.kernel == 0) return process.graph_launch_count != 0;
  return std::ranges::any_of(process.kernels,
                             [&](const auto& entry) { return entry.second.name == other.kernel(work.kernel).name; });
}

// A kernel that was not seen to finish may have finished all the same. So one is suspect only if a minority of the
// ranks has it ahead of the collective, and the other ranks do not run it.
std::vector<const Party*> parties_with_odd_kernel(const Gathering& gathering) {
  std::map<std::string, std::vector<const Party*>> by_kernel;
  for (const Party& party : gathering.parties)
    by_kernel[kernel_ahead(party) != nullptr ? describe(*party.process, *kernel_ahead(party)) : ""].push_back(&party);
  if (by_kernel.size() != 2) return {};
  const auto& [first_name, first] = *by_kernel.begin();
  const auto& second = by_kernel.rbegin()->second;
  const bool second_is_odd = first_name.empty() || second.size() < first.size();
  const std::vector<const Party*>& odd = second_is_odd ? second : first;
  const std::vector<const Party*>& usual = second_is_odd ? first : second;
  const bool is_minority = odd.size() < usual.size() || (first_name.empty() && odd.size() == usual.size());
  const bool runs_elsewhere = has_launched(*usual.front()->process, *odd.front()->process, *kernel_ahead(*odd.front()));
  // Ranks of different worlds run different programs, so their kernels cannot be compared.
  const bool are_alike = usual.front()->process->world == odd.front()->process->world;
  return is_minority && !runs_elsewhere && are_alike ? odd : std::vector<const Party*>();
}

// A collective cannot finish before the last rank has called it, so the stall counts from then.
int64_t stalled_for(const Analysis& analysis, const Jam& jam) {
  int64_t length_ns = longest_wait(jam.waiters);
  for (const Party& party : jam.gathering->parties) {
    if (party.operation != nullptr && party.process->state == State::kRunning)
      length_ns = std::min(length_ns, lived_since(analysis.job, *party.process, party.operation->called_ns));
  }
  return length_ns;
}

std::string what_all_did(const Gathering& gathering) {
  const std::string subject = subject_of(gathering);
  if (gathering.kind == Kind::kTransfer) {
    const Party& first = leading_party(gathering);
    const Member* peer = gathering.communicator->member(first.operation->root);
    return fmt::format("{} called {}, and {} its other side", name_of(*first.process), subject,
                       peer != nullptr ? name_of(*peer->process) : "its peer");
  }
  if (gathering.parties.front().process->provenance.is_world_size_a_guess)
    return fmt::format("all ranks in the log called {}", subject);
  return fmt::format("all ranks {} {}", gathering.kind == Kind::kCollective ? "called" : "are in", subject);
}

void blame_kernel(const std::vector<const Party*>& odd, Finding& finding) {
  const Party& first = *odd.front();
  Members holders;
  for (const Party* party : odd) {
    holders.push_back(party->member);
    finding.culprits.push_back({party->process, party->member->device});
  }
  const Work& work = *kernel_ahead(first);
  finding.summary += fmt::format("; on {} it is probably held up by {}{}", names_of(holders),
                                 work.kernel != 0 ? "the kernel " : "", describe(*first.process, work));
  finding.category = Category::kCode;
  finding.place = {first.process, work.site};
  finding.fix = "check that kernel for a loop or a wait that never ends";
}

void blame_graphs(const Gathering& gathering, Finding& finding) {
  finding.summary =
      fmt::format("the teardown of a communicator has not ended, probably because CUDA graphs that use it still exist");
  finding.category = Category::kCode;
  finding.fix =
      "delete the graphs that captured its collectives before destroying the communicator or the process group";
  for (const Party& party : gathering.parties) finding.culprits.push_back({party.process, party.member->device});
}

void list_unfinished_kernels(const Jam& jam, Finding& finding) {
  constexpr size_t kMostShown = 6;
  std::vector<std::string> names;
  Processes owners;
  for (const Stall* stall : jam.stalls) {
    const Process& process = *stall->waiter.process;
    for (const Work& work : stall->kernels) {
      if (process.kernel(work.kernel).meanings.has(Meaning::kIsNccl) || names.size() > kMostShown) continue;
      std::string name = describe(process, work);
      if (std::ranges::count(names, name) == 0) names.push_back(std::move(name));
    }
    if (!stall->kernels.empty()) owners.push_back(&process);
  }
  if (names.size() > 1)
    finding.evidence.push_back(
        fmt::format("not seen to finish on {}: {}", names_of(owners), join(names, ", ", kMostShown)));
}

// Whether this is the first communication between these GPUs, and they share a host but have no NVLink.
bool is_first_use_of_pcie(const Gathering& gathering) {
  if (gathering.communicator == nullptr || !gathering.communicator->complete()) return false;
  const Party& first = gathering.parties.front();
  const bool is_first = first.operation != nullptr ? first.operation->sequence == 1 : gathering.kind == Kind::kCreation;
  return is_first && std::ranges::all_of(gathering.communicator->members, [&](const Member* member) {
           return member->process->host == first.process->host &&
                  std::ranges::none_of(member->process->host_evidence.health, &GpuHealth::has_nvlink);
         });
}

// Returns the name of a kernel that may be the reason instead, if there is one.
std::optional<std::string> blame_transport(const Analysis& analysis, const Jam& jam, Finding& finding) {
  const Process* owner = nullptr;
  const Work* work = nullptr;
  for (const Stall* stall : jam.stalls) {
    const auto is_no_collective = [&](const Work& one) {
      return !stall->waiter.process->kernel(one.kernel).meanings.has(Meaning::kIsNccl);
    };
    const auto found = std::ranges::find_if(stall->kernels, is_no_collective);
    if (work == nullptr && found != stall->kernels.end())
      std::tie(owner, work) = std::pair(stall->waiter.process, &*found);
  }
  const auto ahead = std::ranges::find_if(jam.gathering->parties, kernel_ahead);
  if (ahead != jam.gathering->parties.end()) std::tie(owner, work) = std::pair(ahead->process, kernel_ahead(*ahead));
  finding.summary +=
      work == nullptr ? "; probably the transport is stuck" : "; probably a kernel or the transport is stuck";
  if (work == nullptr) finding.category = Category::kNetwork;
  finding.evidence.push_back(work == nullptr
                                 ? "no unfinished kernel is ahead of it on any rank"
                                 : fmt::format("{}, launched at {}, is queued {} it; whether that finished is unknown",
                                               describe(*owner, *work), analysis.where(*owner, work->site),
                                               ahead != jam.gathering->parties.end() ? "ahead of" : "with"));
  const std::vector<std::string> settings = transport_settings(*jam.waiters.front().process);
  finding.evidence.push_back(settings.empty() ? "no NCCL transport variable is set"
                                              : fmt::format("NCCL settings: {}", join(settings)));
  finding.fix =
      "run with NCCL_DEBUG=INFO to see the transport; try NCCL_P2P_DISABLE=1 within a node, and check "
      "NCCL_SOCKET_IFNAME and NCCL_IB_HCA between nodes";
  if (is_first_use_of_pcie(*jam.gathering)) {
    const Process& process = *jam.waiters.front().process;
    finding.evidence.push_back(
        fmt::format("it is the first use of this communicator, whose GPUs are all on {}, with no NVLink in sight{}",
                    process.host, process.host_evidence.has(kHasIommu) ? "; the IOMMU is on" : ""));
    finding.fix =
        "try NCCL_P2P_DISABLE=1; if the job then runs, PCIe ACS or the IOMMU is blocking peer-to-peer transfers, so "
        "have "
        "ACS switched off, or boot with iommu=pt";
  }
  if (work == nullptr) return std::nullopt;
  list_unfinished_kernels(jam, finding);
  finding.fix =
      "run with CUDA_LAUNCH_BLOCKING=1, so that a kernel that never ends holds up its own launch; if none does, " +
      finding.fix;
  return describe(*owner, *work);
}

// A log gives neither types nor operators, so calls from different lines may well differ in those.
void blame_from_logs(const Analysis& analysis, const Gathering& gathering, Finding& finding) {
  std::map<std::string, Processes> by_place;
  for (const Party& party : gathering.parties) {
    if (party.site.is_known()) by_place[analysis.where(*party.process, party.site)].push_back(party.process);
  }
  const Party& first = gathering.parties.front();
  if (!first.process->provenance.has_dump && !finding.evidence.empty())
    finding.evidence.back() += " as far as a log shows, which gives no types";
  if (by_place.size() > 1) {
    finding.summary += "; they called it from different lines, so these are probably different calls";
    finding.category = Category::kCode;
    finding.fix = "make every rank call the same collectives in the same order";
    for (const auto& [place, processes] : by_place)
      finding.evidence.push_back(fmt::format("{}: at {}", names_of(processes), place));
    return;
  }
  finding.summary += "; probably a kernel, a GPU or the network is stuck";
  finding.fix =
      "look for Xids in `dmesg` on the job's hosts and give those logs to gputrace too, and run the job again";
  if (first.process->provenance.is_world_size_a_guess) {
    finding.evidence.push_back(
        fmt::format("the log does not give the number of ranks; if the job has more than {}, suspect the others",
                    analysis.job.rank_count()));
  }
}

Finding describe_jam(const Analysis& analysis, const Jam& jam, bool timed_out) {
  const Gathering& gathering = *jam.gathering;
  const Party& first = gathering.parties.front();
  Finding finding{
      .severity = timed_out ? Severity::kError : Severity::kWarning,
      .confidence = Confidence::kProbable,
      .category = Category::kUnknown,
      .summary = fmt::format("{}, {} it has not finished in {}", what_all_did(gathering),
                             gathering.kind == Kind::kTransfer ? "but" : "and", duration(stalled_for(analysis, jam))),
      .place = {first.process, first.site}};
  if (first.operation != nullptr) {
    finding.evidence.push_back(
        fmt::format("{} {} on {}; the ranks agree on it", gathering.kind == Kind::kTransfer ? "transfer" : "collective",
                    first.operation->sequence, communicator_name(analysis.locator, *gathering.communicator)));
  }
  std::optional<std::string> kernel;
  if (const std::vector<const Party*> odd = parties_with_odd_kernel(gathering); !odd.empty()) {
    blame_kernel(odd, finding);
    kernel = describe(*odd.front()->process, *kernel_ahead(*odd.front()));
  } else if (gathering.kind == Kind::kTeardown && first.member->used_in_graphs) {
    blame_graphs(gathering, finding);
  } else if (gathering.kind == Kind::kHost) {
    finding.summary += "; they are probably in different calls, or on different groups";
    finding.fix = "compare the ranks' lines; TORCH_DISTRIBUTED_DEBUG=DETAIL checks that their calls agree";
    std::map<std::string, Processes> by_place;
    for (const Party& party : gathering.parties)
      by_place[analysis.where(*party.process, party.site)].push_back(party.process);
    for (const auto& [place, processes] : by_place)
      finding.evidence.push_back(fmt::format("{}: at {}", names_of(processes), place));
  } else if (!first.process->provenance.is_traced) {
    blame_from_logs(analysis, gathering, finding);
  } else {
    kernel = blame_transport(analysis, jam, finding);
  }
  finding.data = {{"sequence", first.operation != nullptr ? Fact::Value(static_cast<int64_t>(first.operation->sequence))
                                                          : Fact::Value()},
                  {"kernel", kernel},
                  {"settings", transport_settings(*first.process)}};
  return finding;
}

Findings check(const Analysis& analysis) {
  std::vector<Jam> jams;
  std::map<const Gathering*, size_t> index_of;
  std::vector<Waiter> all;
  for (const Stall& stall : analysis.waits.stalls()) {
    if (!is_this_rules(analysis, stall)) continue;
    const auto [known, is_new] = index_of.emplace(stall.gathering, jams.size());
    if (is_new) jams.push_back({stall.gathering});
    jams[known->second].stalls.push_back(&stall);
    jams[known->second].waiters.push_back(stall.waiter);
    all.push_back(stall.waiter);
  }
  if (jams.empty()) return {};
  const Processes stuck = processes_of(all);
  const bool timed_out = analysis.timed_out(all) || analysis.timed_out(analysis.waits.waiting_for(stuck).waiters);
  std::erase_if(jams, [&](const Jam& jam) { return !timed_out && stalled_for(analysis, jam) < kLongWait; });
  if (jams.empty()) return {};
  // Prefer a gathering at which all members are stuck. Any other is only queued behind such a one.
  const Jam& head = *std::ranges::min_element(jams, {}, [](const Jam& jam) {
    const Party& first = jam.gathering->parties.front();
    const bool is_queued = processes_of(jam.waiters).size() < jam.gathering->parties.size();
    return std::tuple(parties_with_odd_kernel(*jam.gathering).empty(), is_queued,
                      first.operation != nullptr ? job_time(*first.process, first.operation->called_ns) : INT64_MAX);
  });
  Finding finding = describe_jam(analysis, head, timed_out);
  if (const auto downed = timed_out && finding.category != Category::kCode ? downed_link(analysis.job) : std::nullopt)
    blame_link(analysis.job, *downed, finding);
  finding.explains.standstills = stuck;
  return {finding};
}

}  // namespace

extern const Rule kRule{
    .name = "stalled-collective",
    .meaning =
        "All ranks called the same collective, transfer, creation or teardown, and it does not finish. Either earlier "
        "work on one rank's stream never ends, or the transport is stuck. The category is `code` if a kernel stands "
        "out "
        "or graphs hold up a teardown, `network` if no kernel or graph is unfinished on any rank, and otherwise "
        "`unknown`. "
        "It is a warning until a timeout ends the wait.",
    .example = "PCIe peer-to-peer is broken by an IOMMU setting, so the first all_reduce hangs on all ranks.",
    .fix = "Check the kernel that the finding names, or the transport with NCCL_DEBUG=INFO.",
    .data = "sequence, kernel, settings, waiting_ranks; for a port that went down, host, port and gpu_uuid",
    .depth = Depth::kStall,
    .means_hang = true,
    .reads_logs = true,
    .check = check};

}  // namespace gputrace::rules::stalled_collective
