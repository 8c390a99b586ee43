// Who held a GPU's memory when it ran out.
#pragma once

#include "analyzers/rules/rule.hpp"

namespace gputrace {

struct MemoryShortage {
  int ordinal;
  uint64_t requested;  // Zero if unknown.
  uint64_t total;
  uint64_t own;
  std::optional<uint64_t> others;
  std::vector<std::string> holders;  // The other processes.
  MemoryAccount account;
  bool is_refusal = false;  // No allocation failed: the program found too little free memory, and refused to start.

  bool others_matter() const { return others.value_or(0) > total / 10; }
  // "this process holds 16 GiB of its 32 GiB, and another process 15.6 GiB"
  std::string shares() const;
  Facts facts(const Process& process) const;
};

std::optional<MemoryShortage> memory_shortage(const Job& job, const Failing& failing);

// Ordinals that the process can see, and that no process of the job used.
std::vector<int> idle_ordinals(const Job& job, const Process& process);

}  // namespace gputrace
