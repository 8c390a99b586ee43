#include "shim/recording/step_clock.hpp"

namespace gputrace::shim {

PER_TRACE(std::atomic<uint64_t>, next_step_due);

namespace {

using wire::Kind;

constexpr double kResolutionNs = 100'000, kPauseNs = 1'000'000;
// A call that takes at least this long counts as blocked.
constexpr double kBlockedNs = 50'000;

// Host time during which the GPU may or may not have been busy. The next full synchronisation settles it: if that
// returns at once, the GPU had run out of work.
struct Unsettled {
  struct {
    wire::Id total;
    uint64_t ticks;
  } parts[16];
  size_t count;
  uint64_t host_ticks;
  uint64_t waited_ticks;
};

struct Clock {
  std::atomic<bool> is_held;
  std::atomic<wire::Pulse*> pulse;
  uint64_t clocked;
  const ThreadState* last_thread;
  wire::Site last_site;
  bool gpu_is_idle;
  wire::Site idle_since;  // The call site of the wait that showed the GPU to be idle.
  std::atomic<bool> has_collective;
  uint64_t polled_handle;  // The stream or event, if the last thing clocked was a poll that found it unfinished.
  Unsettled unsettled;
  std::atomic<uint64_t> collection_began;
  std::atomic<uint64_t> collected_ticks;
  std::atomic<wire::Site> collection_site;
};
PER_TRACE(Clock, step_clock);

// No thread ever waits for the clock. If it is held, the time is accounted for at the thread's next call.
class ClockHold {
 public:
  explicit ClockHold(int attempts = 1) {
    while (attempts-- > 0 && !held_) held_ = !step_clock.is_held.exchange(true, std::memory_order_acquire);
  }
  ClockHold(const ClockHold&) = delete;
  ClockHold& operator=(const ClockHold&) = delete;
  ~ClockHold() {
    if (held_) step_clock.is_held.store(false, std::memory_order_release);
  }
  explicit operator bool() const { return held_; }

