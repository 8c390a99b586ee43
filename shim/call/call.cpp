#include "shim/call/call.hpp"

#include "shim/recording/driver_log.hpp"
#include "tracer/format/hash.hpp"

namespace gputrace::shim {

PER_TRACE(KindsSeen, kinds_seen);

namespace {

constexpr uint32_t kMostKeptFailures = 512;

struct KeptEvents {
  WordMap<uint32_t, 1 << 12> times_seen;
  std::atomic<uint32_t> failures;
};

PER_TRACE(KeptEvents, kept);

}  // namespace

void Call::keep_first_of_caller(uint64_t reason) { keep(mix(mix(word(entry.return_address), entry.api), reason)); }

void Call::finish_unusual() {
  const NoCancellation no_cancellation;

  bool keeps = keep_reason_ != 0 && kept.times_seen.increment(keep_reason_) == 1;
  if (failed()) {
    if (event == nullptr) open(Kind::kOther);
    const uint64_t place = mix(mix(event->site.native, event->site.python), uint64_t{event->api} << 32 | result);
    // A count of zero means that the table is full.
    if (kept.times_seen.increment(mix(place, event->device)) <= 1) {
      write_held_driver_messages();
      if (kept.failures++ < kMostKeptFailures)
        keeps = true;
      else
        session.writer.count_drop(wire::kDropFirstFailure);
    }
  }
  // A cached stack is checked only in its top frames, so unwind afresh for an event that is kept.
  if (keeps) event->site.native = exact_native_stack();
  publish();
  if (keeps && session.writer.try_define(wire::KeptEvent{}, {reinterpret_cast<const char*>(event), event->size}) == 0)
    session.writer.count_drop(wire::kDropFirstFailure);
  if (keeps || failed()) session.writer.update_clock();
}

}  // namespace gputrace::shim
