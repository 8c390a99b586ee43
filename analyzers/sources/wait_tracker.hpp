// Follows what each thread waits for while a trace is replayed: calls that have not returned, and runs of polls.
#pragma once

#include <deque>
#include <set>
#include <unordered_set>

#include "analyzers/sources/in_flight.hpp"

namespace gputrace {

class WaitTracker {
 public:
  // A wait that ends well adds the work that it waited for to `finished`.
  WaitTracker(const Trace& trace, const Process& process, Horizon& finished)
      : trace_(trace), process_(process), finished_(finished) {}

  void note_progress(const Event& event);
  void enter(const Event& event, OpenWait open, bool proves_finished);
  // Ends the calls that had returned by then.
  void advance_to(uint64_t ticks);

  // For polls of streams and events.
  void take_poll(const Event& event, uint64_t handle, OpenWait open);
  void forget_polls(wire::Kind kind, uint64_t handle);

  // For NCCL's calls that say "in progress", and leave the program to poll the communicator's state.
  void begin_in_progress(const Event& event, OpenWait open);
  void note_being_created(int32_t thread, const Member& member) { being_created_[thread] = &member; }
  void note_still_in_progress(const Event& poll);
  void end_in_progress(const Member& member);

  // Whether a call on the member's communicator is blocked or in progress.
  bool is_busy_with(const Member& member) const;
  // The calls that are blocked or in progress, and were to put operations on their streams.
  std::set<const Event*> unfinished_issuers() const;
  // The tick of each thread's latest progress.
  const std::map<int32_t, uint64_t>& thread_progress() const { return thread_progress_; }
  // `gave_up` is the abort after which the process only wound down, or null.
  std::vector<OpenWait> open_waits(const Event* gave_up) const;

 private:
  // A call that had not returned at the moment that the replay has reached.
  struct InCall {
    const Event* event;
    OpenWait open;
    bool proves_finished;
  };
  // A run of polls that all said "not yet".
  struct Polls {
    const Event* first;
    const Event* last;
    OpenWait open;
  };
  using PollKey = std::tuple<wire::Kind, uint64_t, int32_t>;  // What is polled, its handle, and the thread.

  bool is_about(int32_t thread, const Polls& polls, const Member& member) const;
  bool is_still_polling(int32_t thread, const Polls& polls) const;
  int64_t end_ns(const Event* gave_up) const;
  std::optional<OpenWait> wait_of_polls(const Polls& polls, const Event* gave_up) const;
  int64_t held_up_until_ns(const Horizon& awaited) const;

  const Trace& trace_;
  const Process& process_;
  Horizon& finished_;

  std::vector<InCall> in_call_;
  std::optional<OpenWait> broken_;  // The last wait that ended in an error, unless one has succeeded since.
  int32_t broken_result_ = 0;
  std::map<PollKey, Polls> polls_;
  std::deque<Polls> answered_polls_;  // The latest runs that ended in "done".
  // These are by thread.
  std::map<int32_t, Polls> in_progress_;
  std::map<int32_t, const Member*> being_created_;
  std::map<int32_t, uint64_t> thread_progress_;

  std::map<int, uint64_t> device_progress_;
  std::unordered_set<int32_t> working_threads_;
};

}  // namespace gputrace
