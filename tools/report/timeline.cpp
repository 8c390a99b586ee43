#include "tools/report/timeline.hpp"

#include <algorithm>

#include "analyzers/describe/calls.hpp"

namespace gputrace {
namespace {

using wire::Kind;

// In the order in which they are shown.
enum class Group { kRanges, kThread, kStream };

struct TrackKey {
  Group group;
  StreamKey stream;  // For the other groups, only the thread is set.
  bool on_gpu = false;
  bool by_cupti_number = false;

  bool operator<(const TrackKey& other) const {
    return std::tie(group, stream, on_gpu, by_cupti_number) <
           std::tie(other.group, other.stream, other.on_gpu, other.by_cupti_number);
  }
};

SliceKind activity_of(const Event& call) {
  switch (call.kind) {
    case Kind::kLaunch:
    case Kind::kGraphLaunch:
      return SliceKind::kLaunch;
    case Kind::kAllocate:
    case Kind::kFree:
    case Kind::kCopy:
    case Kind::kFill:
      return SliceKind::kMemory;
    case Kind::kCollective:
      return SliceKind::kCollective;
    case Kind::kSyncDevice:
    case Kind::kSyncStream:
    case Kind::kSyncEvent:
      return SliceKind::kWait;
    case Kind::kPollStream:
    case Kind::kPollEvent:
      return SliceKind::kPoll;
    default:
      return SliceKind::kOther;
  }
}

std::string track_name(const Process& process, const TrackKey& key) {
  const auto [device, handle, thread] = key.stream;
  const std::string thread_name = thread == process.pid ? "main thread" : fmt::format("thread {}", thread);
  if (key.group == Group::kRanges) return thread == 0 ? "NVTX start/end ranges" : thread_name + ": NVTX ranges";
  if (key.group == Group::kThread) return thread_name + ": host calls";
  const std::string stream = key.by_cupti_number                ? fmt::format("CUPTI stream {}", handle)
                             : handle == wire::kLegacyStream    ? "default stream"
                             : handle == wire::kPerThreadStream ? "stream of " + thread_name
                                                                : fmt::format("stream {:#x}", handle);
  return fmt::format("{}{}: {}", device >= 0 ? fmt::format("cuda:{} ", device) : "", stream,
                     key.on_gpu ? "GPU" : "host calls");
}

// Threads share streams, and start/end ranges overlap freely. Viewers drop a slice that overlaps another in part.
void add_lanes(const std::string& name, std::vector<Slice> slices, std::vector<Track>& tracks) {
  constexpr size_t kMostLanes = 256;
  std::stable_sort(slices.begin(), slices.end(), [](const Slice& a, const Slice& b) {
    return std::pair(a.begin_ns, b.end_ns) < std::pair(b.begin_ns, a.end_ns);
  });
  const size_t first = tracks.size();
  std::vector<std::vector<const Slice*>> enclosing;
  for (Slice& slice : slices) {
    size_t lane = 0;
    for (; lane < enclosing.size(); ++lane) {
      std::vector<const Slice*>& around = enclosing[lane];
      while (!around.empty() && around.back()->end_ns <= slice.begin_ns) around.pop_back();
      if (around.empty()) break;
      if (lane + 1 == kMostLanes && slice.end_ns > around.back()->end_ns) {
        slice.end_ns = around.back()->end_ns;
        slice.open = true;
      }
      const bool may_nest = slice.thread == around.back()->thread && slice.activity != SliceKind::kKernelRun;
      if (slice.end_ns <= around.back()->end_ns && (may_nest || lane + 1 == kMostLanes)) break;
    }
    if (lane == enclosing.size()) {
      enclosing.emplace_back();
      tracks.push_back({name});
    }
    enclosing[lane].push_back(&slice);
    tracks[first + lane].slices.push_back(slice);
  }
}

class Builder {
 public:
  Builder(const Process& process, const Trace& trace) : process_(process), trace_(trace) {}

  std::vector<Track> build() {
    for (const auto* calls : {&trace_.calls, &trace_.collectives}) {
      for (const Event* call : *calls) add_call(*call);
    }
    for (const Failure& failure : trace_.failures) {
      Slice& slice = add({Group::kThread, {0, 0, failure.head.thread}}, SliceKind::kException, failure.head.ticks, 0);
      slice.thread = failure.head.thread;
      slice.site = site_of(failure.head.site);
      slice.failure = &failure;
    }
    add_ranges();
    add_kernel_runs();
    std::vector<Track> tracks;
    for (auto& [key, slices] : slices_) {
      for (Slice& slice : slices) slice.end_ns = slice.open ? last_alive_ns() : slice.end_ns;
      add_lanes(track_name(process_, key), std::move(slices), tracks);
    }
    return tracks;
  }

 private:
  int64_t last_alive_ns() const {
    const bool seen_alive = trace_.liveness == Liveness::kAlive && trace_.read_on_own_host;
    return std::max(
        {latest_ns_, process_.last_seen_ns, process_.ended_ns.value_or(0), seen_alive ? trace_.read_ns : 0});
  }

  Slice& add(const TrackKey& key, SliceKind activity, uint64_t begin, uint64_t end) {
    const int64_t begin_ns = trace_.time_ns(begin);
    const int64_t end_ns = end == 0 ? begin_ns : std::max(begin_ns, trace_.time_ns(end));
    latest_ns_ = std::max(latest_ns_, end_ns);
    return slices_[key].emplace_back(Slice{begin_ns, end_ns, activity});
  }

