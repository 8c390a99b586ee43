// One process's events as slices on tracks, for the HTML report and for export.
#pragma once

#include "analyzers/sources/trace_view.hpp"
#include "tools/report/selection.hpp"

namespace gputrace {

// Only kKernelRun is time on the GPU. The others are the host's: when a call was made, and how long it took to return.
enum class SliceKind : uint8_t { kLaunch, kMemory, kCollective, kWait, kPoll, kOther, kException, kRange, kKernelRun };
// "launch", "kernel-run"
std::string_view slice_kind_name(SliceKind activity);

// It points into its trace.
struct Slice {
  int64_t begin_ns;
  int64_t end_ns;  // Equals begin_ns for calls that are not timed, such as launches.
  SliceKind activity;
  bool open = false;  // It had not ended by end_ns, when the process was last known to live.
  int32_t thread = 0;
  Site site;
  const Event* call = nullptr;  // For a kernel's run, its launch, if that is still in the trace.
  const Span* span = nullptr;
  const Failure* failure = nullptr;
};

// Slices by begin. They may nest, but never overlap in part; those that would are on a further track of the same name.
struct Track {
  std::string name;
  std::vector<Slice> slices;
};

// `trace` is the process's own, read again in full.
std::vector<Track> tracks_of(const Process& process, const Trace& trace);

// "scale", "all_reduce(sum) of 10 x float32", "cudaStreamSynchronize"
std::string slice_name(const TraceView& view, const Slice& slice);

// A Process keeps only its newest events; this finds where all of them are.
const Source& source_of(const Selection& selection, const Process& process);

// Finds the launches of kernel runs, which say on which stream those ran.
class Launches {
 public:
  explicit Launches(const Trace& trace);
  // Null if it is unknown or overwritten.
  const Event* of(const Span& run) const;

 private:
  std::vector<const Event*> by_begin_;
};

// The open edge of each close edge that still has one.
std::map<const Span*, const Span*> pair_ranges(const Trace& trace);

}  // namespace gputrace
