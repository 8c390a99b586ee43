#include "analyzers/describe/suspects.hpp"

#include <algorithm>

#include "analyzers/model/stream_order.hpp"

namespace gputrace {

std::vector<const Event*> suspect_launches(const Process& process, const Event& failed) {
  const int device = device_concerned(failed);
  const bool launches_wait = process.variable("CUDA_LAUNCH_BLOCKING") == "1";
  if (launches_wait && failed.kind == Kind::kLaunch) return {&failed};
  std::vector<const Event*> suspects;
  // A copy between two GPUs can report either one's fault.
  for (const bool any_device : {false, true}) {
    for (const Event* call : process.trace.calls) {
      const bool ran = (call->kind == Kind::kLaunch || call->kind == Kind::kGraphLaunch) && call->result == 0 &&
                       !call->has(wire::kCaptured);
      const bool in_time =
          call->begin >= process.trace.complete_since && call->begin < std::max(failed.begin, failed.end);
      if (ran && in_time && !process.is_finished(*call) && (any_device || device_concerned(*call) == device))
        suspects.push_back(call);
    }
    if (!suspects.empty()) break;
  }
  return suspects;
}

void list_suspects(const Diagnosis& diagnosis, const Process& process, const std::vector<const Event*>& suspects,
                   Finding& finding) {
  constexpr size_t kMostRows = 8;
  constexpr size_t kMostListed = 64;
  std::map<std::tuple<wire::Id, wire::Id, wire::Id>, int> counts;
  const auto key = [](const Event* launch) {
    return std::tuple(launch->kind == Kind::kLaunch ? launch->payload<wire::Launch>().kernel : 0, launch->site.python,
                      launch->site.python != 0 ? 0 : launch->site.native);
  };
  std::vector<const Event*> distinct;
  for (auto launch = suspects.rbegin(); launch != suspects.rend(); ++launch) {
    if (counts[key(*launch)]++ == 0) distinct.push_back(*launch);
  }
  std::vector<Facts> listed;
  if (!distinct.empty()) finding.table = {{"launched at", "kernel", "times"}};
  for (size_t i = std::min(distinct.size(), kMostListed); i-- > 0;) {
    const Event& launch = *distinct[i];
    const std::string name = launch.kind == Kind::kLaunch
                                 ? kernel_name(process.trace, launch.payload<wire::Launch>().kernel)
                                 : "a CUDA graph";
    const std::string place = diagnosis.where(process, launch.site);
    listed.push_back({{"kernel", name}, {"location", place}, {"launches", counts[key(&launch)]}});
    if (i < kMostRows) finding.table.push_back({place, name, fmt::format("{}", counts[key(&launch)])});
  }
  if (distinct.size() > kMostRows)
    finding.evidence.push_back(
        fmt::format("the table shows the latest {} of {} places; `gputrace dump --kind launch` lists all", kMostRows,
                    distinct.size()));
  finding.data.emplace_back("suspects", listed);
}

void add_driver_log(const Process& process, int64_t time_ns, Finding& finding) {
  std::set<std::string_view> shown;
  for (const Failure& record : process.trace.failures) {
    const bool close = std::abs(process.trace.time_ns(record.head.ticks) - time_ns) < kSecond;
    if (record.head.kind == wire::FailureKind::kDriverLog && close && shown.size() < 3 &&
        shown.insert(record.message).second) {
      finding.evidence.push_back(fmt::format("the driver logged: {}", first_line(record.message)));
    }
  }
}

std::string caught_before(const Diagnosis& diagnosis, const Process& process, int64_t after_ns, int64_t before_ns) {
  const Trace& trace = process.trace;
  const auto in_window = [&](uint64_t ticks) {
    return trace.time_ns(ticks) > after_ns && trace.time_ns(ticks) < before_ns;
  };
  for (auto failure = trace.failures.rbegin(); failure != trace.failures.rend(); ++failure) {
    const bool caught =
        failure->head.kind == wire::FailureKind::kReported || failure->head.kind == wire::FailureKind::kThrown;
    if (caught && in_window(failure->head.ticks)) {
      return fmt::format("just before, {} caught an exception raised at {}: {}", name_of(process),
                         diagnosis.where(process, failure->head.site), first_line(describe(*failure), 120));
    }
  }
  for (auto call = trace.calls.rbegin(); call != trace.calls.rend(); ++call) {
    if ((*call)->failed() && (*call)->result == cuda_result::kOutOfMemory && in_window((*call)->begin)) {
      return fmt::format("just before, {} ran out of memory at {} and went on", name_of(process),
                         diagnosis.where(process, (*call)->site));
    }
  }
  return "";
}

}  // namespace gputrace
