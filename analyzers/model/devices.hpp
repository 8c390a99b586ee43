// The GPUs that a process saw, and the code and memory that it had on them.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "analyzers/model/meaning.hpp"
#include "analyzers/model/units.hpp"
#include "tracer/values/gpu_code.hpp"
#include "tracer/values/memory_kind.hpp"

namespace gputrace {

struct Device {
  int ordinal = kNoDevice;  // kNoDevice if it is hidden from the process.
  int smi_index = -1;       // -1 if unknown.
  int sm = 0;
  bool reads_pageable = false;
  bool integrated = false;
  bool partition = false;  // A MIG instance of the GPU at this PCI address.
  uint64_t total_bytes = 0;
  std::string uuid;
  std::string pci_bus_id;
  std::string name;
};

// A start of CUDA, whether or not it succeeded.
struct CudaStart {
  int64_t time_ns = 0;
  Site site;
  int32_t result = 0;
  int device_count = 0;
  int driver_version = 0;  // 1000 * major + 10 * minor; zero without a driver.
  int runtime_version = 0;
  std::optional<std::string> mask;  // CUDA_VISIBLE_DEVICES, as CUDA read it.
  std::optional<std::string> order;
  std::string driver_release;
  bool lists_all_gpus = false;  // NVML answered.
};

// The process set CUDA_VISIBLE_DEVICES or CUDA_DEVICE_ORDER.
struct MaskChange {
  int64_t time_ns = 0;
  Site site;
  std::string name;
  std::optional<std::string> value;
  bool gpu_used_after = false;
  int children_started = 0;  // Between the change and that use.
};

struct Module {
  std::string owner;  // The path of the library or file that holds it; empty if unknown.
  std::vector<Code> codes;
  bool is_fat_binary = false;

  std::string_view owner_name() const;
  // The code that the driver would choose: a cubin, or else the newest PTX.
  const Code* best_for(int sm) const;
};

struct Kernel {
  std::string name;  // Mangled.
  uint32_t module = 0;
  uint32_t parameter_bytes = 0;
  int device = kNoDevice;  // Where it first ran.
  uint64_t launches = 0;   // Of those that the evidence still shows.
  Meanings meanings;
};

struct Allocation {
  uint64_t address = 0;
  uint64_t size = 0;
  Site site;
  int16_t device = kNoDevice;
  Memory kind = Memory::kUnknown;
};

// A GPU's memory when an allocation failed.
struct MemoryState {
  struct Holder {
    uint64_t bytes;
    int64_t pid;  // In the driver's PID namespace, which a container's is not.
  };

  int64_t time_ns = 0;
  int ordinal = kNoDevice;
  uint64_t used_bytes = 0;
  uint64_t own_bytes = 0;
  std::vector<Holder> holders;
};

}  // namespace gputrace
