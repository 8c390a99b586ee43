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
  bool is_lost = false;  // From the start, as is the next.
  int recovery_action = 0;
  int clock_reasons = 0;  // NVML's bits for why its clocks are down.
  std::array<unsigned char, 16> uuid{};

  std::string uuid_text() const;
  bool has_bus_id(const char* text) const;
};

enum class KernelEffect { kSlow, kHang, kAssert, kIllegalAddress, kXid };

struct KernelRule {
  std::string name_part;
  KernelEffect effect = KernelEffect::kSlow;
  int milliseconds = 0;
  int xid = 0;
  int past = 0;  // Of an illegal address: its distance from the end of the block that the first pointer is in.
  int nth = 0;   // 0 for every launch.
  int gpu = -1;  // -1 for every GPU.
};

struct CallFault {
  std::string function;
  int result = 0;
  int nth = 0;   // 0 for every call.
  int gpu = -1;  // That of the current context; -1 for any.
};

enum class ComputeMode { kDefault = 0, kProhibited = 2, kExclusive = 3 };

struct NcclFault {
  int rank = 0;
  int result = 0;
  int nth = 1;  // 0 strikes during initialisation.
};

struct Machine {
  std::vector<Gpu> gpus;
  int driver_version = 13000;  // 0 when no driver is installed.
  int node = 0;
  bool peer_access = true;
  bool pageable_access = false;
  bool integrated = false;
  std::string state_folder;
  std::vector<KernelRule> kernel_rules;
  int gpu_lag_milliseconds = 5;  // How long after its launch a kernel starts, unless the host waits for the GPU.
  int fault_delay = -1;  // Launches that still succeed after a fault; -1 for all until something waits or polls.
  bool mismatch_finishes_everywhere = false;
  std::vector<int> mismatch_finishes_on;
  std::vector<NcclFault> nccl_faults;
  std::string nccl_text;     // Its last error at such a fault. Empty for one that fits the result, "-" for none.
  std::string nccl_warning;  // A harmless one, while each communicator comes up.
  std::vector<CallFault> call_faults;
  ComputeMode compute_mode = ComputeMode::kDefault;
  bool has_nvlink = false;
  bool nccl_lazy_connect = true;
};

// Ends the process with status 2 if the description is malformed.
const Machine& machine();

std::vector<std::string> split(const std::string& text, char separator);

}  // namespace sim
