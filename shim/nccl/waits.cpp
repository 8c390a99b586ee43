#include "shim/nccl/waits.hpp"

#include "shim/cuda/streams.hpp"
#include "shim/nccl/collectives.hpp"
#include "shim/nccl/last_error.hpp"
#include "tracer/format/hash.hpp"

namespace gputrace::shim {
namespace {

// For each thread and communicator, when its open wait was last recorded; zero if it has none.
using OpenWaits = WordMap<int64_t, 1 << 14>;
PER_TRACE(OpenWaits, open_waits);

uint64_t wait_key(const Communicator& communicator) { return mix(word(&this_thread), word(&communicator)); }

bool wait_is_due(const Communicator& communicator) {
  const int64_t recorded_ns = open_waits.find(wait_key(communicator));
  return recorded_ns == 0 || clock_ns(CLOCK_MONOTONIC_COARSE) - recorded_ns >= kPollRecordPeriodNs;
}

// Each thread that polled ends its own wait. If they have all stopped polling, the next thread to poll ends it for
// them.
bool success_ends_wait(const Communicator& communicator) {
  return communicator.was_awaited.load(kRelaxed) &&
         (communicator.in_progress.load(kRelaxed) || open_waits.find(wait_key(communicator)) != 0);
}

void record_wait(Call& call, Communicator& communicator) {
  if (!wait_is_due(communicator) || !open_waits.set(wait_key(communicator), clock_ns(CLOCK_MONOTONIC_COARSE))) return;
  communicator.was_awaited = true;
  communicator.in_progress = true;
  call.result = ncclInProgress;
  call.open(Kind::kAwaitCommunicator, wire::CommunicatorCall{communicator.id});
  session.writer.update_clock();
}

void record_success(Call& call, Communicator& communicator) {
  if (communicator.record->state == CommunicatorState::kCreating) {
    communicator.record->state = CommunicatorState::kReady;
    disregard_last_error(call.entry);
  }
  if (!success_ends_wait(communicator)) return;
  open_waits.erase(wait_key(communicator));
  communicator.in_progress = false;
  call.open(Kind::kAwaitCommunicator, wire::CommunicatorCall{communicator.id});
}

}  // namespace

// Watchdogs call ncclCommGetAsyncError constantly, so it is recorded only when something has changed.
bool AsyncError::wanted(int) const {
  if (out == nullptr) return false;
  const Communicator* communicator = known_communicator(handle);
  if (communicator == nullptr) return awaits_handles();
  if (*out == ncclInProgress) return wait_is_due(*communicator);
  if (*out != ncclSuccess) return communicator->record->result == 0;
  return communicator->record->state == CommunicatorState::kCreating || awaits_handles() ||
         success_ends_wait(*communicator);
}

void AsyncError::leave(Call& call) const {
  if (call.failed() || out == nullptr) return;
  collect_handles();
  Communicator* communicator = known_communicator(handle);
  if (communicator == nullptr) return;
  if (*out == ncclInProgress) return record_wait(call, *communicator);
  if (*out == ncclSuccess) return record_success(call, *communicator);
  call.result = *out;
  call.open(Kind::kCommunicatorError, wire::CommunicatorCall{communicator->id});
  note_communicator_error(*communicator, *out);
}

void MeetMembers::enter(Call& call) {
  if (!meets) return;
  communicator = find_communicator(handle);
  if (communicator != nullptr) {
    if (!communicator->placed) place_communicator(*communicator, handle, call.entry);
    ++communicator->counts->meetings;
  }
  if (this_thread.group_depth > 0) call.flags |= wire::kGrouped;
  call.open(Kind::kMeetMembers, wire::CommunicatorCall{communicator != nullptr ? communicator->id : 0});
}

// NCCL rejected the call on this rank, so the other ranks still wait for it. Do not count it.
void MeetMembers::leave(Call& call) const {
  if (communicator != nullptr && was_refused(call)) --communicator->counts->meetings;
}

void AwaitSignal::enter(Call& call) const {
  const uint64_t stream_handle = call.stream(stream);
  note_capture(call, stream_handle);
  if (this_thread.group_depth > 0) call.flags |= wire::kGrouped;
  const bool has_signals = count > 0 && signals != nullptr;
  wire::Collective record{.operation = Operation::kReceive,
                          .reduction = wire::kNoReduction,
                          .root = has_signals ? signals->peer : kNoRoot,
                          .stream_device = wire::kNoDevice,
                          .stream = stream_handle};
  if (Communicator* communicator = find_communicator(handle)) {
    if (!communicator->placed) place_communicator(*communicator, handle, call.entry);
    record.communicator = communicator->id;
    record.stream_device = device_of_nccl_stream(*communicator, stream_handle);
  }
  call.open(Kind::kAwaitSignal, record);
}

}  // namespace gputrace::shim
