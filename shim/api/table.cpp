#include "shim/api/table.hpp"

#include "shim/cuda/machine.hpp"
#include "shim/process/missing_imports.hpp"
#include "shim/recording/session.hpp"
#include "shim/stacks/unwinder.hpp"
#include "tracer/writer/settings.hpp"

namespace gputrace::shim {
namespace {

// Only under a Note, which guards the buffer.
std::string_view api_names() {
  static constinit FixedText<16384> names;
  names.shorten(0);
  for (const std::span<const Api> apis : {runtime_apis(), driver_apis(), nccl_apis()}) {
    for (size_t i = 0; i < kApisPerLibrary; ++i) names << (i < apis.size() ? apis[i].symbol : "") << '\0';
  }
  return names.view();
}

// Runs `next` under the same Note.
template <class Next>
void begin_probing_and(Next next) {
  const Phase phase = session.phase;
  if (phase == Phase::kOff || phase == Phase::kCramped || this_thread.in_note) return;
  const Restore keep_errno(errno);
  const NoCancellation no_cancellation;
  if (!recording_disabled()) prepare_unwinder();
  look_for_missing_imports();
  const Note note;
  if (!note) return;
  note.begin_probing(api_names());
  next(note);
}

}  // namespace

bool start_probing() {
  if (session.phase != Phase::kProbing) begin_probing_and([](const Note& note) { note.persist_unless_helper(); });
  return !this_thread.in_note && (session.phase == Phase::kProbing || recording());
}

bool start_recording() {
  begin_probing_and([](const Note& note) { note.begin_recording(); });
  if (this_thread.in_note || !recording()) return false;
  add_physical_gpus();
  return true;
}

}  // namespace gputrace::shim
