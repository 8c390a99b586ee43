// One wrapped call that is being recorded.
#pragma once

#include "shim/base/entry.hpp"
#include "shim/process/driver.hpp"
#include "shim/process/environment.hpp"
#include "shim/recording/definitions.hpp"
#include "shim/recording/session.hpp"
#include "shim/recording/steps.hpp"
#include "shim/stacks/site.hpp"
#include "tracer/format/results.hpp"

namespace gputrace::shim {

using wire::Kind;

// Which kinds of work each device has seen, so that the first of each can be kept.
using KindsSeen = uint64_t[wire::kMaxDevices];
extern KindsSeen kinds_seen;

inline bool has_seen(Kind kind, int device) {
  return (std::atomic_ref(kinds_seen[device]).load(kRelaxed) >> static_cast<int>(kind) & 1) != 0;
}

class Call {
 public:
  static constexpr size_t kLargestEvent =
      sizeof(wire::Event) + sizeof(wire::Launch) + wire::kMaxOperands * sizeof(wire::Operand);

  Call(const Entry& entry, Level outer) : entry(entry), outer_(outer) {
    if (this_thread.id == 0) [[unlikely]]
      introduce_thread();
  }

  // Commits the event. `variant` tells apart calls that share a return address.
  template <class Payload>
  [[gnu::always_inline]] Payload& open(Kind kind, const Payload& payload, uint64_t variant = 0) {
    return open_at(capture_site(entry, variant), kind, payload);
  }

  template <class Payload>
  [[gnu::always_inline]] Payload& open_at(wire::Site site, Kind kind, const Payload& payload) {
    constexpr size_t kSize = sizeof(wire::Event) + (std::is_empty_v<Payload> ? 0 : sizeof(Payload));
    const bool is_nccl = entry.library() == Library::kNccl || kind == Kind::kCollective;
    cursor_ = is_nccl ? &this_thread.collectives : &this_thread.calls;
    char* place = session.writer.reserve(*cursor_, is_nccl ? wire::kCollectiveRing : wire::kCallRing,
                                         std::is_same_v<Payload, wire::Launch> ? kLargestEvent : kSize);
    if (place == nullptr) [[unlikely]] {
      place = spare_;
      cursor_ = nullptr;
    }
    if (outer_ == Level::kNccl) flags |= wire::kInsideNccl;
    event = new (place)
        wire::Event{kSize, kind, flags, entry.api, device(), wire::kNotReturned, this_thread.id, site, ticks(), 0};
    auto* stored = reinterpret_cast<Payload*>(event + 1);
    if constexpr (!std::is_empty_v<Payload>) *stored = payload;
    if (cursor_ != nullptr) {
      if (kind == Kind::kLaunch) ++cursor_->chunk->launches;
      cursor_->commit(kSize);
    }
    if (kind != Kind::kLaunch && outer_ == Level::kJob) clock_call(*event);
    return *stored;
  }

  // For an opened launch, graph launch or collective.
  void count_as_work(uint64_t stream) const {
    if ((flags & wire::kCaptured) != 0) return note_captured_work();
    if (outer_ == Level::kNccl) return;
    const bool is_collective = event->kind == Kind::kCollective;
    (is_collective ? this_thread.last_collective_stream : this_thread.last_launch_stream) = stream;
    count_work(*event);
    const bool may_replay_one =
        event->kind == Kind::kGraphLaunch && session.writer.header().identity.first_communicator != 0;
    if (is_collective || may_replay_one) note_collective_in_flight();
  }

  // Takes over the thread's latest event in the call ring.
  void resume(wire::Event& opened) {
    event = &opened;
    cursor_ = &this_thread.calls;
    device_ = opened.device;
  }

  void open(Kind kind) { open(kind, wire::NoPayload{}); }

  template <class Payload>
  Payload& payload() const {
    return *reinterpret_cast<Payload*>(event + 1);
  }

  // The event is the last in its chunk, and a launch has room reserved for its operands.
  void grow(size_t size) {
    std::atomic_ref(event->size).store(event->size + size, std::memory_order_release);
    if (cursor_ != nullptr) cursor_->extend(size);
  }

  // Asks for a permanent copy of the finished event, outside the ring, if no event has been kept for this reason yet.
  void keep(uint64_t reason) { keep_reason_ = reason; }

  // Like keep(), but once for each calling site, so that a call from NCCL's own threads does not use up the job's turn.
  void keep_first_of_caller(uint64_t reason);

  // The first event of each kind on each device is kept.
  void note_selection(int ordinal) {
    const uint64_t bit = 1ULL << static_cast<int>(event->kind);
    if (ordinal < 0 || ordinal >= wire::kMaxDevices) return;
    if (!has_seen(event->kind, ordinal) && (std::atomic_ref(kinds_seen[ordinal]).fetch_or(bit) & bit) == 0) [[unlikely]]
      keep(bit << 8 | ordinal);
  }

  void note_use(int ordinal) {
    note_selection(ordinal);
    if (session.mask_unsettled.load(kRelaxed)) [[unlikely]]
      settle_mask_change();
  }

  void finish() {
    if (result != 0 || keep_reason_ != 0) [[unlikely]]
      return finish_unusual();
    publish();
  }

  int16_t device() {
    if (device_ == kUnasked) device_ = current_device();
    return device_;
  }
  // For a call whose device is known without asking the driver.
  void assume_device(int16_t device) { device_ = device; }
  // The call may have changed the current device, or made the thread's first context.
  int16_t refresh_device() {
    device_ = current_device();
    if (event != nullptr) event->device = device_;
    return device_;
  }

  uint64_t stream(Word handle) const { return entry.stream(handle.value); }

  bool failed() const {
    return result != 0 &&
           result != (entry.library() == Library::kNccl ? nccl_result::kInProgress : cuda_result::kNotReady);
  }

  const Entry& entry;
  wire::Event* event = nullptr;
  int32_t result = 0;
  uint8_t flags = 0;
  bool timed = true;
  bool finds_memory_taken = false;
  bool implies_initialisation = true;  // If it succeeds.

 private:
  static constexpr int16_t kUnasked = -2;

  void publish() {
    if (event == nullptr) return;
    if (timed) std::atomic_ref(event->end).store(ticks(), kRelaxed);
    store_release(event->result, result);
    if (this_thread.times_launch)
      clock_finished_launch(*event);
    else if (event->kind != Kind::kLaunch && outer_ == Level::kJob)
      clock_finished_call(*event);
  }
  void finish_unusual();

  Level outer_;
  int16_t device_ = kUnasked;
  Cursor* cursor_ = nullptr;
  uint64_t keep_reason_ = 0;
  alignas(8) char spare_[kLargestEvent];
};

}  // namespace gputrace::shim
