#include "analyzers/sources/trace_limits.hpp"

#include <algorithm>
#include <array>

#include "analyzers/describe/words.hpp"
#include "tracer/format/snapshot.hpp"

namespace gputrace {
namespace {

uint64_t overwritten(const Trace& trace, wire::RingIndex ring) { return trace.header.rings[ring].overwritten_records; }

std::string dropped_records(const Trace& trace) {
  constexpr struct {
    std::string_view name;
    bool grows_with_buffer;
  } kTables[] = {{"definitions", true},
                 {"stacks", true},
                 {"allocations", true},
                 {"events", true},
                 {"handles", false},
                 {"captured collectives", false},
                 {"lasting copies of first failures", false},
                 {"communicators", true}};
  static_assert(std::size(kTables) == wire::kDropKinds);
  std::vector<std::string> parts;
  bool buffer_helps = false;
  for (size_t kind = 0; kind < wire::kDropKinds; ++kind) {
    const uint64_t count = trace.header.dropped[kind];
    if (count == 0) continue;
    parts.push_back(fmt::format("{} {}", count, kTables[kind].name));
    buffer_helps |= kTables[kind].grows_with_buffer;
  }
  return parts.empty() ? ""
                       : fmt::format("tables were full, so {} were not recorded{}", join(parts),
                                     buffer_helps ? "; a larger GPUTRACE_BUFFER makes room" : "");
}

// Without stacks, allocations or handles, a finding says less. Without these, there may be none at all.
bool dropped_decisive_records(const Trace& trace) {
  return std::ranges::any_of(
      std::array{wire::kDropDefinition, wire::kDropEvent, wire::kDropCaptured, wire::kDropCommunicator},
      [&](wire::Drop kind) { return trace.header.dropped[kind] != 0; });
}

std::string missing_cupti(const Trace& trace) {
  const auto uses = trace.all<wire::CuptiUse>();
  if (uses.empty()) return "";
  if (uses.back().outcome != wire::CuptiOutcome::kStarted)
    return fmt::format("recorded without CUPTI, so the kernels' true times are unknown: {}", uses.back().tail);
  const uint32_t dropped = uses.back().dropped_runs;
  return dropped == 0 ? "" : fmt::format("CUPTI lost the times of {}", counted(dropped, "kernel"));
}

std::string unread_operands(const Trace& trace, const Process& process) {
  const auto count = std::ranges::count_if(trace.calls, [](const Event* call) { return call->has(wire::kNoLayout); });
  if (count == 0) return "";
  const bool old_driver = process.started && process.started->driver_version < 12040;
  return fmt::format(
      "the arguments of {} were not checked, because {}", counted(count, "launch", "launches"),
      old_driver ? "drivers before CUDA 12.4 do not tell their layout" : "the driver did not tell their layout");
}

std::string untraced_calls(const Trace& trace) {
  std::vector<std::string> names;
  for (const auto& call : trace.all<wire::UntracedCall>()) names.emplace_back(call.tail);
  return names.empty() ? ""
                       : fmt::format("{} newer than this gputrace passed through unrecorded: {}",
                                     counted(names.size(), "entry point"), join(names, ", ", 4));
}

std::vector<BlindSpot> blind_spots(const Trace& trace, const Process& process) {
  std::vector<BlindSpot> spots;
  if (trace.missing_bytes != 0) {
    spots.push_back({"cut-off",
                     fmt::format("{} is cut off: its last {} are missing", trace.path, byte_size(trace.missing_bytes)),
                     trace.calls.empty() && trace.collectives.empty()});
  }
  if (trace.damaged)
    spots.push_back({"damaged", fmt::format("{} is damaged; only its sound parts were read", trace.path)});
  if (const uint64_t count = overwritten(trace, wire::kCallRing) + overwritten(trace, wire::kCollectiveRing)) {
    spots.push_back(
        {"overwritten",
         fmt::format("the oldest {} were overwritten{}; first errors and a digest of all collectives were kept",
                     counted(count, "call"),
                     trace.has(wire::kIsShortened) ? " or not read (--all-calls reads all that are there)" : "")});
  }
  if (const uint64_t count = overwritten(trace, wire::kFailureRing)) {
    spots.push_back({"overwritten-exceptions",
                     fmt::format("the oldest {} were overwritten",
                                 counted(count, "exception or driver message", "exceptions and driver messages"))});
  }
  if (trace.has(wire::kSkippedExceptions)) {
    spots.push_back({"skipped-exceptions",
                     "exceptions came too fast to record them all; Python's uncaught ones are never skipped"});
  }
  spots.push_back({"dropped", dropped_records(trace), dropped_decisive_records(trace)});
  if (trace.has(wire::kReusedCommunicators))
    spots.push_back({"old-communicators", "so many communicators were closed that the older ones are no longer shown"});
  if (trace.has(wire::kRemovedOthers))
    spots.push_back({"removed-traces",
                     "older traces of this run's ended processes were removed to save space; see GPUTRACE_LIMIT"});
  if (trace.has(wire::kShrunk))
    spots.push_back(
        {"shrunk", "the disk or GPUTRACE_LIMIT left little room, so the trace is smaller than GPUTRACE_BUFFER"});
  if (trace.has(wire::kUnlistedGpus))
    spots.push_back({"unlisted-gpus", fmt::format("only the first {} GPUs are identified and checked", kMostDevices)});
  spots.push_back({"parameter-layout", unread_operands(trace, process)});
  spots.push_back({"untraced-calls", untraced_calls(trace)});
  spots.push_back({"cupti", missing_cupti(trace)});
  if (process.started && !process.started->lists_all_gpus) {
    spots.push_back(
        {"no-nvml", fmt::format("NVML {}, so nvidia-smi's numbers and other processes' memory are unknown",
                                trace.has(wire::kNvmlSwitchedOff) ? "was switched off" : "did not answer")});
  }
  if (trace.has(wire::kUnknownPython)) {
    spots.push_back({"unknown-python",
                     "this Python is not a supported CPython 3.9 to 3.15, so there are no Python lines or exceptions"});
  }
  if (std::ranges::count(process.members, Origin::kUnseen, &Member::origin) != 0) {
    spots.push_back(
        {"unseen-communicator",
         "a communicator was created out of the shim's sight, so its collectives cannot be compared across ranks"});
  }
  std::erase_if(spots, [](const BlindSpot& spot) { return spot.message.empty(); });
  return spots;
}

}  // namespace

void read_limits(const Trace& trace, Process& process) {
  Provenance& provenance = process.provenance;
  provenance.shows_history = trace.all<wire::LateStart>().empty();
  provenance.shows_all_operations = overwritten(trace, wire::kCollectiveRing) == 0 && trace.missing_bytes == 0 &&
                                    !trace.damaged && trace.header.dropped[wire::kDropEvent] == 0;
  provenance.counts_operations =
      trace.header.dropped[wire::kDropCaptured] == 0 && trace.header.dropped[wire::kDropCommunicator] == 0;
  provenance.shows_all_members =
      !trace.has(wire::kReusedCommunicators) && trace.header.dropped[wire::kDropCommunicator] == 0;
  if (trace.complete_since != 0) provenance.all_calls_since_ns = trace.time_ns(trace.complete_since);
  if (overwritten(trace, wire::kFailureRing) != 0 && !process.exceptions.empty())
    provenance.all_exceptions_since_ns = process.exceptions.front().time_ns;
  if (trace.has(wire::kSkippedExceptions)) provenance.all_exceptions_since_ns = INT64_MAX;
  provenance.blind_spots = blind_spots(trace, process);
}

}  // namespace gputrace
