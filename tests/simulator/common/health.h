// The Xids of a simulated host and what they did to its GPUs, shared by all of its processes.
#pragma once

#include <cstdint>
#include <optional>

#include "common/machine.h"

namespace sim::health {

struct alignas(8) Xid {
  int gpu;
  int code;
};

// Tells NVML's listeners and the kernel's log. `address` is that of an Xid 31.
void raise_xid(const Gpu& gpu, int code, uint64_t address = 0);

int xid_count();
// Nothing until it has been written whole.
std::optional<Xid> xid_number(int number);

bool is_lost(const Gpu& gpu);
int recovery_action(const Gpu& gpu);
int uncorrected_errors(const Gpu& gpu);

}  // namespace sim::health
