// What the driver and NVML said about a GPU while a process had it.
#pragma once

#include "analyzers/knowledge/xids.hpp"
#include "analyzers/rules/rule.hpp"

namespace gputrace {

// How long after a failure the driver may log its Xid.
inline constexpr int64_t kReportingDelay = 10 * kSecond;

// The GPU's events from the process's start to `until_ns`, oldest first, without duplicates.
std::vector<KernelEvent> events_on(const Job& job, const Process& process, const Device& device, int64_t until_ns);

struct HealthChange {
  const GpuHealth* before = nullptr;  // Null unless there are two readings.
  const GpuHealth* after = nullptr;
};
HealthChange health_of(const Job& job, const Process& process, const Device& device, int64_t until_ns);

// "Xid 79 (it has fallen off the bus)"
std::string describe(const KernelEvent& event);

// For a kernel's fault, adds the matching Xids and finds the faulting address among the allocations. Lowers the
// confidence if something other than the program may be the cause.
void add_circumstances_of_fault(const Analysis& analysis, const Failing& failing, Finding& finding);

}  // namespace gputrace
