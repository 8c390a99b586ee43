// Runs a real call between the steps of its recorder. A recorder has some of these members:
//
//   enter(Call&)       before the call, so that one that never returns still shows
//   leave(Call&)       after it
//   wanted(result)     instead of enter: leave runs only if this says so, or the call failed
//   nested(result)     when another wrapped call made this one; it gets no event of its own
//   passing()          the same, but before the call, which can then be a jump
//   Shortcut           a type whose enter and leave stand in for the recorder's, if its enter says so
//   always(result)     whether or not anything is being recorded
#pragma once

#include "shim/api/table.hpp"
#include "shim/call/call.hpp"
#include "shim/cuda/devices.hpp"
#include "shim/cuda/machine.hpp"
#include "shim/cuda/memory.hpp"
#include "shim/cupti/subscription.hpp"
#include "shim/nccl/last_error.hpp"
#include "tracer/writer/settings.hpp"

namespace gputrace::shim {

struct Checked {
  Kind kind = Kind::kOther;

  static bool wanted(int) { return false; }
  void leave(Call& call) const {
    call.implies_initialisation = kind != Kind::kLastError;
    if (call.failed()) call.open(kind);
  }
};

[[gnu::noinline]] inline void note_circumstances(Call& call) {
  const NoCancellation no_cancellation;
  // "No device" creates no file, since helper processes are often given no GPU on purpose.
  if (!recording() && call.failed() && call.result != cuda_result::kNoDevice) {
    Note().persist();
    add_physical_gpus();
  }
  if (call.entry.library() == Library::kNccl) {
    if (call.failed()) note_nccl_failure(call);
    return;
  }
  if (!session.cuda_ready && note_initialisation(call)) start_cupti(setting("GPUTRACE_CUPTI"));
  note_if_out_of_memory(call);
  if (session.cuda_ready && cuda_result::may_be_the_machines(call.result)) examine_machine();
}

inline void finish(Call& call) {
  if (call.result != 0 || call.finds_memory_taken || !session.cuda_ready.load(kRelaxed)) [[unlikely]]
    note_circumstances(call);
  call.finish();
}

template <class Recorder>
[[gnu::noinline]] void record_afterwards(Entry entry, Recorder recorder, int result, Level outer) {
  const Restore keep_errno(errno);
  constexpr bool kOnlyAsks = std::is_same_v<Recorder, Checked> || std::is_same_v<Recorder, DeviceQuery> ||
                             std::is_same_v<Recorder, MemoryQuery>;
  if (!recording() && !(kOnlyAsks ? start_probing() : start_recording())) return;
  const Restore level(this_thread.level, Level::kShim);
  Call call(entry, outer);
  call.result = result;
  call.timed = false;
  recorder.leave(call);
  finish(call);
}

template <class Row>
inline constexpr Level kLevelOf = Row::kNumber / kApisPerLibrary == static_cast<int>(Library::kNccl) ? Level::kNccl
                                                                                                     : Level::kCuda;

template <class Row>
Entry entry_of(void* real, Caller caller) {
  return {real, caller.return_address, caller.frame, Row::kNumber, Row::kPerThread};
}

template <class Row, class... Arguments>
[[gnu::noinline]] auto record_around(void* real, Caller caller, Arguments... arguments) {
  const auto invoke = reinterpret_cast<typename Row::Function*>(real);
  const Level outer = this_thread.level;
  if (!recording() && !start_recording()) [[unlikely]]
    return invoke(arguments...);
  int& error_number = errno;
  int saved_error = error_number;
  this_thread.level = Level::kShim;
  const Entry entry = entry_of<Row>(real, caller);
  auto recorder = Row::recorder(entry, arguments...);
  Call call(entry, outer);
  recorder.enter(call);
  this_thread.level = kLevelOf<Row>;
  error_number = saved_error;
  const auto result = invoke(arguments...);
  // The id is zero in a child that the call forked, which must not touch its parent's event.
  if (this_thread.id != 0) [[likely]] {
    saved_error = error_number;
    this_thread.level = Level::kShim;
    call.result = result;
    if constexpr (requires { recorder.leave(call); }) recorder.leave(call);
    finish(call);
    error_number = saved_error;
  }
  this_thread.level = outer;
  return result;
}

// Inlined into each wrapper, so that a call which is only passed on costs a few instructions. For the same reason,
// each branch makes its own Entry and recorder.
template <class Row, class... Arguments>
[[gnu::always_inline]] inline auto intercept(void* real, Caller caller, Arguments... arguments) {
  const auto invoke = reinterpret_cast<typename Row::Function*>(real);
  using Result = decltype(invoke(arguments...));
  using Recorder = decltype(Row::recorder({}, arguments...));
  const Level outer = this_thread.level;

  if constexpr (std::is_void_v<Result>) {
    invoke(arguments...);
    Row::recorder(entry_of<Row>(real, caller), arguments...).always();
  } else if constexpr (requires(Recorder recorder) { recorder.always(Result()); }) {
    const Result result = invoke(arguments...);
    Row::recorder(entry_of<Row>(real, caller), arguments...).always(result);
    return result;
  } else if (outer >= kLevelOf<Row>) [[unlikely]] {
    if constexpr (requires(Recorder recorder) { recorder.nested(0); }) {
      const Recorder recorder = Row::recorder(entry_of<Row>(real, caller), arguments...);
      const Result result = invoke(arguments...);
      if (recording()) recorder.nested(result);
      return result;
    }
    if constexpr (requires(Recorder recorder) { recorder.passing(); })
      Row::recorder(entry_of<Row>(real, caller), arguments...).passing();
    return invoke(arguments...);
  } else if constexpr (requires(Recorder recorder) { recorder.wanted(0); }) {
    const Recorder recorder = Row::recorder(entry_of<Row>(real, caller), arguments...);
    this_thread.level = kLevelOf<Row>;
    const Result result = invoke(arguments...);
    this_thread.level = outer;
    const bool failed = result != 0 && static_cast<int>(result) != cuda_result::kNotReady;
    if (failed || !session.cuda_ready.load(kRelaxed) || recorder.wanted(result)) [[unlikely]]
      record_afterwards(entry_of<Row>(real, caller), recorder, result, outer);
    return result;
  } else {
    if constexpr (requires { typename Recorder::Shortcut; }) {
      const Entry entry = entry_of<Row>(real, caller);
      Recorder recorder = Row::recorder(entry, arguments...);
      if (wire::Event* event = Recorder::Shortcut::enter(entry, recorder, outer)) [[likely]] {
        const Result result = invoke(arguments...);
        Recorder::Shortcut::leave(entry, recorder, *event, result, outer);
        return result;
      }
    }
    return record_around<Row>(real, caller, arguments...);
  }
}

}  // namespace gputrace::shim
