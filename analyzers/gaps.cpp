// What the traces cannot show. A gap is never passed off as "no problems".
#include <algorithm>

#include "analyzers/diagnose.hpp"

namespace gputrace {
namespace {

// One gap for all the processes for which `problem` returns a text; the first one's text stands for all.
template <class Problem>
void add_gap(std::vector<Gap>& gaps, const Job& job, const char* kind, Problem problem, bool hides_ranks = false) {
  Processes affected;
  std::string message;
  for (const auto& process : job.processes) {
    const std::string text = problem(*process);
    if (text.empty()) continue;
    if (affected.empty()) message = text;
    affected.push_back(process.get());
  }
  if (affected.empty()) return;
  gaps.push_back({kind, ranks_of(affected),
                  job.processes.size() == 1 ? message : fmt::format("{}: {}", names_of(affected), message),
                  hides_ranks});
}

std::string dropped_records(const Process& process) {
  constexpr struct {
    std::string_view name;
    bool grows_with_buffer;
  } kTables[] = {{"definitions", true},
                 {"stacks", true},
                 {"allocations", true},
                 {"events", true},
                 {"handles", false},
                 {"captured collectives", false},
                 {"lasting copies of first failures", false}};
  static_assert(std::size(kTables) == wire::kDropKinds);
  std::vector<std::string> parts;
  bool buffer_helps = false;
  for (size_t kind = 0; kind < wire::kDropKinds; ++kind) {
    const uint64_t count = process.trace.header.dropped[kind];
    if (count == 0) continue;
    parts.push_back(fmt::format("{} {}", count, kTables[kind].name));
    buffer_helps |= kTables[kind].grows_with_buffer;
  }
  return parts.empty() ? ""
                       : fmt::format("tables were full, so {} were not recorded{}", join(parts),
                                     buffer_helps ? "; a larger GPUTRACE_BUFFER makes room" : "");
}

std::string missing_cupti(const Process& process) {
  const auto uses = process.trace.all<wire::CuptiUse>();
  if (uses.empty()) return "";
  if (uses.back().outcome != wire::CuptiOutcome::kStarted)
    return fmt::format("recorded without CUPTI, so the kernels' true times are unknown: {}", uses.back().tail);
  const uint32_t dropped = uses.back().dropped_runs;
  return dropped == 0 ? "" : fmt::format("CUPTI lost the times of {}", counted(dropped, "kernel"));
}

std::string unread_operands(const Process& process) {
  const auto count = std::count_if(process.trace.calls.begin(), process.trace.calls.end(),
                                   [](const Event* call) { return call->has(wire::kNoLayout); });
  if (count == 0) return "";
  const bool old_driver = process.started && process.started->driver_version < 12040;
  return fmt::format(
      "the arguments of {} were not checked, because {}", counted(count, "launch", "launches"),
      old_driver ? "drivers before CUDA 12.4 do not tell their layout" : "the driver did not tell their layout");
}

}  // namespace

std::vector<Gap> find_gaps(const Job& job) {
  std::vector<Gap> gaps;
  std::vector<int> absent;
  for (int rank = 0; rank < job.world_size; ++rank) {
    if (job.process_of_rank(rank) == nullptr) absent.push_back(rank);
  }
  if (!absent.empty()) {
    gaps.push_back(
        {"missing-ranks", absent,
         fmt::format(
             "no trace of {} {}: on another host's disk, not run under the shim, or stopped before calling CUDA",
             absent.size() == 1 ? "rank" : "ranks", ranges(absent)),
         true});
  }
  const auto lacks_events = [](const Process& process) {
    return process.trace.calls.empty() && process.trace.collectives.empty();
  };
  for (const bool whole : {true, false}) {
    add_gap(
        gaps, job, "cut-off",
        [&](const Process& process) {
          if (process.trace.missing_bytes == 0 || lacks_events(process) != whole) return std::string();
          return fmt::format("{} is cut off: its last {} are missing", process.trace.path,
                             byte_size(process.trace.missing_bytes));
        },
        whole);
  }
  add_gap(gaps, job, "damaged", [](const Process& process) {
    return process.trace.damaged ? fmt::format("{} is damaged; only its sound parts were read", process.trace.path)
                                 : "";
  });
  add_gap(gaps, job, "overwritten", [](const Process& process) {
    const uint64_t count = process.trace.header.rings[wire::kCallRing].overwritten_records +
                           process.trace.header.rings[wire::kCollectiveRing].overwritten_records;
    return count == 0
               ? ""
               : fmt::format("the oldest {} were overwritten; first errors and a digest of all collectives were kept",
                             counted(count, "call"));
  });
  add_gap(gaps, job, "overwritten-exceptions", [](const Process& process) {
    const uint64_t count = process.trace.header.rings[wire::kFailureRing].overwritten_records;
    return count == 0 ? ""
                      : fmt::format("the oldest {} were overwritten",
                                    counted(count, "exception or driver message", "exceptions and driver messages"));
  });
  add_gap(gaps, job, "skipped-exceptions", [](const Process& process) {
    return std::string(process.trace.has(wire::kSkippedExceptions)
                           ? "exceptions came too fast to record them all; Python's uncaught ones are never skipped"
                           : "");
  });
  add_gap(gaps, job, "dropped", dropped_records);
  add_gap(gaps, job, "unlisted-gpus", [](const Process& process) {
    return process.trace.has(wire::kUnlistedGpus)
               ? fmt::format("only the first {} GPUs are identified and checked", wire::kMaxDevices)
               : "";
  });
  add_gap(gaps, job, "parameter-layout", unread_operands);
  add_gap(gaps, job, "untraced-calls", [](const Process& process) {
    std::vector<std::string> names;
    for (const auto& call : process.trace.all<wire::UntracedCall>()) names.emplace_back(call.tail);
    return names.empty() ? ""
                         : fmt::format("{} newer than this gputrace passed through unrecorded: {}",
                                       counted(names.size(), "entry point"), join(names, ", ", 4));
  });
  add_gap(gaps, job, "cupti", missing_cupti);
  add_gap(gaps, job, "no-nvml", [](const Process& process) {
    return std::string(process.started && process.started->inventory_complete == 0
                           ? "NVML did not answer, so nvidia-smi's numbers and other processes' memory are unknown"
                           : "");
  });
  add_gap(gaps, job, "unknown-python", [](const Process& process) {
    return std::string(
        process.trace.has(wire::kUnknownPython)
            ? "this Python is not a supported CPython 3.9 to 3.14, so there are no Python lines or exceptions"
            : "");
  });
  add_gap(gaps, job, "unseen-communicator", [](const Process& process) {
    const bool any = std::any_of(process.members.begin(), process.members.end(),
                                 [](const Member& member) { return member.record.origin == wire::Origin::kUnseen; });
    return std::string(
        any ? "a communicator was created out of the shim's sight, so its collectives cannot be compared across ranks"
            : "");
  });
  add_gap(gaps, job, "unknown-ending", [](const Process& process) {
    const bool unknown = !process.is_launcher && process.state != State::kRunning && !process.exit_code &&
                         !process.signal && !process.signal_from_parent;
    if (!unknown) return std::string();
    return std::string(
        process.ended()
            ? "it ended without recording an exit, as a killed process does; `gputrace run` would record the signal"
            : "it ran on another host and recorded no exit, so it may be running or killed; `gputrace pack` there "
              "would tell");
  });
  return gaps;
}

}  // namespace gputrace
