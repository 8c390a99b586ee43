// What the NVIDIA kernel module's Xid codes mean, by the immediate action in NVIDIA's catalogue.
#pragma once

#include <string_view>

#include "tracer/values/host_facts.hpp"

namespace gputrace {

// In rising order of what it takes to recover.
enum class XidKind {
  kHarmless,     // Also for an Xid that only follows from another.
  kApplication,  // A kernel did something illegal.
  kUnclear,      // It ends the job, and may be the program's doing, the driver's or the GPU's.
  kContained,    // The hardware failed, but only this job is hurt.
  kNeedsReset,
  kNeedsReboot,
};

struct XidMeaning {
  XidKind kind;
  std::string_view what;
};

XidMeaning meaning_of(const KernelEvent& event);
XidMeaning meaning_of(Recovery recovery);

}  // namespace gputrace
