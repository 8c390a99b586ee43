#include <algorithm>
#include <csignal>

#include "analyzers/rules/rule.hpp"
#include "analyzers/rules/shared/memory_kills.hpp"

namespace gputrace::rules::host_limit {
namespace {

using enum Meaning;

bool is_finite(int64_t limit) { return limit >= 0 && limit != kUnlimited; }

bool is_nearly_full(const Space& space) { return space.total > 0 && space.free >= 0 && space.free < space.total / 20; }

std::string describe(const Space& space) {
  return fmt::format("{} free of {}", byte_size(space.free), byte_size(space.total));
}

Finding shortage(const Process& process, std::string_view resource, int64_t limit, std::string summary,
                 std::string fix) {
  return {.category = Category::kConfig,
          .summary = std::move(summary),
          .fix = std::move(fix),
          .data = {{"resource", resource},
                   {"host", process.named_host()},
                   {"limit", is_finite(limit) ? Fact::Value(limit) : Fact::Value()}},
          .merge_key = std::string(resource)};
}

Finding out_of_ram(const Process& process, const MemoryKill& kill, std::string_view victim) {
  const HostSample& own = process.host_evidence.sample_at(0);
  const int64_t limit = kill.is_of_cgroup ? kill.sample.memory_limit : own.memory_limit;
  const bool is_limited = is_finite(limit) && (kill.sample.host_memory < 0 || limit < kill.sample.host_memory);
  Finding finding = shortage(
      process, "memory", is_limited ? limit : kill.sample.host_memory,
      fmt::format("the host's RAM {}ran out on {}, and the kernel killed {}", kill.is_certain ? "" : "probably ",
                  process.host, victim),
      fmt::format(
          "{}hold less in RAM: use fewer data loader workers, or a smaller prefetch or cache",
          is_limited ? "ask for more (--mem in Slurm, --memory in Docker, limits.memory in Kubernetes), or " : ""));
  finding.confidence = proven_if(kill.is_certain);
  finding.evidence = {fmt::format("the out-of-memory killer's count for {} rose by {}",
                                  kill.is_of_cgroup ? "the job's cgroup" : "the whole host", kill.count)};
  if (is_limited)
    finding.evidence.push_back(fmt::format("the cgroup's limit is {}", byte_size(limit)));
  else if (kill.sample.host_memory > 0)
    finding.evidence.push_back(
        fmt::format("no cgroup limits the job; the host has {}", byte_size(kill.sample.host_memory)));
  return finding;
}

void check_logged_kill(const Process& process, Findings& found) {
  const Incident* incident = own_incident(process);
  const bool is_childs = incident != nullptr && incident->means(kChildDied);
  Finding finding =
      shortage(process, "memory", kNotKnown,
               fmt::format("the RAM that it may use ran out{}, and the kernel killed {}", on_host(process),
                           is_childs      ? "a child process"
                           : process.rank ? "this process"
                                          : name_of(process)),
               "ask for more (--mem in Slurm, --memory in Docker, limits.memory in Kubernetes), or hold less "
               "in RAM: use fewer data loader workers, or a smaller prefetch or cache");
  finding.culprits = {{&process}};
  finding.explains.standstills = {&process};
  found.push_back(incident != nullptr ? about({process, *incident}, finding) : finding);
}

void check_own_kill(const Analysis& analysis, const Process& process, Findings& found) {
  const bool was_killed = (process.signal == SIGKILL && process.fate == Fate::kFailed) ||
                          (process.fate == Fate::kVanished && analysis.job.stop == Stop::kNone);
  const auto kill = was_killed && !process.is_launcher ? memory_kill_of(analysis.job, process) : std::nullopt;
  if (!kill) return;
  Finding finding = out_of_ram(process, *kill, "this process");
  finding.culprits = {{&process}};
  if (const Call* last = process.last_call()) {
    finding.place = {&process, last->site};
    finding.evidence.emplace_back("the place shown is that of its last CUDA or NCCL call");
  }
  if (const Incident* incident = own_incident(process)) finding.explains.incidents = {incident};
  if (process.was_replaced)
    finding.severity = Severity::kNote;
  else
    finding.explains.standstills = {&process};
  found.push_back(std::move(finding));
}

// A DataLoader's or a pool's worker leaves no trace. If it is killed, its parent fails or waits for it for ever.
void check_child_kills(const Analysis& analysis, const Process& process, Findings& found) {
  for (const HostSample& death : process.host_evidence.samples) {
    const bool has_trace = std::ranges::count(process.child_events, death.child_pid, &ChildEvent::pid) != 0;
    if (death.child_signal != SIGKILL || (has_trace && process.is_launcher)) continue;
    const auto kill = memory_kill_of_child(analysis.job, process, death);
    if (!kill) continue;
    Finding finding = out_of_ram(process, *kill, fmt::format("its child process {}", death.child_pid));
    const auto follows = [&](const Incident& incident) {
      const int64_t delay_ns = incident.time_ns - death.time_ns;
      return incident.call == nullptr && delay_ns > -kSecond && (incident.means(kChildDied) || delay_ns < 10 * kSecond);
    };
    if (const auto incident = std::ranges::find_if(process.incidents, follows); incident != process.incidents.end())
      return found.push_back(about({process, *incident}, finding));
    finding.culprits = {{&process}};
    finding.severity = Severity::kNote;
    const bool has_stopped = !process.succeeded() && process.last_progress_ns() < death.time_ns + kLongWait &&
                             lived_since(analysis.job, process, death.time_ns) >= kLongWait;
    if (has_stopped) {
      finding.severity =
          analysis.timed_out(analysis.waits.waiting_for({&process}).waiters) ? Severity::kError : Severity::kWarning;
      finding.evidence.emplace_back("the process has done no GPU work since, and probably waits for that child");
      finding.explains.standstills = {&process};
    }
    return found.push_back(std::move(finding));
  }
}

std::optional<Finding> shared_memory(const Failing& failing, const HostSample& sample) {
  const Process& process = failing.process;
  const Incident& incident = failing.incident;
  const Space& space = sample.shared_memory;
  const bool is_nccls = incident.nccl_cause == kSegmentNotMade;
  const bool says_so = incident.means(kOutOfSharedMemory) || (is_nccls && incident.nccl_said->means(kDiskFull)) ||
                       (incident.means(kDiskFull) && is_nearly_full(space) && !is_nearly_full(sample.working_folder) &&
                        !is_nearly_full(sample.temporary_folder));
  // Touching a page that a full /dev/shm cannot back raises SIGBUS. The dead process's files have been freed since, so
  // /dev/shm need not look full.
  const bool had_bus_error = incident.means(kBusError) || (process.signal == SIGBUS && !process.members.empty()) ||
                             (incident.means(kChildDied) && std::ranges::count(process.host_evidence.samples, SIGBUS,
                                                                               &HostSample::child_signal) != 0);
  const bool is_scarce = !process.provenance.is_traced || (space.free >= 0 && space.free <= int64_t{2} << 30);
  const bool is_likely =
      is_scarce && (had_bus_error ||
                    (is_nccls && (incident.nccl_returned(nccl_result::kSystemError) || !process.provenance.is_traced)));
  if (!says_so && !is_likely) return std::nullopt;
  const bool is_taken = space.total > int64_t{2} << 30;
  Finding finding =
      shortage(process, "shared-memory", space.total,
               fmt::format("/dev/shm{} is {}too small for {}{}", on_host(process), says_so ? "" : "probably ",
                           is_nccls ? "NCCL's buffers" : "what the job puts there",
                           space.total > 0 ? ": it holds " + byte_size(space.total) : ""),
               is_taken ? "remove what earlier jobs left in /dev/shm, or enlarge it"
                        : "enlarge it: --shm-size=8g or --ipc=host in Docker, or an emptyDir with `medium: Memory` at "
                          "/dev/shm in Kubernetes");
  finding.fix += is_nccls ? "; NCCL_SHM_DISABLE=1 does without it, more slowly"
                          : "; fewer data loader workers or smaller batches need less";
  finding.confidence = proven_if(says_so);
  if (space.total > 0) finding.evidence.push_back(fmt::format("just after the failure, it had {}", describe(space)));
  return finding;
}

std::optional<Finding> descriptors(const Failing& failing, const HostSample& sample) {
  if (!failing.incident.means(kTooManyFiles) && failing.incident.nccl_cause != kTooManyFiles) return std::nullopt;
  Finding finding = shortage(
      failing.process, "descriptors", sample.descriptor_limit,
      fmt::format("the process ran out of file descriptors{}",
                  is_finite(sample.descriptor_limit) ? ": its limit is " + with_commas(sample.descriptor_limit) : ""),
      "raise the limit with `ulimit -n` in the job's script; if the count grows with every step, close files, and copy "
      "the tensors that you keep from a data loader");
  if (sample.descriptors >= 0)
    finding.evidence.push_back(fmt::format("just after the failure, it had {} open", with_commas(sample.descriptors)));
  return finding;
}

std::optional<Finding> locked_memory(const Failing& failing, const HostSample& sample) {
  if (failing.incident.nccl_cause != kRegistrationRefused || !is_finite(sample.locked_limit)) return std::nullopt;
  return shortage(
      failing.process, "locked-memory", sample.locked_limit,
      fmt::format("InfiniBand could not lock memory: the process may lock only {}", byte_size(sample.locked_limit)),
      "set `ulimit -l unlimited`, or --ulimit memlock=-1 in Docker; Slurm copies the limit from the host where "
      "the job was submitted, unless srun has --propagate=NONE");
}

std::optional<Finding> disk(const Failing& failing, const HostSample& sample) {
  const bool is_full = is_nearly_full(sample.working_folder) || is_nearly_full(sample.temporary_folder);
  const bool says_so = failing.incident.means(kDiskFull);
  if (!says_so && !(failing.incident.means(kWriteFailed) && is_full)) return std::nullopt;
  Finding finding = shortage(
      failing.process, "disk", kNotKnown,
      fmt::format("a disk{} is {}full, or its quota used up", on_host(failing.process), says_so ? "" : "probably "),
      "free some space, keep fewer checkpoints, or write to another disk");
  finding.confidence = proven_if(says_so);
  if (sample.working_folder.total > 0)
    finding.evidence.push_back(fmt::format("the working folder has {}", describe(sample.working_folder)));
  if (sample.temporary_folder.total > 0)
    finding.evidence.push_back(fmt::format("the folder for temporary files has {}", describe(sample.temporary_folder)));
  if (!is_full && !finding.evidence.empty())
    finding.evidence.emplace_back("so it is another disk, to which the line shown writes, or a quota");
  return finding;
}

std::optional<Finding> address_space(const Failing& failing, const HostSample& sample) {
  if (!failing.incident.means(kOutOfHostMemory) || !is_finite(sample.address_limit)) return std::nullopt;
  Finding finding = shortage(
      failing.process, "address-space", sample.address_limit,
      fmt::format("the process probably ran out of address space: its limit is {}", byte_size(sample.address_limit)),
      "lift the limit with `ulimit -v unlimited`; CUDA reserves far more addresses than it uses memory");
  finding.confidence = Confidence::kProbable;
  return finding;
}

std::optional<Finding> pinned_memory(const Failing& failing, const HostSample& sample) {
  const Incident& incident = failing.incident;
  if (!incident.call_returned(cuda_result::kOutOfMemory) || incident.call->as<Call::Block>().kind != Memory::kPinned)
    return std::nullopt;
  return shortage(
      failing.process, "pinned-memory", sample.memory_limit,
      fmt::format("{} could not pin {} of RAM; it is not the GPU that is full", failing.process.host,
                  byte_size(incident.call->as<Call::Block>().size)),
      "pin less at a time, such as with pin_memory=False or fewer data loader workers, or give the job more RAM");
}

void check_incident(const Analysis& analysis, const Failing& failing, Findings& found) {
  const Incident& incident = failing.incident;
  // The shim samples the host just after each failure.
  const HostSample& sample = failing.process.host_evidence.sample_at(incident.time_ns);
  for (const auto explain : {descriptors, shared_memory, locked_memory, disk, address_space, pinned_memory}) {
    std::optional<Finding> finding = explain(failing, sample);
    if (!finding) continue;
    if (incident.nccl_said != nullptr && incident.nccl_said != incident.failure() &&
        !incident.nccl_said->message.empty())
      finding->evidence.push_back(fmt::format("NCCL's last error: {}", first_line(incident.nccl_said->message)));
    else if (incident.failure() != nullptr && failing.process.provenance.is_traced)
      finding->evidence.push_back(describe(*incident.failure()));
    *finding = about(failing, std::move(*finding));
    add_traceback(analysis, failing, *finding);
    return found.push_back(std::move(*finding));
  }
}

Findings check(const Analysis& analysis) {
  Findings found;
  for (const auto& process : analysis.job.processes) {
    check_own_kill(analysis, *process, found);
    check_child_kills(analysis, *process, found);
    if (process->met_memory_killer) check_logged_kill(*process, found);
  }
  for (const Failing& failing : analysis.own_incidents()) check_incident(analysis, failing, found);
  for (const Failing& failing : analysis.logged_incidents()) check_incident(analysis, failing, found);
  return found;
}

}  // namespace

extern const Rule kRule{
    .name = "host-limit",
    .meaning =
        "The host ran out of something: RAM, /dev/shm, locked or pinned memory, address space, file descriptors or "
        "disk. RAM is named only if the kernel's count of out-of-memory kills rose when a process died, or a log says "
        "so. A kill that "
        "the job got past is a note.",
    .example = "In a container with 64 MB of /dev/shm, a DataLoader worker dies of a bus error on its first batch.",
    .fix = "Raise the limit that the finding names, or use less.",
    .data =
        "resource (memory, shared-memory, locked-memory, pinned-memory, address-space, descriptors or disk), host, "
        "limit",
    .depth = Depth::kSetUp,
    .means_hang = true,
    .reads_logs = true,
    .may_be_the_machines = true,
    .check = check};

}  // namespace gputrace::rules::host_limit
