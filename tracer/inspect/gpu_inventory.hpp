// The machine's GPUs as CUDA numbers them and as nvidia-smi does. Initialises neither CUDA nor a context.
#pragma once

#include <span>

#include "tracer/format/definitions.hpp"

namespace gputrace {

// How to look a symbol up in a library: the shim must go around its own dlsym.
using SymbolLookup = void* (*)(void* library, const char* name);

class Nvml {
 public:
  explicit Nvml(SymbolLookup lookup);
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

 private:
  SymbolLookup lookup_;
  void* library_;
  bool initialised_ = false;
  int count_ = -1;
};

struct Inventory {
  wire::Device devices[2 * wire::kMaxDevices];  // The visible ones by ordinal, then the hidden ones.
  int count;
  int visible;
  int cuda_count;  // More than `visible` if they did not all fit.
};

// `driver` is libcuda, or null.
void take_inventory(void* driver, SymbolLookup lookup, const Nvml& nvml, Inventory& inventory);

}  // namespace gputrace
