#include "launcher/host_files.h"

#include <sched.h>
#include <sys/mount.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <fstream>

#include "common/machine.h"

namespace sim {
namespace {

namespace fs = std::filesystem;

void require(bool done, const std::string& subject) {
  if (done) return;
  std::fprintf(stderr, "simulate: cannot replace %s: %s\n", subject.c_str(), std::strerror(errno));
  std::exit(2);
}

// What another rank of this host has made already stays.
void make_file(const fs::path& path, const std::string& text) {
  fs::create_directories(path.parent_path());
  if (!fs::exists(path)) std::ofstream(path) << text;
}

void enter_own_mounts() {
  static bool has_entered = false;
  if (has_entered) return;
  has_entered = true;
  const std::string user = std::to_string(getuid()), group = std::to_string(getgid());
  if (unshare(CLONE_NEWNS) != 0) {
    require(unshare(CLONE_NEWUSER | CLONE_NEWNS) == 0, "the mounts");
    std::ofstream("/proc/self/setgroups") << "deny";
    std::ofstream("/proc/self/uid_map") << user << ' ' << user << " 1";
    std::ofstream("/proc/self/gid_map") << group << ' ' << group << " 1";
  }
  require(mount(nullptr, "/", nullptr, MS_REC | MS_PRIVATE, nullptr) == 0, "the mounts");
}

void cover(const char* target, const fs::path& with) {
  enter_own_mounts();
  require(mount(with.c_str(), target, nullptr, MS_BIND | MS_REC, nullptr) == 0, target);
}

// "v2:512", in MiB. The files lie at the root, as they do inside a container.
void make_cgroup(const fs::path& folder, const std::string& text) {
  const auto fields = split(text, ':');
  errno = EINVAL;
  require(fields.size() == 2 && (fields[0] == "v1" || fields[0] == "v2"), "the cgroup with " + text);
  const std::string limit = std::to_string(std::strtoull(fields[1].c_str(), nullptr, 10) * kMiB) + '\n';
  if (fields[0] == "v1") {
    make_file(folder / "memory/memory.limit_in_bytes", limit);
    make_file(folder / "memory/memory.oom_control", "oom_kill_disable 0\nunder_oom 0\noom_kill 0\n");
  } else {
    make_file(folder / "memory.max", limit);
    make_file(folder / "memory.events", "low 0\nhigh 0\nmax 0\noom 0\noom_kill 0\noom_group_kill 0\n");
  }
  cover("/sys/fs/cgroup", folder);
}

}  // namespace

void replace_host_files() {
  const fs::path state = std::getenv("SIMULATE_STATE");
  if (const char* mebibytes = std::getenv("SIMULATE_SHM")) {
    enter_own_mounts();
    require(mount("shm", "/dev/shm", "tmpfs", 0, ("size=" + std::string(mebibytes) + 'm').c_str()) == 0, "/dev/shm");
  }
  if (std::getenv("SIMULATE_KERNEL_LOG")) {
    make_file(state / "kmsg", "");
    cover("/dev/kmsg", state / "kmsg");
  }
  if (const char* cgroup = std::getenv("SIMULATE_CGROUP")) make_cgroup(state / "cgroup", cgroup);
  if (const char* adapters = std::getenv("SIMULATE_INFINIBAND")) {
    for (const std::string& adapter : split(adapters, ';')) {
      make_file(state / "class/infiniband" / adapter / "ports/1/state", "4: ACTIVE\n");
      make_file(state / "class/infiniband" / adapter / "ports/1/counters/link_downed", "0\n");
    }
    cover("/sys/class", state / "class");
  }
  if (std::getenv("SIMULATE_MPS")) {
    make_file(state / "mps/control", "");
    setenv("CUDA_MPS_PIPE_DIRECTORY", (state / "mps").c_str(), 1);
  }
}

}  // namespace sim
