#include "analyzers/sources/host.hpp"

#include <algorithm>

#include "tracer/format/host.hpp"

namespace gputrace {
namespace {

template <class Record, class Value>
void read_values(const Trace& trace, int64_t Value::*time_ns, std::vector<Value>& values) {
  // No writer makes more, and times of a damaged trace must not overflow when they are compared.
  constexpr size_t kMost = 256;
  for (const auto& record : trace.all<Record>()) {
    if (values.size() < kMost && record.value.*time_ns > 0 && record.value.*time_ns < INT64_MAX / 2)
      values.push_back(record.value);
  }
  std::ranges::stable_sort(values, {}, time_ns);
}

}  // namespace

HostEvidence import_host(const Trace& trace) {
  HostEvidence host;
  read_values<wire::HostSample>(trace, &HostSample::time_ns, host.samples);
  read_values<wire::Link>(trace, &Link::seen_ns, host.links);
  read_values<wire::GpuHealth>(trace, &GpuHealth::time_ns, host.health);
  read_values<wire::GpuClocks>(trace, &GpuClocks::time_ns, host.clocks);
  read_values<wire::KernelEvent>(trace, &KernelEvent::time_ns, host.events);
  return host;
}

}  // namespace gputrace
