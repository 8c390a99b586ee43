// The shim does not record Gloo or the store, nor anything in a process that ran without it. Such waits are inferred
// from a stack: one that was read from outside, or that of the exception that ended the wait.
#include <algorithm>

#include "analyzers/blame/steps.hpp"
#include "analyzers/blame/time.hpp"

namespace gputrace {
namespace {

bool has_recorded_wait(const Process& process, int thread) {
  return std::ranges::any_of(process.waits, [&](const Wait& wait) {
    return wait.thread == thread && wait.grip != Grip::kWatched && !wait.failed;
  });
}

void add_from_exception(Process& process) {
  for (const Incident& incident : process.incidents) {
    const bool ended_a_wait = incident.means(Meaning::kTimedOut) || incident.means(Meaning::kConnectionLost);
    if (!ended_a_wait || !incident.means(Meaning::kFromGlooOrStore) || incident.call != nullptr) continue;
    // The start of the wait is unknown, so take the last progress, unless that came after the failure.
    const int64_t progress_ns = process.last_progress_ns();
    const bool is_bounded = progress_ns != 0 && progress_ns < incident.time_ns;
    process.waits.push_back({.kind = WaitKind::kHost,
                             .thread = incident.failure()->thread,
                             .site = incident.site(),
                             .since_ns = is_bounded ? progress_ns : incident.time_ns,
                             .seen_ns = incident.time_ns,
                             .is_open = false,
                             .failed = true});
    return;
  }
}

void add_from_sighting(Process& process, const Sighting& sighting) {
  const bool calls_are_known = process.provenance.shows_calls && process.provenance.shows_history;
  if (calls_are_known && !sighting.by_attach && process.last_progress_ns() > sighting.taken_ns) return;
  const bool backward_waits = std::ranges::any_of(sighting.threads, [](const Sighting::Thread& thread) {
    return thread.meanings.has(Meaning::kRunsBackward) && thread.meanings.has(Meaning::kInGpuLibrary);
  });
  for (const Sighting::Thread& thread : sighting.threads) {
    // Skip the driver's and NCCL's own threads, which are always inside those libraries.
    const bool is_programs = thread.is_main || thread.site.python != 0;
    if (!is_programs || has_recorded_wait(process, thread.id)) continue;
    // backward() makes its GPU calls on the autograd threads, so its caller waits whenever they do.
    const bool in_library =
        thread.meanings.has(Meaning::kInGpuLibrary) || (backward_waits && thread.meanings.has(Meaning::kInBackward));
    const bool in_collective = thread.meanings.has(Meaning::kInHostCollective);
    if (calls_are_known ? !in_collective || in_library || thread.still_ns == 0 : !in_library && !in_collective)
      continue;
    // Stacks are watched only from some seconds after the last call, or read just once. A thread that never moved while
    // it was watched has probably been there since that call.
    int64_t since_ns = sighting.taken_ns - thread.still_ns;
    const int64_t progress_ns = calls_are_known ? process.last_progress_ns() : 0;
    if (progress_ns != 0 && (thread.still_ns < kSecond || since_ns - progress_ns < kLongWait))
      since_ns = std::min(since_ns, progress_ns);
    process.waits.push_back({.kind = calls_are_known ? WaitKind::kHost : WaitKind::kInLibrary,
                             .thread = thread.id,
                             .site = thread.site,
                             .since_ns = since_ns,
                             .seen_ns = sighting.taken_ns,
                             .is_open = false});
  }
}

}  // namespace

void complete_waits(const Job& job, Process& process) {
  for (Wait& wait : process.waits) {
    const bool is_polled = wait.kind == WaitKind::kGpu && wait.grip != Grip::kBlocked;
    if (!is_polled || !process.ended() || lived_since(job, process, wait.seen_ns) < kPollsAreFreshFor) continue;
    wait.is_open = false;
    wait.grip = Grip::kWatched;
  }
  const size_t recorded = process.waits.size();
  add_from_exception(process);
  if (process.sighting && process.waits.size() == recorded && !process.succeeded())
    add_from_sighting(process, *process.sighting);
}

}  // namespace gputrace
