// Recording in a process that was started without the shim. A thread of our own does the work, so the job's calls are
// restored whatever becomes of the tool.
#include <pthread.h>

#include "shim/api/table.hpp"
#include "shim/base/background_thread.hpp"
#include "shim/base/glibc.hpp"
#include "shim/cpython/interpreter.hpp"
#include "shim/cuda/machine.hpp"
#include "shim/cupti/subscription.hpp"
#include "shim/inject/imports.hpp"
#include "shim/recording/session.hpp"
#include "tracer/format/snapshot.hpp"
#include "tracer/inspect/injection.hpp"

namespace gputrace::shim {

extern "C" {
[[gnu::visibility("default")]] Injection gputrace_injection;
}

namespace {

constexpr timespec kTick{0, 10'000'000};
constexpr int kTicksPerScan = 25, kTicksWithoutBeat = 300;

bool start_late() {
  if (recording()) return true;
  find_python();
  if (const Note note; note) {
    set_field(session.writer.header().identity.run_id, field_text(gputrace_injection.run_id));
    session.writer.define(wire::LateStart{});
  }
  return start_recording();
}

void* record_until_stopped(void*) {
  Injection& shared = gputrace_injection;
  if (!start_late()) return store_release(shared.state, Injection::kFailed), nullptr;
  start_cupti(field_text(shared.cupti), driver_apis());
  // Normally the first wrapped call does this, but a job that calls only through pointers that it looked up earlier
  // never reaches a wrapper.
  look_for_initialised_driver();
  redirect_imports();
  store_release(shared.state, Injection::kRecording);
  uint32_t last_beat = 0;
  for (int tick = 1, silent = 0; load_acquire(shared.stop) == 0 && silent < kTicksWithoutBeat; ++tick) {
    nanosleep(&kTick, nullptr);
    const uint32_t beat = load_acquire(shared.heartbeat);
    silent = std::exchange(last_beat, beat) == beat ? silent + 1 : 0;
    if (tick % kTicksPerScan != 0) continue;
    look_for_initialised_driver();
    redirect_imports();
  }
  restore_imports();
  stop_cupti();
  if (const Note note; note) session.writer.update_clock();
  store_release(shared.state, Injection::kIdle);
  return nullptr;
}

// The thread does not live on in a forked child, so nothing there would end the redirection.
void stop_in_child() {
  if (std::exchange(gputrace_injection.state, Injection::kIdle) != Injection::kIdle) session.phase = Phase::kOff;
}

[[gnu::constructor]] void announce_load() { store_release(gputrace_injection.state, Injection::kIdle); }

}  // namespace

// Runs on a borrowed thread of the job.
extern "C" [[gnu::visibility("default")]] void gputrace_inject() {
  auto idle = Injection::kIdle;
  if (!std::atomic_ref(gputrace_injection.state).compare_exchange_strong(idle, Injection::kStarting)) return;
  if (static bool watches_forks; !std::exchange(watches_forks, true))
    __register_atfork(nullptr, nullptr, stop_in_child, nullptr);
  if (!start_background_thread(record_until_stopped)) store_release(gputrace_injection.state, Injection::kFailed);
}

}  // namespace gputrace::shim
