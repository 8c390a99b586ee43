// Versions, libraries, settings, hosts and GPUs.
#include <algorithm>

#include "analyzers/compare/differences.hpp"
#include "analyzers/describe/ranks.hpp"
#include "analyzers/describe/versions.hpp"
#include "analyzers/knowledge/installed_code.hpp"

namespace gputrace {
namespace {

using Kind = Difference::Kind;
using Values = std::map<std::string, std::set<std::string>>;

std::string listed(const std::set<std::string>& values) { return join({values.begin(), values.end()}, ", ", 4); }

// Over all workers.
Values collect(const Job& job, void (*add)(const Process&, Values&)) {
  Values values;
  for (const auto& process : job.processes) {
    if (!process->is_launcher && !process->is_wrapper) add(*process, values);
  }
  return values;
}

// Something that only one run has is a difference only if `if_lacking` is set, since a run that failed early has not
// reached everything.
void add_differing(Kind kind, Values good, Values bad, bool if_lacking, Differences& differences) {
  for (const auto& [name, values] : good) bad.try_emplace(name);
  for (const auto& [name, values] : bad) {
    const std::set<std::string>& before = good[name];
    if (before != values && (if_lacking || (!before.empty() && !values.empty())))
      differences.push_back({kind, name, listed(before), listed(values)});
  }
}

Values versions(const Job& job) {
  Values values;
  for (const Version& version : versions_of(job)) {
    if (!version.numbers.empty()) values[std::string(version.title)] = {version.numbers};
  }
  return values;
}

// Libraries are keyed by their name without the version, so that libcudnn.so.8 is compared with libcudnn.so.9. The
// user's own libraries are left out, because they are rebuilt all the time.
void add_libraries(const Process& process, Values& values) {
  for (const auto& [id, library] : process.stacks.libraries) {
    const std::string_view file = base_name(library.path);
    if (!is_system_library(library.path) && !is_installed(library.path)) continue;
    std::string build;
    for (const char byte : slice(library.build_id, 0, 4)) build += fmt::format("{:02x}", static_cast<uint8_t>(byte));
    values[std::string(slice(file, 0, file.find('.')))].insert(
        build.empty() ? std::string(file) : fmt::format("{} (build {})", file, build));
  }
}

// False for variables that give a process's rank or placement, which differ between any two runs.
bool is_setting(std::string_view name) {
  constexpr std::string_view kPlacements[] = {"RANK", "WORLD_SIZE",      "SLURM_",     "OMPI_",
                                              "PMI_", "VISIBLE_DEVICES", "NCCL_HOSTID"};
  return std::ranges::none_of(kPlacements, [&](std::string_view part) { return contains(name, part); }) ||
         name == "NCCL_MULTI_RANK_GPU_ENABLE";
}

void add_settings(const Process& process, Values& values) {
  for (const auto& [name, value] : process.variables) {
    if (is_setting(name)) values[name].insert(value.empty() ? "\"\"" : value);
  }
}

void add_machine(const Process& process, Values& values) {
  for (const Device& device : process.devices) {
    if (process.used(device.ordinal))
      values["GPU model"].insert(fmt::format("{} ({})", device.name, byte_size(device.total_bytes)));
  }
  if (process.start() != nullptr) values["GPUs that a process sees"].insert(std::to_string(process.device_count()));
  const HostSample& host = process.host_evidence.sample_at(0);
  const auto add_limit = [&](const char* name, int64_t bytes) {
    if (bytes >= 0) values[name].insert(bytes == kUnlimited ? "unlimited" : byte_size(bytes));
  };
  add_limit("memory limit", host.memory_limit);
  add_limit("size of /dev/shm", host.shared_memory.total);
  add_limit("locked-memory limit", host.locked_limit);
}

void add_places(const Process& process, Values& values) {
  values["hosts"].insert(process.host);
  for (const Device& device : process.devices) {
    if (process.used(device.ordinal)) values["GPUs"].insert(device.uuid);
  }
}

// Any two runs may land on different hosts, so placement matters only for a rank that the report accuses.
void add_placement(const Side& good, const Side& bad, const std::vector<Twins>& twins, Differences& differences) {
  Values before = collect(good.job, add_places), after = collect(bad.job, add_places);
  for (const Twins& pair : twins) {
    if (std::ranges::count(bad.suspects, &pair.bad) == 0) break;
    Values own, earlier;
    add_places(pair.bad, own);
    add_places(pair.good, earlier);
    const char* name = before["hosts"].contains(pair.bad.host) ? "GPUs" : "hosts";
    if (std::ranges::includes(before[name], own[name])) continue;
    differences.push_back({Kind::kMachine, fmt::format("where the accused {} ran", name_of(pair.bad)),
                           listed(earlier[name]), listed(own[name])});
    break;
  }
  const char* name = before["hosts"] == after["hosts"] ? "GPUs" : "hosts";
  std::set<std::string> gone, added;
  std::ranges::set_difference(before[name], after[name], std::inserter(gone, gone.end()));
  std::ranges::set_difference(after[name], before[name], std::inserter(added, added.end()));
  if (gone != added)
    differences.push_back(
        {Kind::kMachine, fmt::format("{} of one run alone", name), listed(gone), listed(added), false});
}

}  // namespace

void compare_setups(const Side& good, const Side& bad, const std::vector<Twins>& twins, Comparison& comparison) {
  Differences& differences = comparison.differences;
  const auto add = [&](Kind kind, void (*collector)(const Process&, Values&), bool if_lacking) {
    add_differing(kind, collect(good.job, collector), collect(bad.job, collector), if_lacking, differences);
  };
  add_differing(Kind::kVersion, versions(good.job), versions(bad.job), false, differences);
  add(Kind::kLibrary, add_libraries, false);
  add(Kind::kSetting, add_settings, true);
  const auto size_of = [](const Job& job) {
    return Values{{"ranks", {std::to_string(std::max(job.rank_count(), 1))}},
                  {"number of hosts", {std::to_string(job.hosts.size())}}};
  };
  add_differing(Kind::kMachine, size_of(good.job), size_of(bad.job), false, differences);
  add(Kind::kMachine, add_machine, false);
  add_placement(good, bad, twins, differences);
}

}  // namespace gputrace
