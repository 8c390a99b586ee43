// Hosts, their physical GPUs, and which process reaches each by which ordinal.
#include <algorithm>

#include "tools/html/sections.hpp"

namespace gputrace {
namespace {

struct Gpu {
  Device device;
  std::set<int> ordinals;  // By which some process sees it.
  Json users = Json::array();
};

struct Host {
  std::string_view name;
  std::map<std::string, Gpu> gpus;  // By UUID, since containers renumber.
  Json processes = Json::array();

  Gpu& gpu(const Device& device) {
    const std::string_view uuid = device.uuid;
    Gpu& known = gpus[uuid.empty() ? fmt::format("{} {}", device.smi_index, device.ordinal) : std::string(uuid)];
    if (known.device.name.empty() || known.device.smi_index < 0) known.device = device;
    return known;
  }
};

bool works_on(const Process& process, int ordinal) {
  return process.used(ordinal) || std::any_of(process.members.begin(), process.members.end(),
                                              [&](const Member& member) { return member.device == ordinal; });
}

void add_process(const Process& process, const Roles& roles, Host& host) {
  const size_t index = host.processes.size();
  host.processes.push_back({{"name", process.is_launcher ? "launcher" : name_of(process)},
                            {"pid", process.pid},
                            {"launcher", process.is_launcher},
                            {"role", roles.of(process)},
                            {"ending", ending_of(process)},
                            {"launches", process.launch_count},
                            {"collectives", process.collective_count}});
  for (const Device& device : process.physical) host.gpu(device);
  const auto first_blamed = roles.blamed_gpus.lower_bound({&process, 0});
  const bool names_a_gpu = first_blamed != roles.blamed_gpus.end() && first_blamed->first == &process;
  for (const Device& device : process.devices) {
    Gpu& gpu = host.gpu(device);
    gpu.ordinals.insert(device.ordinal);
    const bool blamed = roles.blamed_gpus.contains({&process, device.ordinal});
    if (!blamed && !works_on(process, device.ordinal)) continue;
    gpu.users.push_back({{"process", index},
                         {"ordinal", device.ordinal},
                         {"role", names_a_gpu && !blamed ? "fine" : roles.of(process)}});
  }
  // All that is known of an untraced process is where NVML lists it.
  if (!process.devices.empty() || !process.sighting) return;
  for (const Sighting::HeldGpu& held : process.sighting->gpus) {
    const Device device{.smi_index = held.smi_index, .uuid = held.uuid};
    host.gpu(device).users.push_back({{"process", index}, {"ordinal", nullptr}, {"role", roles.of(process)}});
  }
}

Json host_json(const Host& host) {
  std::vector<const Gpu*> in_order;
  in_order.reserve(host.gpus.size());
  for (const auto& [uuid, gpu] : host.gpus) in_order.push_back(&gpu);
  std::stable_sort(in_order.begin(), in_order.end(), [](const Gpu* a, const Gpu* b) {
    return std::pair(a->device.smi_index, a->device.ordinal) < std::pair(b->device.smi_index, b->device.ordinal);
  });
  Json gpus = Json::array();
  for (const Gpu* gpu : in_order) {
    const Device& device = gpu->device;
    gpus.push_back({{"index", device.smi_index >= 0 ? Json(device.smi_index) : Json()},
                    {"name", device.name},
                    {"sm", device.sm},
                    {"memory", device.total_bytes != 0 ? byte_size(device.total_bytes) : ""},
                    {"uuid", device.uuid},
                    {"pci", device.pci_bus_id},
                    {"ordinals", gpu->ordinals},
                    {"users", gpu->users}});
  }
  return {{"name", host.name}, {"gpus", gpus}, {"processes", host.processes}};
}

}  // namespace

Json machines_json(const Report& report, const Roles& roles) {
  std::vector<Host> hosts;
  std::map<std::string_view, size_t> index_of;
  for (const auto& process : report.job->processes) {
    if (!process->provenance.is_traced) continue;
    const auto [known, is_new] = index_of.try_emplace(process->host, hosts.size());
    if (is_new) hosts.push_back({process->host});
    add_process(*process, roles, hosts[known->second]);
  }
  Json listed = Json::array();
  for (const Host& host : hosts) listed.push_back(host_json(host));
  return listed;
}

}  // namespace gputrace
