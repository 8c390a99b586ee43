// The machine's GPUs as CUDA numbers them and as nvidia-smi does. Initialises neither CUDA nor a context.
#pragma once

#include <optional>
#include <span>
#include <string_view>

#include "tracer/format/definitions.hpp"
#include "tracer/values/host_facts.hpp"

struct nvmlEventSet_st;

namespace gputrace {

// How to look a symbol up in a library: the shim must go around its own dlsym.
using SymbolLookup = void* (*)(void* library, const char* name);

// Loaded, but not started. It is never closed: it may have started threads, and the job may be using it.
class NvmlLibrary {
 public:
  NvmlLibrary() = default;
  explicit NvmlLibrary(SymbolLookup lookup);

  bool is_present() const { return functions_[0] != nullptr; }
  void* function(std::string_view name) const;

 private:
  void* functions_[20]{};
};

class Nvml {
 public:
  explicit Nvml(SymbolLookup lookup) : Nvml(NvmlLibrary(lookup)) {}
  // Makes no use of the dynamic loader.
  explicit Nvml(const NvmlLibrary& library);
  Nvml(const Nvml&) = delete;
  Nvml& operator=(const Nvml&) = delete;
  ~Nvml();

  bool available() const { return count_ >= 0; }
  int count() const { return count_; }
  // False for a GPU that does not answer.
  bool describe(int index, wire::Device& device) const;
  void driver_release(std::span<char> text) const;
  // Fills total_bytes and used_bytes, and returns the part of `holders` that it filled.
  std::span<wire::MemoryHolder> memory(int index, wire::MemoryState& state,
                                       std::span<wire::MemoryHolder> holders) const;
  // The result's time_ns is not set.
  GpuHealth health(int index) const;
  // SlowdownReasons that hold now.
  uint32_t slowdown_reasons(int index) const;

  // Listens for as long as this object lives. False if no GPU allows it.
  bool listen_for_xids();
  // The result's time_ns is not set.
  std::optional<KernelEvent> next_xid(int patience_ms) const;

 private:
  NvmlLibrary library_;
  bool initialised_ = false;
  int count_ = -1;
  nvmlEventSet_st* xids_ = nullptr;
};

struct Inventory {
  wire::Device devices[2 * wire::kMaxDevices];  // The visible ones by ordinal, then the hidden ones.
  int count;
  int visible;
  int cuda_count;  // More than `visible` if they did not all fit.
};

// What NVML lists, by nvidia-smi's index.
struct PhysicalGpus {
  wire::Device devices[wire::kMaxDevices];
  bool answered[wire::kMaxDevices];
  int count;  // -1 without NVML.
};

void list_physical_gpus(const Nvml& nvml, PhysicalGpus& gpus);
// `driver` is libcuda, or null.
void list_visible_gpus(void* driver, SymbolLookup lookup, Inventory& inventory);
// Gives the visible ones their index, and adds the hidden ones.
void merge_physical_gpus(const PhysicalGpus& gpus, Inventory& inventory);
// Lists the visible and the physical GPUs, and merges them.
void take_inventory(void* driver, SymbolLookup lookup, const Nvml& nvml, Inventory& inventory);

}  // namespace gputrace
