// Puts looks at the host into a trace, in bounded room however many there are. Valid when all zeroes. One thread at a
// time may use it.
#pragma once

#include "tracer/format/host.hpp"
#include "tracer/inspect/links.hpp"
#include "tracer/writer/trace_writer.hpp"

namespace gputrace {

// Each function returns whether it has news of something that went wrong.
class HostNotes {
 public:
  bool note(TraceWriter& writer, const HostSample& sample);
  bool note(TraceWriter& writer, std::span<const Link> links);
  bool note(TraceWriter& writer, GpuHealth health);
  bool note(TraceWriter& writer, const GpuClocks& clocks);
  bool note(TraceWriter& writer, const KernelEvent& event);

 private:
  static constexpr size_t kMostSamples = 24, kMostEvents = 32;

  wire::Id samples_[kMostSamples];
  size_t sample_count_;
  bool last_sample_is_spare_;
  wire::Id links_[kMostLinks];
  wire::Id first_health_[wire::kMaxDevices];
  wire::Id latest_health_[wire::kMaxDevices];
  wire::Id clocks_[wire::kMaxDevices];
  wire::Id events_[kMostEvents];
  size_t event_count_;
};

}  // namespace gputrace
