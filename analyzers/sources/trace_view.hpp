// A trace's events in the model's terms, one at a time. The importer uses this, and so do dump and the timelines.
#pragma once

#include "analyzers/model/process.hpp"
#include "tracer/reader/trace.hpp"

namespace gputrace {

inline Site site_of(wire::Site site) { return {site.native, site.python}; }
uint64_t pid_space_of(const wire::Identity& identity);
Device device_of(const wire::Device& device);
Exception exception_of(const Trace& trace, const Failure& failure);

// Device, handle, and the thread if it is a per-thread stream.
using StreamKey = std::tuple<int, uint64_t, int>;
std::optional<StreamKey> stream_of(const Event& event);

// The device of the call's stream or event. A watchdog thread's current device says nothing about what it polls.
int device_concerned(const Event& event);

// Of an event of the kind kCollective.
Operation operation_of(const Trace& trace, const Event& event);

class TraceView {
 public:
  explicit TraceView(const Trace& trace);

  Call call_of(const Event& event) const;

  const Trace& trace;
  // Who it is, and what its calls refer to: stacks, kernels, modules and the names of calls.
  Process process;
};

}  // namespace gputrace
