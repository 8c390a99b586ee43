#include "analyzers/rules/shared/suspects.hpp"

#include <algorithm>

namespace gputrace {

std::vector<const Call*> suspect_launches(const Process& process, const Call& failed) {
  const int device = failed.work_device;
  const bool launches_wait = process.variable("CUDA_LAUNCH_BLOCKING") == "1";
  if (launches_wait && failed.kind == CallKind::kLaunch) return {&failed};
  constexpr size_t kMostSuspects = 1 << 20;
  std::vector<const Call*> suspects;
  // A copy between two GPUs can report either one's fault.
  for (const bool any_device : {false, true}) {
    for (const Call& call : process.calls) {
      const bool ran =
          (call.kind == CallKind::kLaunch || call.kind == CallKind::kGraphLaunch) && call.succeeded() && !call.captured;
      const bool in_time = call.begin_ns >= process.provenance.all_calls_since_ns && call.begin_ns < failed.latest_ns();
      if (!ran || !in_time || call.finished || !(any_device || call.work_device == device)) continue;
      const auto graph = process.graphs.find(call.as<Call::Handles>().graph);
      if (graph == process.graphs.end()) {
        suspects.push_back(&call);
      } else if (suspects.size() < kMostSuspects) {
        for (const Call& inside : graph->second) suspects.push_back(&inside);
      }
    }
    if (!suspects.empty()) break;
  }
  return suspects;
}

void list_suspects(const Analysis& analysis, const Process& process, const std::vector<const Call*>& suspects,
                   Finding& finding) {
  constexpr size_t kMostRows = 8;
  constexpr size_t kMostListed = 64;
  std::map<std::tuple<uint32_t, uint32_t, uint32_t>, int> counts;
  const auto key = [](const Call* launch) {
    return std::tuple(launch->kind == CallKind::kLaunch ? launch->as<Call::Launch>().kernel : 0, launch->site.python,
                      launch->site.python != 0 ? 0 : launch->site.native);
  };
  std::vector<const Call*> distinct;
  for (auto launch = suspects.rbegin(); launch != suspects.rend(); ++launch) {
    if (counts[key(*launch)]++ == 0) distinct.push_back(*launch);
  }
  std::vector<Facts> listed;
  if (!distinct.empty()) finding.table = {{"launched at", "kernel", "times"}};
  for (size_t i = std::min(distinct.size(), kMostListed); i-- > 0;) {
    const Call& launch = *distinct[i];
    const std::string name =
        launch.kind == CallKind::kLaunch ? kernel_name(process, launch.as<Call::Launch>().kernel) : "a CUDA graph";
    const std::string place = analysis.where(process, launch.site);
    listed.push_back(
        {{"kernel", name}, {"location", place}, {"launches", counts[key(&launch)]}, {"in_graph", launch.replayed}});
    if (i < kMostRows)
      finding.table.push_back(
          {place, name + (launch.replayed ? " (in a CUDA graph)" : ""), fmt::format("{}", counts[key(&launch)])});
  }
  if (distinct.size() > kMostRows)
    finding.evidence.push_back(
        fmt::format("the table shows the latest {} of {} places; `gputrace dump --kind launch` lists all", kMostRows,
                    distinct.size()));
  finding.data.emplace_back("suspects", listed);
}

void add_driver_log(const Process& process, int64_t time_ns, Finding& finding) {
  std::set<std::string_view> shown;
  for (const Exception& record : process.exceptions) {
    const bool close = std::abs(record.time_ns - time_ns) < kSecond;
    if (record.how == Raised::kDriverLog && close && shown.size() < 3 && shown.insert(record.message).second) {
      finding.evidence.push_back(fmt::format("the driver logged: {}", first_line(record.message)));
    }
  }
}

std::string describe(const Analysis& analysis, const Process& process, const Caught& caught) {
  if (caught.exception == nullptr)
    return fmt::format("just before, {} ran out of memory at {} and went on", name_of(process),
                       analysis.where(process, caught.call->site));
  return fmt::format("just before, {} caught an exception raised at {}: {}", name_of(process),
                     analysis.where(process, caught.exception->site), first_line(describe(*caught.exception), 120));
}

}  // namespace gputrace
