#include "common/health.h"

#include <algorithm>
#include <atomic>
#include <cinttypes>
#include <cstdio>
#include <ctime>
#include <initializer_list>

#include "common/shared_file.h"

namespace sim::health {
namespace {

constexpr int kMostXids = 1024;
constexpr int kFellOffBus = 79;

struct Shared {
  std::atomic<int> count;
  std::atomic<Xid> xids[kMostXids];
};

Shared& shared() {
  static Shared* const state = [] {
    const Machine& host = machine();
    void* mapped = host.state_folder.empty()
                       ? nullptr
                       : map_shared_file(host.state_folder + "/xids-" + std::to_string(host.node), sizeof(Shared));
    return mapped ? static_cast<Shared*>(mapped) : new Shared();
  }();
  return *state;
}

int times_raised(const Gpu& gpu, std::initializer_list<int> codes) {
  int times = 0;
  for (int number = 0; number < xid_count(); ++number) {
    const Xid xid = shared().xids[number];
    if (xid.gpu == gpu.index) times += static_cast<int>(std::ranges::count(codes, xid.code));
  }
  return times;
}

// As /dev/kmsg gives it. The file exists only with --kernel-log.
void write_to_log(const Gpu& gpu, int code, uint64_t address) {
  const int file = open((machine().state_folder + "/kmsg").c_str(), O_WRONLY | O_APPEND | O_CLOEXEC);
  if (file < 0) return;
  char detail[200] = "Ch 00000008";
  if (code == kFellOffBus) std::snprintf(detail, sizeof detail, "GPU has fallen off the bus.");
  if (code == 31) {
    std::snprintf(detail, sizeof detail,
                  "Ch 00000008, intr 00000000. MMU Fault: ENGINE GRAPHICS GPCCLIENT_T1_0 faulted @ 0x%" PRIx64
                  "_%08" PRIx64 ". Fault is of type FAULT_PDE ACCESS_TYPE_VIRT_WRITE",
                  address >> 32, address & UINT32_MAX);
  }
  timespec now{};
  clock_gettime(CLOCK_MONOTONIC, &now);
  dprintf(file, "4,%d,%ld,-;NVRM: Xid (PCI:0000:%02x:00): %d, pid=%d, name=job, %s\n", xid_count(),
          now.tv_sec * 1'000'000 + now.tv_nsec / 1000, gpu.pci_bus, code, getpid(), detail);
  close(file);
}

}  // namespace

void raise_xid(const Gpu& gpu, int code, uint64_t address) {
  if (const int number = shared().count++; number < kMostXids) shared().xids[number] = {gpu.index, code};
  write_to_log(gpu, code, address);
}

int xid_count() { return std::min<int>(shared().count, kMostXids); }

std::optional<Xid> xid_number(int number) {
  const Xid xid = number < xid_count() ? shared().xids[number].load() : Xid{};
  return xid.code != 0 ? std::optional(xid) : std::nullopt;
}

bool is_lost(const Gpu& gpu) { return gpu.is_lost || times_raised(gpu, {kFellOffBus}) != 0; }

int recovery_action(const Gpu& gpu) {
  return times_raised(gpu, {48, 62, 64, 95, 119, 120, 140}) != 0 ? 1 : gpu.recovery_action;
}

int uncorrected_errors(const Gpu& gpu) { return times_raised(gpu, {48, 94, 95}); }

}  // namespace sim::health
