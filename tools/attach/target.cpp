#include "tools/attach/target.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <filesystem>

#include "analyzers/knowledge/knowledge.hpp"
#include "tracer/format/hash.hpp"
#include "tracer/format/snapshot.hpp"
#include "tracer/writer/clock.hpp"
#include "tracer/writer/run_identity.hpp"

namespace gputrace {
namespace {

namespace fs = std::filesystem;

// Whether the trace was started by an injection. Reads only the first definitions, where the LateStart record is.
bool is_late_trace(const std::string& path) {
  constexpr uint64_t kFirstBytes = 64 << 10;
  const Descriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  wire::Header header{};
  const auto read = [&](uint64_t offset, std::span<char> into) {
    return std::max<ssize_t>(pread(file.get(), into.data(), into.size(), static_cast<off_t>(offset)), 0);
  };
  if (!read_header(file.get(), header)) return false;
  const Trace start(path, read, header.definitions.offset + kFirstBytes,
                    [](const wire::Header&) { return Liveness::kEnded; });
  return !start.all<wire::LateStart>().empty();
}

// Rank and run follow from the variables exactly as they do in the shim, which reads its own environment.
void identify_from(std::vector<std::string>& environment, wire::Identity& identity) {
  std::vector<char*> entries(environment.size() + 1);
  std::transform(environment.begin(), environment.end(), entries.begin(),
                 [](std::string& text) { return text.data(); });
  char** const own = std::exchange(environ, entries.data());
  identify_rank(identity);
  set_field(identity.run_id, shared_run_id().view());
  environ = own;
}

using Children = std::multimap<int, int>;

Children all_children() {
  Children children;
  for (const int pid : numbered_entries("/proc")) {
    if (const auto status = process_status(pid); status && pid != getpid()) children.emplace(status->parent, pid);
  }
  return children;
}

// Importing a framework loads CUDA's libraries, but libcuda.so is loaded only at the first CUDA call.
bool has_driver(const Target& target) {
  return std::ranges::any_of(target.files,
                             [](const MappedFile& file) { return base_name(file.path).starts_with("libcuda.so"); });
}

// Whether the worker got a rank of its own. Under srun, torchrun has its node's rank, which may equal that of its only
// worker.
bool was_given_rank(const Target& worker, const Target& root) {
  const bool has_own_launcher = worker.variable("TORCHELASTIC_RUN_ID") != root.variable("TORCHELASTIC_RUN_ID");
  return worker.identity.rank >= 0 && (worker.identity.rank != root.identity.rank || has_own_launcher);
}

// DataLoader workers inherit their parent's rank, as mp.spawn's workers do, but do not start CUDA themselves.
bool is_loader_worker(const Target& child, const Target& parent) {
  if (!child.trace_path.empty()) return false;
  const bool is_fork = child.arguments == parent.arguments;
  if (is_fork) return !has_driver(child) || has_driver(parent);
  return parent.identity.rank >= 0 && !has_driver(child);
}

// Workers that choose their own ranks, as under mp.spawn, all inherit the root's rank variables, so ignore those.
void forget_rank(std::vector<Target>& workers, const Target& root) {
  for (Target& worker : workers) {
    if (root.identity.rank < 0 || worker.identity.rank != root.identity.rank) continue;
    worker.identity.rank = worker.identity.local_rank = worker.identity.world_size = -1;
    worker.identity.rendezvous = 0;
  }
}

std::vector<Target> workers_under(const Target& root, const Children& children) {
  std::vector<Target> below;
  for (auto [child, end] = children.equal_range(root.pid); child != end; ++child) {
    try {
      for (Target& worker : workers_under(Target(child->second), children)) below.push_back(std::move(worker));
    } catch (const InputError&) {
      // Helpers come and go. If this was a rank, the report lists it as missing.
      continue;
    }
  }
  const int rank = root.identity.rank;
  if (std::ranges::any_of(below, [&](const Target& other) { return was_given_rank(other, root); })) return below;
  if (!root.uses_gpu_libraries()) {
    const auto users = std::ranges::count_if(below, &Target::uses_gpu_libraries);
    if (users > 1) forget_rank(below, root);
    return users > 0 || rank < 0 ? below : std::vector{root};
  }
  std::erase_if(below, [&](const Target& other) { return is_loader_worker(other, root); });
  forget_rank(below, root);
  below.insert(below.begin(), root);
  return below;
}

auto world_of(const Target& target) { return std::pair(target.identity.world_size, target.identity.rendezvous); }

bool are_of_one_job(const Target& one, const Target& other) {
  const std::string_view run = field_text(one.identity.run_id);
  const auto slurm_job = one.variable("SLURM_JOB_ID");
  return one.found_under == other.found_under || (!run.empty() && run == field_text(other.identity.run_id)) ||
         (slurm_job && slurm_job == other.variable("SLURM_JOB_ID"));
}

}  // namespace

std::vector<MappedFile> mapped_files(int pid) {
  const std::string maps = read_proc(pid, "maps");
  std::vector<MappedFile> files;
  for (std::string_view rest = maps; !rest.empty();) {
    std::string_view line = take_until(rest, '\n');
    const uint64_t start = parse_integer<uint64_t>(take_until(line, '-'), 16).value_or(0);
    const uint64_t end = parse_integer<uint64_t>(take_until(line, ' '), 16).value_or(0);
    const std::string_view rights = take_until(line, ' ');
    std::string_view path = slice(line, line.find_first_of("/["));
    if (!path.starts_with('/') && path != "[vdso]") continue;
    constexpr std::string_view kDeleted = " (deleted)";
    const bool deleted = path.ends_with(kDeleted);
    if (deleted) path.remove_suffix(kDeleted.size());
    if (files.empty() || files.back().path != path) {
      files.push_back({std::string(path), start, end,
                       deleted ? fmt::format("/proc/{}/map_files/{:x}-{:x}", pid, start, end)
                               : fmt::format("/proc/{}/root{}", pid, path),
                       false, rights.ends_with('s') && !deleted});
    }
    files.back().end = end;
    files.back().has_code |= contains(rights, "x");
  }
  return files;
}

std::string trace_among(const std::vector<MappedFile>& files, uint64_t process_start) {
  for (const MappedFile& file : files) {
    // Opening a device can have effects.
    std::error_code error;
    if (!file.is_shared || !fs::is_regular_file(file.readable_path, error)) continue;
    const Descriptor opened(open(file.readable_path.c_str(), O_RDONLY | O_CLOEXEC));
    wire::Header header{};
    if (opened && read_header(opened.get(), header) && header.identity.process_start == process_start)
      return fs::equivalent(file.path, file.readable_path, error) ? file.path : file.readable_path;
  }
  return "";
}

Target::Target(int process) : pid(process) {
  const auto status = process_status(pid);
  if (!status) {
    throw InputError(fmt::format(
        "there is no process {} here; a container has its own numbers, so give the pid as `ps` shows it in this shell",
        pid));
  }
  if (status->state == 'Z') throw InputError(fmt::format("process {} has already exited", pid));
  identify_machine(identity);
  identity.pid = pid;
  identity.parent_pid = status->parent;
  identity.process_start = status->start;
  if (!Descriptor(open(proc_path(pid, "maps").c_str(), O_RDONLY | O_CLOEXEC)))
    throw InputError(is_alive() ? explain_refusal(pid) : fmt::format("process {} has already exited", pid));
  arguments = read_proc(pid, "cmdline");
  const std::string variables = read_proc(pid, "environ");
  for (std::string_view rest = variables; !rest.empty();) environment.emplace_back(take_until(rest, '\0'));
  files = mapped_files(pid);
  trace_path = trace_among(files, status->start);
  has_whole_trace = !trace_path.empty() && !is_late_trace(trace_path);
  identify_from(environment, identity);
  identity.nonce = mix(hash_text(identity.host, hash_text(identity.boot_id)), status->start);
  identity.run_started_ns = clock_ns(CLOCK_REALTIME) - clock_ns(CLOCK_BOOTTIME) +
                            static_cast<int64_t>(status->start) * (kSecond / sysconf(_SC_CLK_TCK));
}

bool Target::is_alive() const {
  const auto status = process_status(pid);
  return status && status->start == identity.process_start && status->state != 'Z';
}

bool Target::uses_gpu_libraries() const {
  return !trace_path.empty() ||
         std::any_of(files.begin(), files.end(), [](const MappedFile& file) { return is_gpu_library(file.path); });
}

std::optional<std::string_view> Target::variable(std::string_view name) const {
  for (std::string_view entry : environment) {
    if (take_until(entry, '=') == name) return entry;
  }
  return std::nullopt;
}

std::vector<Target> find_workers(const std::vector<int>& pids) {
  const Children children = all_children();
  std::vector<Target> workers;
  for (const int pid : pids) {
    const Target named(pid);
    std::vector<Target> found = workers_under(named, children);
    if (found.empty()) found.push_back(named);
    for (Target& worker : found) {
      worker.found_under = pid;
      if (std::none_of(workers.begin(), workers.end(), [&](const Target& known) { return known.pid == worker.pid; }))
        workers.push_back(std::move(worker));
    }
  }
  return workers;
}

void refuse_several_jobs(const std::vector<Target>& workers) {
  std::multimap<int, const Target*> by_rank;
  for (const Target& worker : workers) {
    if (worker.identity.rank < 0 || !worker.trace_path.empty()) continue;
    for (auto [same, end] = by_rank.equal_range(worker.identity.rank); same != end; ++same) {
      const Target& other = *same->second;
      if (world_of(other) != world_of(worker) && are_of_one_job(other, worker)) continue;
      throw InputError(fmt::format("processes {} and {} are both rank {}; attach to the launcher of one job", other.pid,
                                   worker.pid, worker.identity.rank));
    }
    by_rank.emplace(worker.identity.rank, &worker);
  }
}

std::vector<int> processes_of_slurm_job(std::string_view job_id) {
  const std::string wanted = fmt::format("{0}SLURM_JOB_ID={1}{0}", '\0', job_id);
  std::vector<int> members, outermost;
  for (const int pid : numbered_entries("/proc")) {
    if (pid == getpid() || !contains('\0' + read_proc(pid, "environ"), wanted)) continue;
    const std::vector<MappedFile> files = mapped_files(pid);
    if (std::any_of(files.begin(), files.end(), [](const MappedFile& file) { return is_gpu_library(file.path); }))
      members.push_back(pid);
  }
  std::copy_if(members.begin(), members.end(), std::back_inserter(outermost), [&](int pid) {
    return std::count(members.begin(), members.end(), process_status(pid).value_or(ProcessStatus{}).parent) == 0;
  });
  return outermost;
}

std::vector<int> descendants_of(int pid) {
  const Children children = all_children();
  std::vector<int> family{pid};
  for (size_t i = 0; i < family.size() && i <= children.size(); ++i) {
    for (auto [child, end] = children.equal_range(family[i]); child != end; ++child) family.push_back(child->second);
  }
  return {family.begin() + 1, family.end()};
}

std::string read_proc(int pid, std::string_view entry) {
  const Descriptor file(open(proc_path(pid, entry).c_str(), O_RDONLY | O_CLOEXEC));
  std::string text;
  char buffer[8192];
  for (ssize_t size = 0; file && (size = read(file.get(), buffer, sizeof buffer)) > 0;) text.append(buffer, size);
  return text;
}

std::string_view status_field(std::string_view status, std::string_view name) {
  while (!status.empty()) {
    if (std::string_view line = take_until(status, '\n'); take_until(line, ':') == name) return slice(line, 1);
  }
  return {};
}

std::vector<int> numbered_entries(const std::string& folder) {
  std::vector<int> numbers;
  const Descriptor opened(open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  for_each_entry(opened.get(), [&](const char* name) {
    if (const auto number = parse_integer(name)) numbers.push_back(*number);
    return true;
  });
  return numbers;
}

std::string explain_refusal(int pid) {
  if (const auto now = process_status(pid); !now || now->is_exiting)
    return fmt::format("process {} has just exited", pid);
  const std::string status = read_proc(pid, "status");
  if (const int tracer = parse_integer(status_field(status, "TracerPid")).value_or(0); tracer != 0)
    return fmt::format("process {} is held by a debugger, process {}; detach that first", pid, tracer);
  std::string_view users = status_field(status, "Uid");
  if (const auto owner = parse_integer<uid_t>(take_until(users, '\t')); owner && *owner != geteuid() && geteuid() != 0)
    return fmt::format("process {} belongs to user {}; run gputrace as that user, or with sudo", pid, *owner);
  char buffer[8];
  const std::string_view scope = slice(read_small_file("/proc/sys/kernel/yama/ptrace_scope", buffer), 0, 1);
  if (scope == "3")
    return fmt::format("kernel.yama.ptrace_scope is 3, which forbids looking into process {} until a reboot", pid);
  return fmt::format(
      "there is no right to trace process {}: {}use sudo, or in a container add the SYS_PTRACE capability (docker run "
      "--cap-add SYS_PTRACE)",
      pid, scope.empty() || scope == "0" ? "" : fmt::format("kernel.yama.ptrace_scope is {}; set it to 0, ", scope));
}

}  // namespace gputrace
