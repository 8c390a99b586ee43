#include "shim/core/call.hpp"

#include "shim/cuda/machine.hpp"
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

void Call::finish_unusual() {
  const NoCancellation no_cancellation;
  if (!session.cuda_ready && entry.library() != Library::kNccl) note_initialisation(entry, result);
  bool keeps = keep_reason_ != 0 && kept.times_seen.increment(keep_reason_) == 1;
  if (failed()) {
    if (event == nullptr) open(Kind::kOther);
    const uint64_t place = mix(mix(event->site.native, event->site.python), uint64_t{event->api} << 32 | result);
    if (kept.times_seen.increment(mix(place, event->device)) == 1) {
      if (kept.failures++ < kMostKeptFailures)
        keeps = true;
      else
        session.writer.count_drop(wire::kDropFirstFailure);
    }
  }
  // The cached stack is only checked near its top; what is kept deserves an exact one.
  if (keeps) event->site.native = exact_native_stack();
  if (result == cuda_result::kOutOfMemory && entry.library() != Library::kNccl) {
    const bool names_device =
        event->kind == Kind::kAllocate || event->kind == Kind::kCreateContext || event->kind == Kind::kSelectDevice;
    note_memory_state(!names_device                    ? event->device
                      : event->kind == Kind::kAllocate ? payload<wire::Block>().device
                                                       : payload<wire::Ordinals>().ordinal);
  }
  publish();
  if (keeps) session.writer.define(wire::KeptEvent{}, {reinterpret_cast<const char*>(event), event->size});
  if (keeps || failed()) session.writer.update_clock();
}

}  // namespace gputrace::shim