  void add_call(const Event& call) {
    // Creating or destroying a stream is no work on it, and PyTorch creates over a hundred that it never uses.
    const bool manages = call.kind == Kind::kCreateStream || call.kind == Kind::kDestroyStream;
    const auto stream = manages ? std::nullopt : stream_of(call);
    Slice& slice = add(stream ? TrackKey{Group::kStream, *stream} : TrackKey{Group::kThread, {0, 0, call.thread}},
                       activity_of(call), call.begin, call.end);
    slice.open = !call.returned();
    slice.thread = call.thread;
    slice.site = site_of(call.site);
    slice.call = &call;
  }

  void add_ranges() {
    std::map<const Span*, const Span*> closes;
    for (const auto& [close, open] : pair_ranges(trace_)) closes[open] = close;
    for (const Span& open : trace_.spans) {
      if (open.kind != Kind::kOpenRange) continue;
      const auto close = closes.find(&open);
      Slice& slice = add({Group::kRanges, {0, 0, open.handle == 0 ? open.thread : 0}}, SliceKind::kRange, open.begin,
                         close != closes.end() ? close->second->begin : 0);
      slice.open = close == closes.end();
      slice.thread = open.thread;
      slice.span = &open;
    }
  }

  void add_kernel_runs() {
    const Launches launches(trace_);
    const auto launch_stream = [&](const Span& run) {
      // A graph spreads its kernels over streams of its own.
      const Event* launch = launches.of(run);
      return launch != nullptr && launch->kind != Kind::kGraphLaunch ? stream_of(*launch) : std::nullopt;
    };
    // One run whose launch is known names the stream for all with that number.
    std::map<std::pair<int, uint64_t>, StreamKey> streams;
    for (const Span& run : trace_.spans) {
      if (const auto stream = run.kind == Kind::kKernelRun ? launch_stream(run) : std::nullopt)
        streams.try_emplace({run.device, run.handle}, *stream);
    }
    for (const Span& run : trace_.spans) {
      if (run.kind != Kind::kKernelRun) continue;
      const auto known = streams.find({run.device, run.handle});
      const TrackKey key = known != streams.end() ? TrackKey{Group::kStream, known->second, true}
                                                  : TrackKey{Group::kStream, {run.device, run.handle, 0}, true, true};
      Slice& slice = add(key, SliceKind::kKernelRun, run.begin, run.end);
      slice.call = launches.of(run);
      slice.site = slice.call != nullptr ? site_of(slice.call->site) : Site{};
      slice.span = &run;
    }
  }

  const Process& process_;
  const Trace& trace_;
  std::map<TrackKey, std::vector<Slice>> slices_;
  int64_t latest_ns_ = 0;
};

}  // namespace

std::string_view slice_kind_name(SliceKind activity) {
  constexpr std::string_view kNames[] = {"launch", "memory",    "collective", "wait",      "poll",
                                         "other",  "exception", "range",      "kernel-run"};
  return kNames[static_cast<size_t>(activity)];
}

std::vector<Track> tracks_of(const Process& process, const Trace& trace) { return Builder(process, trace).build(); }

std::string slice_name(const TraceView& view, const Slice& slice) {
  if (slice.failure != nullptr) return describe(exception_of(view.trace, *slice.failure));
  if (slice.span == nullptr) return describe(view.process, view.call_of(*slice.call));
  const std::string_view name = view.trace.text(slice.span->name);
  if (slice.activity == SliceKind::kKernelRun) return short_kernel_name(name);
  return std::string(name.empty() ? "unnamed range" : name);
}

const Source& source_of(const Selection& selection, const Process& process) {
  const auto found = std::find_if(selection.sources.begin(), selection.sources.end(), [&](const Source& source) {
    const wire::Identity& identity = source.header.identity;
    return identity.pid == process.pid && identity.nonce == process.provenance.token &&
           field_text(identity.host) == process.host;
  });
  if (found == selection.sources.end())
    throw InputError(fmt::format("{} was replaced while it was being read; try again", process.provenance.path));
  return *found;
}

Launches::Launches(const Trace& trace) {
  for (const auto* calls : {&trace.calls, &trace.collectives}) {
    std::copy_if(calls->begin(), calls->end(), std::back_inserter(by_begin_), [](const Event* call) {
      return call->kind == Kind::kLaunch || call->kind == Kind::kGraphLaunch || call->kind == Kind::kCollective;
    });
  }
  std::stable_sort(by_begin_.begin(), by_begin_.end(),
                   [](const Event* a, const Event* b) { return a->begin < b->begin; });
}

const Event* Launches::of(const Span& run) const {
  const auto found = std::partition_point(by_begin_.begin(), by_begin_.end(),
                                          [&](const Event* call) { return call->begin < run.launched; });
  return run.launched != 0 && found != by_begin_.end() && (*found)->begin == run.launched ? *found : nullptr;
}

std::map<const Span*, const Span*> pair_ranges(const Trace& trace) {
  std::map<const Span*, const Span*> pairs;
  std::map<std::pair<uint64_t, int32_t>, std::vector<const Span*>> open;  // By id, or else by thread.
  for (const Span& edge : trace.spans) {
    if (edge.kind == Kind::kKernelRun) continue;
    std::vector<const Span*>& stack = open[{edge.handle, edge.handle == 0 ? edge.thread : 0}];
    if (edge.kind == Kind::kOpenRange) {
      stack.push_back(&edge);
    } else if (!stack.empty()) {
      pairs[&edge] = stack.back();
      stack.pop_back();
    }
  }
  return pairs;
}

}  // namespace gputrace
