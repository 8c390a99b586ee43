// What was seen of a host, by one process or by all of a job's on it.
#pragma once

#include <vector>

#include "tracer/values/host_facts.hpp"

namespace gputrace {

// Times are the host's own. Each list is oldest first.
struct HostEvidence {
  std::vector<HostSample> samples;
  std::vector<Link> links;
  std::vector<GpuHealth> health;
  std::vector<GpuClocks> clocks;
  std::vector<KernelEvent> events;

  bool has(HostFeature feature) const { return !samples.empty() && (samples.back().features & feature) != 0; }
  // The first from then on, or else the last. An empty one if there is none.
  const HostSample& sample_at(int64_t time_ns) const {
    static const HostSample none;
    for (const HostSample& sample : samples) {
      if (sample.time_ns >= time_ns) return sample;
    }
    return samples.empty() ? none : samples.back();
  }
};

}  // namespace gputrace