 private:
  bool held_ = false;
};

uint64_t ticks_in(double nanoseconds) {
  const double ns_per_tick = session.writer.header().clock.ns_per_tick;
  return static_cast<uint64_t>(nanoseconds / (ns_per_tick > 0 ? ns_per_tick : 1));
}

template <class Payload>
const Payload& payload_of(const wire::Event& event) {
  return *reinterpret_cast<const Payload*>(&event + 1);
}

bool is_work(Kind kind) { return kind == Kind::kLaunch || kind == Kind::kGraphLaunch || kind == Kind::kCollective; }
bool is_sync(Kind kind) { return kind == Kind::kSyncDevice || kind == Kind::kSyncStream || kind == Kind::kSyncEvent; }

bool is_upload(const wire::Event& event) {
  if (event.kind != Kind::kCopy) return false;
  const auto& copy = payload_of<wire::Copy>(event);
  return copy.direction == Direction::kHostToDevice ||
         (copy.direction == Direction::kInferred && is_owned_device_memory(copy.destination.kind) &&
          !is_owned_device_memory(copy.source.kind));
}

bool is_working_stream(uint64_t stream) {
  return stream == this_thread.last_launch_stream || stream == this_thread.last_collective_stream;
}

// Whether the call returns only once the thread's latest work is over.
bool awaits_all_work(const wire::Event& event) {
  switch (event.kind) {
    case Kind::kSyncDevice:
      return true;
    case Kind::kSyncStream:
      return is_working_stream(payload_of<wire::Handles>(event).stream);
    case Kind::kSyncEvent:
      return payload_of<wire::Handles>(event).object == this_thread.last_marker &&
             this_thread.last_marker_ticks >= this_thread.last_work_ticks;
    case Kind::kCopy:
      return (event.flags & wire::kBlocking) != 0 && is_working_stream(payload_of<wire::Copy>(event).stream);
    case Kind::kFree:
      return payload_of<wire::Block>(event).kind == Memory::kDevice;
    default:
      return false;
  }
}

void mark_known(bool is_known) {
  if (wire::Pulse* pulse = step_clock.pulse.load(kRelaxed)) store_release(pulse->is_known, is_known);
}

// Returns the time since the clock was last moved.
uint64_t move_clock(uint64_t now, wire::Site site) {
  const uint64_t elapsed = step_clock.clocked != 0 && now > step_clock.clocked ? now - step_clock.clocked : 0;
  if (step_clock.clocked == 0)
    step_clock.pulse = session.writer.find<wire::Pulse>(session.writer.try_define(wire::Pulse{}));
  step_clock.clocked = std::max(step_clock.clocked, now);
  step_clock.last_thread = &this_thread;
  step_clock.last_site = site;
  step_clock.polled_handle = 0;
  if (wire::Pulse* pulse = step_clock.pulse.load(kRelaxed)) {
    store_release(pulse->clocked, step_clock.clocked);
    if (!this_thread.runs_backward) store_release(pulse->thread, this_thread.id);
  }
  return elapsed;
}

wire::Id add_host_time(TimeUse use, wire::Site site, wire::Site before, uint64_t ticks) {
  const wire::Id total = add_time(use, site, before, ticks, step_clock.gpu_is_idle);
  if (step_clock.gpu_is_idle) return total;
  Unsettled& unsettled = step_clock.unsettled;
  unsettled.host_ticks += ticks;
  if (total == 0) return total;
  const wire::Id key = is_dense(use) ? 0 : total;
  size_t index = 0;
  while (index < unsettled.count && unsettled.parts[index].total != key) ++index;
  if (index == std::size(unsettled.parts)) return total;
  if (index == unsettled.count) unsettled.parts[unsettled.count++] = {key, 0};
  unsettled.parts[index].ticks += ticks;
  return total;
}

void list_pause(uint64_t began, wire::Id total) {
  wire::Pulse* pulse = step_clock.pulse.load(kRelaxed);
  if (pulse == nullptr || total == 0) return;
  pulse->pauses[pulse->pause_count % wire::kListedPauses] = {began, total};
  store_release(pulse->pause_count, pulse->pause_count + 1);
}

// The time up to the start of the call.
void close_host_time(const wire::Event& event) {
  const wire::Site before =
      step_clock.last_thread == &this_thread ? this_thread.last_clocked_site : step_clock.last_site;
  const uint64_t began = step_clock.clocked;
  uint64_t elapsed = move_clock(event.begin, event.site);
  if (step_clock.collected_ticks.load(kRelaxed) != 0) {
    const uint64_t collected = std::min(elapsed, step_clock.collected_ticks.exchange(0));
    add_host_time(TimeUse::kCollection, step_clock.collection_site.exchange({}), {}, collected);
    elapsed -= collected;
  }
  if (elapsed >= ticks_in(kPauseNs)) {
    TimeUse use = is_upload(event) ? TimeUse::kBeforeUpload : TimeUse::kPause;
    if (event.kind == Kind::kModuleLoad) use = TimeUse::kLoading;
    list_pause(began, add_host_time(use, event.site, before, elapsed));
  } else if (elapsed != 0 && step_clock.gpu_is_idle) {
    add_host_time(TimeUse::kAfterWait, step_clock.idle_since, {}, elapsed);
  } else if (elapsed != 0) {
    add_host_time(TimeUse::kWork, event.site, {}, elapsed);
  }
}

// `moving` is the part that a copy may have needed for its own bytes.
void add_wait(wire::Site site, uint64_t now, uint64_t moving = 0) {
  const uint64_t waited = move_clock(now, site);
  const bool is_shared = step_clock.has_collective.load(kRelaxed);
  add_time(is_shared ? TimeUse::kSharedWait : TimeUse::kOwnWait, site, {}, waited, step_clock.gpu_is_idle);
  if (!step_clock.gpu_is_idle) step_clock.unsettled.waited_ticks += waited - std::min(waited, moving);
  // A garbage collection on another thread during this wait has not delayed the step.
  step_clock.collected_ticks.store(0, kRelaxed);
}

void note_idle_gpu(wire::Site site) {
  Unsettled& unsettled = step_clock.unsettled;
  if (unsettled.waited_ticks < unsettled.host_ticks / 10) {
    for (const auto& part : std::span(unsettled.parts, unsettled.count)) add_outlasting(part.total, part.ticks);
  }
  unsettled.count = unsettled.host_ticks = unsettled.waited_ticks = 0;
  if (!std::exchange(step_clock.gpu_is_idle, true)) step_clock.idle_since = site;
  step_clock.has_collective.store(false, kRelaxed);
  // The next launch must end the idleness.
  this_thread.clock_due = 0;
}

void add_blocked_call(const wire::Event& event, uint64_t end) {
  // Even pageable memory moves faster than this.
  constexpr double kSlowestBytesPerNs = 4;
  const bool allocates = event.kind == Kind::kAllocate || event.kind == Kind::kFree;
  // cudaFree first waits for the GPU, and that time is not the allocator's.
  const bool frees_behind_work = allocates && awaits_all_work(event) && !step_clock.gpu_is_idle;
  if (event.kind == Kind::kCollective || event.kind == Kind::kGroupEnd) {
    const uint64_t blocked = move_clock(end, event.site);
    add_time(TimeUse::kNccl, event.site, {}, blocked, false);
    step_clock.unsettled.waited_ticks += blocked;
  } else if (event.kind == Kind::kModuleLoad || (allocates && !frees_behind_work)) {
    add_host_time(allocates ? TimeUse::kAllocator : TimeUse::kLoading, event.site, {}, move_clock(end, event.site));
  } else {
    const uint64_t bytes = event.kind == Kind::kCopy ? payload_of<wire::Copy>(event).size : 0;
    add_wait(event.site, end, ticks_in(static_cast<double>(bytes) / kSlowestBytesPerNs));
  }
}

bool may_block(Kind kind) {
  return is_sync(kind) || is_work(kind) || kind == Kind::kCopy || kind == Kind::kFill || kind == Kind::kAllocate ||
         kind == Kind::kFree || kind == Kind::kModuleLoad || kind == Kind::kGroupEnd;
}

}  // namespace

void clock_due_call(const wire::Event& event) {
  this_thread.drives_gpu = true;
  const ClockHold hold;
  if (!hold || !recording()) return;
  close_host_time(event);
  if (is_work(event.kind)) step_clock.gpu_is_idle = false;
  this_thread.times_launch = event.kind == Kind::kLaunch;
  this_thread.clock_due = step_clock.gpu_is_idle ? 0 : event.begin + ticks_in(kResolutionNs);
}

void clock_call(const wire::Event& event) {
  if (event.kind == Kind::kRecordEvent && is_working_stream(payload_of<wire::Handles>(event).stream)) {
    this_thread.last_marker = payload_of<wire::Handles>(event).object;
    this_thread.last_marker_ticks = event.begin;
  }
  if (!this_thread.drives_gpu || !may_block(event.kind) || is_work(event.kind)) return;
  if (event.begin >= this_thread.clock_due) clock_due_call(event);
  this_thread.last_clocked_site = event.site;
  if (is_sync(event.kind)) mark_known(true);
}

void clock_finished_call(const wire::Event& event) {
  if (!this_thread.drives_gpu || !may_block(event.kind)) return;
  if (is_sync(event.kind)) mark_known(false);
  const bool drains = event.result == 0 && awaits_all_work(event);
  // Enqueuing a collective or a graph is work, and takes a while.
  const bool enqueues = is_work(event.kind) || event.kind == Kind::kGroupEnd;
  if (!drains && event.end < event.begin + ticks_in(enqueues ? kPauseNs : kBlockedNs)) return;
  const ClockHold hold;
  if (!hold || !recording()) return;
  close_host_time(event);
  add_blocked_call(event, event.end);
  if (drains) note_idle_gpu(event.site);
}

// A launch blocks while the GPU's queue is full. Then the next is timed too.
void clock_finished_launch(const wire::Event& event) {
  this_thread.times_launch = false;
  const uint64_t now = ticks();
  if (now < event.begin + ticks_in(kBlockedNs)) return;
  if (const ClockHold hold; hold) add_wait(event.site, now);
  this_thread.clock_due = 0;
}

void note_collective_in_flight() {
  if (!step_clock.has_collective.load(kRelaxed)) step_clock.has_collective.store(true, kRelaxed);
}

// The time between two such polls is a wait, unless the thread made another call meanwhile.
void clock_unfinished_poll(uint64_t handle) {
  const uint64_t now = ticks();
  if (now < this_thread.clock_due || !recording()) return;
  const ClockHold hold;
  if (!hold) return;
  if (step_clock.polled_handle == handle) {
    add_wait(this_thread.last_clocked_site, now);
    this_thread.clock_due = now + ticks_in(kResolutionNs);
  }
  step_clock.polled_handle = handle;
}

void begin_collection() {
  step_clock.collection_began.store(ticks(), kRelaxed);
  mark_known(true);
}

void end_collection(wire::Site (*site)()) {
  mark_known(false);
  const uint64_t began = step_clock.collection_began.exchange(0, kRelaxed), now = ticks();
  if (began == 0 || now < began) return;
  if (now - began >= ticks_in(kPauseNs)) step_clock.collection_site = site();
  step_clock.collected_ticks += now - began;
}

void clock_step(StepBasis basis, uint64_t step, bool is_new, uint64_t now) {
  constexpr int kAttempts = 1000;
  const ClockHold hold(kAttempts);
  if (!hold || !recording()) return;
  if (is_new || basis != step_basis()) {
    restart_steps(basis, step);
    step_clock.unsettled.count = 0;
  } else {
    advance_to_step(step, now);
  }
  next_step_due.store(now + ticks_in(kPauseNs), kRelaxed);
}

}  // namespace gputrace::shim
