#include "tracer/inspect/host_resources.hpp"

#include <sys/resource.h>
#include <sys/statfs.h>
#include <sys/sysinfo.h>

#include <cerrno>
#include <ctime>

#include "tracer/format/hash.hpp"
#include "tracer/inspect/mounts.hpp"

namespace gputrace {
namespace {

// The files of one version of the memory controller.
struct Controller {
  std::string_view root;
  std::string_view kills;
  std::string_view limit;
  std::string_view peak;
};

constexpr Controller kVersion1{"/sys/fs/cgroup/memory", "memory.oom_control", "memory.limit_in_bytes",
                               "memory.max_usage_in_bytes"};
constexpr Controller kVersion2{"/sys/fs/cgroup", "memory.events", "memory.max", "memory.peak"};

// The number after `key` at the start of a line.
int64_t number_in(const char* path, std::string_view key) {
  int64_t number = kNotKnown;
  const Descriptor file(open(path, O_RDONLY | O_CLOEXEC));
  for_each_line(file.get(), [&](std::string_view line) {
    if (!line.starts_with(key)) return true;
    // Version 1 writes "no limit" as the largest number of whole pages.
    constexpr int64_t kBeyondAnyHost = int64_t{1} << 60;
    number = line == "max" ? kUnlimited : parse_integer<int64_t>(slice(line, key.size())).value_or(kNotKnown);
    if (number > kBeyondAnyHost) number = kUnlimited;
    return false;
  });
  return number;
}

// Reads the nearest cgroup's OOM-kill counter, and the lowest limit of it and its ancestors. In a container, the
// process's own cgroup may be mounted as the root.
void read_cgroup(const Controller& controller, std::string_view own_path, HostSample& sample) {
  for (std::string_view path = own_path;; path = slice(path, 0, path.rfind('/'))) {
    const auto read = [&](std::string_view file, std::string_view key) {
      PathText name;
      return number_in((name << controller.root << path << '/' << file).c_str(), key);
    };
    if (sample.cgroup == 0 && (sample.cgroup_kills = read(controller.kills, "oom_kill ")) != kNotKnown)
      sample.cgroup = hash_text(own_path) | 1;
    const int64_t limit = read(controller.limit, "");
    if (limit != kNotKnown && (sample.memory_limit == kNotKnown || limit < sample.memory_limit)) {
      sample.memory_limit = limit;
      sample.memory_peak = read(controller.peak, "");
    }
    if (!contains(path, "/")) return;
  }
}

void read_memory(HostSample& sample) {
  char buffer[2048];
  const std::string_view cgroups = read_small_file("/proc/self/cgroup", buffer);
  for (const Controller* controller : {&kVersion1, &kVersion2}) {
    for (std::string_view lines = cgroups; !lines.empty() && sample.cgroup == 0;) {
      std::string_view line = take_until(lines, '\n');
      take_until(line, ':');
      const std::string_view names = take_until(line, ':');
      if (controller == &kVersion1 ? contains(names, "memory") : names.empty()) read_cgroup(*controller, line, sample);
    }
  }
  sample.host_kills = number_in("/proc/vmstat", "oom_kill ");
  if (struct sysinfo system{}; sysinfo(&system) == 0)
    sample.host_memory = static_cast<int64_t>(system.totalram * system.mem_unit);
}

Space space_of(const char* path) {
  struct statfs system {};
  if (statfs(path, &system) != 0 || system.f_blocks == 0) return {};
  return {static_cast<int64_t>(system.f_blocks * system.f_bsize),
          static_cast<int64_t>(system.f_bavail * system.f_bsize)};
}

int64_t limit_of(int resource) {
  rlimit limit{};
  if (getrlimit(resource, &limit) != 0) return kNotKnown;
  return limit.rlim_cur == RLIM_INFINITY ? kUnlimited : static_cast<int64_t>(limit.rlim_cur);
}

int64_t count_entries(const Descriptor& folder) {
  int64_t count = 0;
  for_each_entry(folder.get(), [&](const char* name) {
    count += name[0] != '.' ? 1 : 0;
    return true;
  });
  return count;
}

int64_t count_descriptors(int64_t limit) {
  const Descriptor folder(open("/proc/self/fd", O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  if (!folder) return errno == EMFILE ? limit : kNotKnown;
  return count_entries(folder) - 1;
}

uint32_t features_of(const Mounts& mounts) {
  const auto exists = [](const char* path) { return access(path, F_OK) == 0; };
  PathText mps;
  const char* pipes = variable("CUDA_MPS_PIPE_DIRECTORY");
  mps << (pipes != nullptr ? pipes : "/tmp/nvidia-mps") << "/control";
  uint32_t features = 0;
  if (mps.view().starts_with('/') && mounts.is_local(mps.view()) && exists(mps.c_str())) features |= kRunsMps;
  if (exists("/dev/nvidiactl")) features |= kHasControlDevice;
  if (exists("/dev/nvidia-uvm")) features |= kHasUvmDevice;
  if (exists("/dev/dxg")) features |= kIsWsl;
  if (count_entries(Descriptor(open("/sys/class/iommu", O_RDONLY | O_DIRECTORY | O_CLOEXEC))) > 0)
    features |= kHasIommu;
  return features;
}

}  // namespace

HostSample sample_host() {
  timespec now{};
  clock_gettime(CLOCK_REALTIME, &now);
  HostSample sample{.time_ns = now.tv_sec * 1'000'000'000 + now.tv_nsec,
                    .shared_memory = space_of("/dev/shm"),
                    .locked_limit = limit_of(RLIMIT_MEMLOCK),
                    .address_limit = limit_of(RLIMIT_AS),
                    .descriptor_limit = limit_of(RLIMIT_NOFILE)};
  sample.descriptors = count_descriptors(sample.descriptor_limit);
  // Without a free descriptor, the mount table cannot be read to tell which paths are local.
  if (sample.descriptors == kNotKnown || sample.descriptors == sample.descriptor_limit) return sample;
  read_memory(sample);
  const Mounts mounts;
  sample.features = features_of(mounts);
  const auto local_space = [&](const char* path) {
    return path[0] == '/' && mounts.is_local(path) ? space_of(path) : Space{};
  };
  if (char path[1024]; syscall(SYS_getcwd, path, sizeof path) > 0) sample.working_folder = local_space(path);
  sample.temporary_folder = local_space(variable("TMPDIR") != nullptr ? variable("TMPDIR") : "/tmp");
  return sample;
}

}  // namespace gputrace
