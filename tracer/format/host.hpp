// Definitions about the host. Their times are the host's wall clock, and no ticks.
#pragma once

#include "tracer/format/definitions.hpp"
#include "tracer/values/host_facts.hpp"

namespace gputrace::wire {

template <Type kind, class Value>
struct HostRecord : Typed<kind> {
  Value value;
};

using HostSample = HostRecord<Type::kHostSample, gputrace::HostSample>;
using Link = HostRecord<Type::kLink, gputrace::Link>;                 // Updated in place.
using GpuHealth = HostRecord<Type::kGpuHealth, gputrace::GpuHealth>;  // A GPU's first, and its latest.
using GpuClocks = HostRecord<Type::kGpuClocks, gputrace::GpuClocks>;  // Updated in place.
using KernelEvent = HostRecord<Type::kKernelEvent, gputrace::KernelEvent>;

}  // namespace gputrace::wire
