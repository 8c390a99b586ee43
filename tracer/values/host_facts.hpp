// Facts about a host and its GPUs that can be read without privileges. Traces hold these structs as they are, so no
// field may move.
#pragma once

#include <cstdint>

namespace gputrace {

inline constexpr int64_t kNotKnown = -1;
inline constexpr int64_t kUnlimited = INT64_MAX;

// Of a file system, in bytes.
struct Space {
  int64_t total = kNotKnown;
  int64_t free = kNotKnown;
};

enum HostFeature : uint32_t {
  kRunsMps = 1,
  kHasControlDevice = 2,  // /dev/nvidiactl
  kHasUvmDevice = 4,      // /dev/nvidia-uvm
  kHasIommu = 8,
  kIsWsl = 16,
};

// One sample of the resources that a process may exhaust.
struct HostSample {
  int64_t time_ns = 0;
  uint64_t cgroup = 0;  // Equal for one cgroup of one host; zero if it has no memory controller.
  int64_t memory_limit = kNotKnown;
  int64_t memory_peak = kNotKnown;
  int64_t cgroup_kills = kNotKnown;  // This and `host_kills` count kills by the OOM killer.
  int64_t host_kills = kNotKnown;
  int64_t host_memory = kNotKnown;
  Space shared_memory;
  Space working_folder;
  Space temporary_folder;
  int64_t locked_limit = kNotKnown;
  int64_t address_limit = kNotKnown;
  int64_t descriptor_limit = kNotKnown;
  int64_t descriptors = kNotKnown;
  uint32_t features = 0;
  int32_t child_pid = 0;  // The child whose death triggered this sample, if any.
  int32_t child_signal = 0;
  uint32_t reserved = 0;
};

// One address of a network interface, or one port of an InfiniBand or RoCE adapter.
struct Link {
  int64_t seen_ns = 0;  // The latest look.
  char name[32]{};      // "eth0", "mlx5_0:1"
  uint8_t address[16]{};
  uint8_t address_size = 0;  // 4 or 16; zero for a port.
  uint8_t prefix_length = 0;
  uint8_t is_port = 0;
  uint8_t is_up = 0;
  uint8_t was_up = 0;  // At the first look.
  uint8_t reserved[3]{};
  int32_t times_downed = kNotKnown;
  int32_t times_downed_before = kNotKnown;
};

// These two enums are in NVML's order.
enum class Recovery : int8_t { kUnknown = -1, kNone, kResetGpu, kRebootNode, kDrainPeers, kDrainAndReset };
enum class ComputeMode : int8_t { kUnknown = -1, kDefault, kExclusiveThread, kProhibited, kExclusiveProcess };

struct GpuHealth {
  int64_t time_ns = 0;
  int64_t uncorrected_errors = kNotKnown;  // Of its memory, since the driver was loaded.
  int32_t smi_index = -1;
  int32_t first_holder = 0;  // The pid of a process that has a context on it.
  uint8_t is_lost = 0;
  uint8_t is_first_look = 0;
  uint8_t has_nvlink = 0;
  Recovery recovery = Recovery::kUnknown;
  ComputeMode compute_mode = ComputeMode::kUnknown;
  uint8_t reserved[3]{};
  char uuid[48]{};
  char pci_bus_id[16]{};
};

// NVML's bits for the slowdown reasons that are abnormal under load. A power cap is normal, and is left out.
enum SlowdownReason : uint32_t {
  kHardwareSlowdown = 0x8,
  kSoftwareThermal = 0x20,
  kHardwareThermal = 0x40,
  kPowerBrake = 0x80,
};

// How often a GPU was found with its clocks held down.
struct GpuClocks {
  int64_t time_ns = 0;
  uint32_t looks = 0;
  uint32_t slowed_looks = 0;
  uint32_t reasons = 0;
  int32_t smi_index = -1;
};

// Something that the kernel or its NVIDIA module reported.
struct KernelEvent {
  enum class Kind : uint8_t { kXid, kSwitchXid, kFellOffBus, kMemoryKill };
  enum class Gravity : uint8_t { kUnstated, kFatal, kNotFatal };
  enum class Access : uint8_t { kNone, kRead, kWrite };

  int64_t time_ns = 0;
  uint64_t address = 0;  // The faulting address, if `access` is set.
  int32_t code = 0;
  int32_t pid = 0;  // In the host's pid namespace, not a container's.
  Kind kind = Kind::kXid;
  Gravity gravity = Gravity::kUnstated;
  Access access = Access::kNone;
  Recovery recovery = Recovery::kUnknown;  // The recovery action that an Xid 154 asks for.
  uint8_t is_from_log = 0;                 // Otherwise from NVML, which gives only the code.
  uint8_t is_undated = 0;                  // A saved log gave no date, so its time is a guess. Never in a trace.
  uint8_t reserved[2]{};
  char pci_bus_id[16]{};
};

static_assert(sizeof(HostSample) == 152 && sizeof(Link) == 72 && sizeof(GpuHealth) == 96 && sizeof(KernelEvent) == 48);

}  // namespace gputrace
