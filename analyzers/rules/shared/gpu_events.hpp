// What the driver and NVML said about a GPU while a process had it.
#pragma once

#include "analyzers/knowledge/xids.hpp"
#include "analyzers/rules/rule.hpp"

namespace gputrace {

// How long after a failure the driver's account of it may come.
inline constexpr int64_t kReportingDelay = 10 * kSecond;

// From the process's start until then, oldest first, each once however many saw it.
std::vector<KernelEvent> events_on(const Job& job, const Process& process, const Device& device, int64_t until_ns);

struct HealthChange {
  const GpuHealth* before = nullptr;  // Null unless there are two looks.
  const GpuHealth* after = nullptr;
};
HealthChange health_of(const Job& job, const Process& process, const Device& device, int64_t until_ns);

// "Xid 79 (it has fallen off the bus)"
std::string describe(const KernelEvent& event);

// For a kernel's fault: adds the Xids that go with it, and places the address of one among the allocations. Makes the
// finding less sure where something other than the program may be behind it.
void add_circumstances_of_fault(const Analysis& analysis, const Failing& failing, Finding& finding);

}  // namespace gputrace
