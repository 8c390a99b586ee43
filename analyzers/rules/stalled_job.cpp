#include <algorithm>

#include "analyzers/blame/outcome.hpp"
#include "analyzers/rules/rule.hpp"

namespace gputrace::rules::stalled_job {
namespace {

constexpr ptrdiff_t kFewestSteps = 3;

bool is_work(const Call& call) {
  return !call.inside_nccl &&
         (call.kind == CallKind::kLaunch || call.kind == CallKind::kGraphLaunch || call.kind == CallKind::kCollective);
}

// Whether the process's last GPU work repeats many earlier calls from the same place.
bool had_been_stepping(const Process* process) {
  const auto last = std::find_if(process->calls.rbegin(), process->calls.rend(), is_work);
  return last != process->calls.rend() && std::ranges::count_if(process->calls, [&](const Call& call) {
                                            return call.kind == last->kind && call.site == last->site &&
                                                   call.as<Call::Launch>().kernel == last->as<Call::Launch>().kernel;
                                          }) >= kFewestSteps;
}

const Sighting::Thread* main_thread(const Process& process) {
  return process.sighting ? process.sighting->main_thread() : nullptr;
}

bool awaits_requests(const Process* process) {
  return main_thread(*process) != nullptr && main_thread(*process)->meanings.has(Meaning::kAwaitsRequests);
}

Site place_of(const Process& process) {
  if (const Sighting::Thread* thread = main_thread(process)) return thread->site;
  return process.last_call() != nullptr ? process.last_call()->site : Site{};
}

Findings check(const Analysis& analysis) {
  const Job& job = analysis.job;
  const bool timed_out = job.stop == Stop::kStallTimeout;
  Processes workers;
  int64_t still_ns = INT64_MAX;
  for (const auto& process : job.processes) {
    const bool has_worked = process->used_devices != 0 || !process->members.empty();
    if (process->is_launcher || !has_worked || process->fate == Fate::kSucceeded) continue;
    workers.push_back(process.get());
    still_ns = std::min(still_ns, lived_since(job, *process, process->last_progress_ns()));
  }
  if (workers.empty() || !analysis.waits.serious_waits().empty()) return {};
  const bool has_stalled = still_ns >= kLongWait && standstill_ns(job) > 0 &&
                           std::ranges::any_of(workers, had_been_stepping) &&
                           std::ranges::none_of(workers, awaits_requests);
  if (!timed_out && !has_stalled) return {};

  std::map<std::string, Processes> by_place;
  for (const Process* process : workers) by_place[analysis.where(*process, place_of(*process))].push_back(process);
  std::vector<std::pair<std::string, Processes>> places(by_place.begin(), by_place.end());
  // The odd one out is usually the one to look at.
  std::ranges::stable_sort(places, {}, [](const auto& place) { return place.second.size(); });
  const Process& shown = *places.front().second.front();
  const bool was_seen = main_thread(shown) != nullptr;
  Finding finding{.severity = timed_out ? Severity::kError : Severity::kNote,
                  .confidence = Confidence::kProbable,
                  .category = Category::kUnknown,
                  .summary = fmt::format("the job has made no progress for {}, and waits for no GPU; it is {} {} {}",
                                         duration(still_ns), timed_out ? "probably stuck" : "waiting",
                                         was_seen ? "at" : "after", places.front().first),
                  .fix = "find out what it waits for: a data loader's worker, a file system, a lock or a server",
                  .place = {&shown, place_of(shown)},
                  .explains = {.standstills = workers}};
  constexpr size_t kMostShown = 8;
  std::vector<Facts> listed;
  for (const auto& [place, processes] : places) {
    listed.push_back({{"ranks", ranks_of(processes)}, {"location", place}});
    if (workers.size() > 1 && listed.size() <= kMostShown)
      finding.evidence.push_back(
          fmt::format("{}: {} {}", names_of(processes), was_seen ? "at" : "last seen at", place));
  }
  finding.data = {{"idle_seconds", still_ns / kSecond}, {"places", listed}};
  return {finding};
}

}  // namespace

extern const Rule kRule{
    .name = "stalled-job",
    .meaning =
        "A loop that had been stepping has stopped for 5 s or more, no rank waits for a GPU or for another rank, and "
        "no "
        "CPU is busy. The finding says where the ranks are. An idle notebook or server is no stall. It is a note, and "
        "an "
        "error once --stall-timeout has ended the job.",
    .example = "Every rank reads its next batch from a file system that has stopped answering.",
    .fix = "Look at what the line in the finding waits for.",
    .data = "idle_seconds, places: ranks, location",
    .depth = Depth::kStall,
    .check = check};

}  // namespace gputrace::rules::stalled_job
