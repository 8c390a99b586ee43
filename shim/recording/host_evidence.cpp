#include "shim/recording/host_evidence.hpp"

#include "shim/base/own_stack.hpp"
#include "tracer/inspect/host_resources.hpp"
#include "tracer/inspect/kernel_log.hpp"
#include "tracer/writer/host_notes.hpp"

namespace gputrace::shim {
namespace {

struct Evidence {
  HostNotes notes;
  bool uses_network;
  uint32_t close_looks;
  int64_t last_close_look_ns;
};
PER_TRACE(Evidence, evidence);

bool has_file(const Note& note) { return note && session.writer.extent() != Extent::kNoFile; }

void note_links() {
  Link links[kMostLinks];
  evidence.notes.note(session.writer, list_links(links));
}

void note_kernel_log() {
  // A launcher's trace begins only when its child has died. The analysis goes by each event's time.
  constexpr int64_t kLookBackNs = 60'000'000'000;
  KernelEvent events[16];
  for (const KernelEvent& event : KernelLog().read(events, session.writer.header().clock.origin_ns - kLookBackNs))
    evidence.notes.note(session.writer, event);
}

bool close_look_is_due() {
  constexpr uint32_t kAlwaysTaken = 4;
  constexpr int64_t kPauseNs = 10'000'000'000;
  const int64_t now = clock_ns(CLOCK_MONOTONIC);
  if (++evidence.close_looks > kAlwaysTaken && now - evidence.last_close_look_ns < kPauseNs) return false;
  evidence.last_close_look_ns = now;
  return true;
}

}  // namespace

void note_host(const Note& note, int child_pid, int child_signal) {
  if (!has_file(note)) return;
  on_own_stack([&] {
    HostSample sample = sample_host();
    sample.child_pid = child_pid;
    sample.child_signal = child_signal;
    evidence.notes.note(session.writer, sample);
  });
}

void note_host_after_failure(const Note& note, int child_pid, int child_signal) {
  note_host(note, child_pid, child_signal);
  if (!has_file(note) || !close_look_is_due()) return;
  on_own_stack([] {
    note_kernel_log();
    if (evidence.uses_network) note_links();
  });
}

void note_first_links(const Note& note) {
  if (has_file(note) && !std::exchange(evidence.uses_network, true)) on_own_stack([] { note_links(); });
}

void note_gpu_health(const Note& note, std::span<const GpuHealth> gpus) {
  if (!has_file(note)) return;
  for (const GpuHealth& health : gpus) evidence.notes.note(session.writer, health);
}

}  // namespace gputrace::shim
