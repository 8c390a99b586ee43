#include "analyzers/sources/wait_tracker.hpp"

#include <algorithm>

namespace gputrace {
namespace {

using wire::Kind;

constexpr size_t kMostWaits = 256;

}  // namespace

void WaitTracker::note_progress(const Event& event) {
  const uint64_t ticks = std::max(event.begin, event.end);
  thread_progress_[event.thread] = ticks;
  uint64_t& on_device = device_progress_[device_concerned(event)];
  on_device = std::max(on_device, event.begin);
  const bool is_work = event.kind == Kind::kLaunch || event.kind == Kind::kGraphLaunch || event.kind == Kind::kCopy ||
                       event.kind == Kind::kCollective || event.kind == Kind::kCreateCommunicator;
  if (is_work) working_threads_.insert(event.thread);
}

void WaitTracker::enter(const Event& event, OpenWait open, bool proves_finished) {
  if (in_call_.size() < kMostWaits) in_call_.push_back({&event, std::move(open), proves_finished});
}

void WaitTracker::advance_to(uint64_t ticks) {
  std::erase_if(in_call_, [&](InCall& call) {
    const Event& event = *call.event;
    if (!event.returned() || event.end > ticks) return false;
    if (event.result == 0 && call.proves_finished) finished_.merge(call.open.horizon);
    // Once a fault has ended one wait, every later one fails at once.
    if (event.failed() && (!broken_ || !cuda_result::is_sticky(broken_result_))) {
      broken_ = std::move(call.open);
      broken_result_ = event.is_nccl() ? 0 : event.result;
      broken_->wait.failed = true;
      broken_->wait.is_open = false;
      broken_->wait.seen_ns = trace_.time_ns(std::max(event.begin, event.end));
    } else if (event.result == 0 && call.proves_finished) {
      broken_.reset();
    }
    return true;
  });
}

void WaitTracker::forget_polls(Kind kind, uint64_t handle) {
  polls_.erase(polls_.lower_bound({kind, handle, INT32_MIN}), polls_.upper_bound({kind, handle, INT32_MAX}));
}

void WaitTracker::take_poll(const Event& event, uint64_t handle, OpenWait open) {
  if (event.failed() || event.has(wire::kInsideNccl)) return;
  const PollKey key{event.kind, handle, event.thread};
  if (event.result == 0) {
    finished_.merge(open.horizon);
    const auto own = polls_.find(key);
    if (own != polls_.end() && own->second.first != own->second.last) answered_polls_.push_back(own->second);
    if (answered_polls_.size() > kMostWaits) answered_polls_.pop_front();
    return forget_polls(event.kind, handle);
  }
  Polls& polls = polls_.try_emplace(key, Polls{&event}).first->second;
  polls.last = &event;
  polls.open = std::move(open);
}

void WaitTracker::begin_in_progress(const Event& event, OpenWait open) {
  in_progress_[event.thread] = {&event, &event, std::move(open)};
}

void WaitTracker::note_still_in_progress(const Event& poll) {
  const auto own = in_progress_.find(poll.thread);
  if (own != in_progress_.end()) own->second.last = &poll;
}

void WaitTracker::end_in_progress(const Member& member) {
  std::erase_if(in_progress_, [&](const auto& entry) { return is_about(entry.first, entry.second, member); });
}

bool WaitTracker::is_busy_with(const Member& member) const {
  return std::ranges::any_of(in_call_, [&](const InCall& call) { return call.open.wait.member == member.id; }) ||
         std::ranges::any_of(in_progress_,
                             [&](const auto& entry) { return is_about(entry.first, entry.second, member); });
}

std::set<const Event*> WaitTracker::unfinished_issuers() const {
  std::set<const Event*> issuers;
  for (const InCall& call : in_call_) issuers.insert(call.open.issuing);
  for (const auto& [thread, polls] : in_progress_) {
    if (is_still_polling(thread, polls)) issuers.insert(polls.open.issuing);
  }
  return issuers;
}

bool WaitTracker::is_about(int32_t thread, const Polls& polls, const Member& member) const {
  const auto created = being_created_.find(thread);
  return polls.open.wait.member == member.id || (created != being_created_.end() && created->second == &member);
}

// The thread has done nothing since its call said "in progress". Older traces have no polls of a communicator's
// state, but they do show whether its creation ended.
bool WaitTracker::is_still_polling(int32_t thread, const Polls& polls) const {
  if (thread_progress_.at(thread) > std::max(polls.first->begin, polls.first->end)) return false;
  const auto created = being_created_.find(thread);
  const bool is_uncreated =
      created != being_created_.end() && !created->second->splits && created->second->state == MemberState::kCreating;
  return polls.last != polls.first || is_uncreated;
}

// The last moment of which the trace can tell.
int64_t WaitTracker::end_ns(const Event* gave_up) const {
  if (gave_up != nullptr) return trace_.time_ns(gave_up->begin);
  return process_.state == State::kRunning && trace_.read_on_own_host ? trace_.read_ns : process_.last_seen_ns;
}

std::optional<OpenWait> WaitTracker::wait_of_polls(const Polls& polls, const Event* gave_up) const {
  OpenWait open = polls.open;
  Wait& wait = open.wait;
  if (!open.order_is_unknown && finished_.covers(open.horizon)) return std::nullopt;
  wait.seen_ns = trace_.time_ns(polls.last->begin);
  wait.is_open = end_ns(gave_up) - wait.seen_ns < kPollsAreFreshFor;
  // PyTorch asks once after each collective, and goes on. That is no wait, unless the answer made it give up.
  const bool gave_up_over_it = gave_up != nullptr && gave_up->thread == wait.thread;
  if (polls.first == polls.last && !(wait.is_open && gave_up_over_it)) return std::nullopt;
  const auto progress = device_progress_.find(wait.device);
  wait.since_ns =
      trace_.time_ns(std::max(polls.first->begin, progress != device_progress_.end() ? progress->second : 0));
  const bool is_own_thread = wait.thread == process_.pid || working_threads_.contains(wait.thread);
  wait.grip = is_own_thread && wait.is_open ? Grip::kPolling : Grip::kWatched;
  return open;
}

int64_t WaitTracker::held_up_until_ns(const Horizon& awaited) const {
  int64_t until_ns = 0;
  for (const Polls& polls : answered_polls_) {
    const bool is_known_work = !Horizon().covers(polls.open.horizon);
    if (is_known_work && awaited.covers(polls.open.horizon))
      until_ns = std::max(until_ns, trace_.time_ns(polls.last->begin));
  }
  return until_ns;
}

std::vector<OpenWait> WaitTracker::open_waits(const Event* gave_up) const {
  std::vector<OpenWait> waits;
  std::set<int32_t> threads_in_nccl;
  for (const InCall& call : in_call_) {
    if (call.open.wait.kind != WaitKind::kGpu) threads_in_nccl.insert(call.event->thread);
  }
  for (const InCall& call : in_call_) {
    const bool is_part_of_nccl_call =
        call.event->has(wire::kInsideNccl) && threads_in_nccl.contains(call.event->thread);
    if (!is_part_of_nccl_call) waits.push_back(call.open);
  }
  if (broken_) waits.push_back(*broken_);
  for (const auto& [thread, polls] : in_progress_) {
    if (!is_still_polling(thread, polls)) continue;
    Wait& wait = waits.emplace_back(polls.open).wait;
    wait.grip = Grip::kPolling;
    wait.seen_ns = trace_.time_ns(polls.last->begin);
    wait.is_open = polls.first == polls.last || end_ns(gave_up) - wait.seen_ns < kPollsAreFreshFor;
    if (!wait.is_open) wait.grip = Grip::kWatched;
  }
  for (const auto& [key, polls] : polls_) {
    if (auto wait = waits.size() < kMostWaits ? wait_of_polls(polls, gave_up) : std::nullopt)
      waits.push_back(std::move(*wait));
  }
  for (OpenWait& open : waits) {
    // The events that ordered the streams may have been overwritten since.
    open.order_is_unknown |= open.wait.kind == WaitKind::kGpu && open.wait.grip == Grip::kBlocked &&
                             open.wait.since_ns < trace_.time_ns(trace_.complete_since) && trace_.complete_since != 0;
    open.held_up_until_ns = held_up_until_ns(open.horizon);
    if (gave_up == nullptr || open.wait.failed) continue;
    open.wait.abandoned = true;
    if (open.wait.is_open) open.wait.seen_ns = end_ns(gave_up);
    // An abort waits for work that is queued behind another communicator's, and so can hang as well.
    const bool abort_hangs = !gave_up->returned() && process_.state == State::kRunning;
    open.wait.is_open &= abort_hangs && open.wait.grip == Grip::kBlocked;
  }
  return waits;
}

}  // namespace gputrace
