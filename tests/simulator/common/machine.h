// The description of the simulated host. The launcher writes it into the environment; every stand-in reads it there.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <vector>

namespace sim {

constexpr int kMaxGpus = 80;
constexpr uint64_t kMiB = uint64_t{1} << 20;
constexpr uint64_t kGiB = uint64_t{1} << 30;

struct Gpu {
  int index = 0;  // In PCI bus order, as nvidia-smi counts.
  std::string name;
  int sm = 0;
  uint64_t memory = 0;
  uint64_t held = 0;  // By a process outside the simulation.
  int pci_bus = 0;
  std::array<unsigned char, 16> uuid{};

  std::string uuid_text() const;
  bool has_bus_id(const char* text) const;
};

enum class KernelEffect { kSlow, kHang, kAssert, kIllegalAddress, kEcc };

struct KernelRule {
  std::string name_part;
  KernelEffect effect = KernelEffect::kSlow;
  int milliseconds = 0;
  int nth = 0;   // 0 for every launch.
  int gpu = -1;  // -1 for every GPU.
};

struct NcclFault {
  int rank = 0;
  bool remote = false;
  int nth = 1;  // 0 strikes during initialisation.
};

struct Machine {
  std::vector<Gpu> gpus;
  int driver_version = 13000;  // 0 when no driver is installed.
  int node = 0;
  bool peer_access = true;
  bool pageable_access = false;
  std::string state_folder;
  std::vector<KernelRule> kernel_rules;
  int gpu_lag_milliseconds = 5;  // How long after its launch a kernel starts, unless the host waits for the GPU.
  int fault_delay = -1;  // Launches that still succeed after a fault; -1 for all until something waits or polls.
  bool mismatch_finishes_everywhere = false;
  std::vector<int> mismatch_finishes_on;
  std::vector<NcclFault> nccl_faults;
  bool nccl_lazy_connect = true;
};

// Ends the process with status 2 if the description is malformed.
const Machine& machine();

std::vector<std::string> split(const std::string& text, char separator);

}  // namespace sim
