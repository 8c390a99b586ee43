// Which process holds how much of each GPU's memory, shared by all the processes of a simulated host.
#pragma once

#include <cstdint>
#include <vector>

#include "common/machine.h"

namespace sim::ledger {

struct Holder {
  int pid;
  uint64_t bytes;
};

// False, and nothing is charged, if the GPU has too little left.
bool charge(const Gpu& gpu, uint64_t bytes);
void refund(const Gpu& gpu, uint64_t bytes);

std::vector<Holder> holders(const Gpu& gpu);
uint64_t used(const Gpu& gpu);

}  // namespace sim::ledger
