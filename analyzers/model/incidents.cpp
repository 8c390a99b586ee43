#include "analyzers/model/incidents.hpp"

#include <algorithm>
#include <csignal>

#include "analyzers/describe/words.hpp"
#include "tracer/format/results.hpp"

namespace gputrace {
namespace {

using wire::FailureKind;

constexpr size_t kMostIncidents = 8;
constexpr size_t kMostCauses = 16;

bool is_python(const Failure& failure) {
  return failure.head.kind >= FailureKind::kReported && failure.head.kind <= FailureKind::kShown;
}

bool is_interruption(const Failure& failure) {
  return failure.type == "KeyboardInterrupt" || failure.type == "SystemExit";
}

// A short text, such as 77, turns up anywhere by chance. It must be the first line, or be printed with its type.
bool repeats(std::string_view message, std::string_view text, std::string_view type) {
  constexpr size_t kDistinctive = 16;
  if (text.size() >= kDistinctive) return contains(message, text);
  if (text.empty()) return false;
  const std::string lines = fmt::format("{}\n", message);
  return lines.starts_with(fmt::format("{}\n", text)) || contains(lines, fmt::format("{}: {}\n", type, text)) ||
         contains(lines, fmt::format("{}: '{}'", type, text)) || contains(lines, fmt::format("{}({})", type, text)) ||
         contains(lines, fmt::format("{}('{}')", type, text));
}

// Wrappers quote the original's message. A long one is recorded without its middle, so either end will do.
bool quotes(const Failure& outer, const Failure& inner) {
  constexpr size_t kEnd = 60;
  const std::string_view text = inner.message;
  return repeats(outer.message, slice(text, 0, std::min(kEnd * 2, text.find('\n'))), inner.type) ||
         (text.size() > kEnd && contains(outer.message, text.substr(text.size() - kEnd)) &&
          contains(outer.message, inner.type));
}

bool is_routine(const Event& call) {
  return !call.is_nccl() &&
         (call.result == cuda_result::kShuttingDown || call.result == cuda_result::kPeerAlreadyEnabled);
}

bool is_sticky(const Event& call) { return !call.is_nccl() && call.failed() && cuda_result::is_sticky(call.result); }

bool is_work(const Event& call) {
  return call.result == 0 &&
         (call.kind == Kind::kLaunch || call.kind == Kind::kGraphLaunch || call.kind == Kind::kCollective);
}

// A question that programs ask in order to be told no.
bool is_probe(const Event& call) {
  return call.kind == Kind::kKernelQuery || call.kind == Kind::kDeviceQuery || call.kind == Kind::kOther ||
         call.kind == Kind::kInitialise || call.kind == Kind::kLastError || call.kind == Kind::kEnablePeer;
}

class Detective {
 public:
  explicit Detective(const Process& process) : process_(process), trace_(process.trace) {
    std::merge(trace_.calls.begin(), trace_.calls.end(), trace_.collectives.begin(), trace_.collectives.end(),
               std::back_inserter(events_), [](const Event* a, const Event* b) { return a->begin < b->begin; });
    // NCCL tries things out, and reports what matters as an error of its own.
    for (size_t i = 0; i < events_.size(); ++i) {
      const Event& call = *events_[i];
      if (call.failed() && !is_routine(call) && (is_sticky(call) || !made_by_nccl(call))) failed_.push_back(i);
    }
    if (constexpr size_t kEnds = 64; failed_.size() > 2 * kEnds)
      failed_.erase(failed_.begin() + kEnds, failed_.end() - kEnds);
  }

  Incident from_exception(const Failure& outer) const {
    Incident incident{.exception = &outer, .time_ns = trace_.time_ns(outer.head.ticks)};
    const std::span<const Failure> earlier(trace_.failures.data(), &outer);
    for (auto inner = earlier.rbegin(); inner != earlier.rend() && incident.wrapper == nullptr; ++inner) {
      const bool is_same = inner->head.thread == outer.head.thread && inner->message == outer.message;
      if (inner->head.kind != FailureKind::kReported || is_same ||
          !repeats(outer.message, slice(inner->message, 0, 400), inner->type))
        continue;
      if (inner->head.thread != outer.head.thread || contains(outer.message, inner->type))
        incident.wrapper = std::exchange(incident.exception, &*inner);
    }
    const Failure& origin = *incident.exception;
    for (const Failure* cause = &origin; cause != trace_.failures.data() && incident.causes.size() < kMostCauses &&
                                         cause[-1].head.kind == FailureKind::kCause;)
      incident.causes.push_back(--cause);
    for (const Failure& other : earlier) {
      const bool close = incident.time_ns - trace_.time_ns(other.head.ticks) < kSiblingWindowNs;
      if (incident.wrapper != nullptr && other.head.kind == FailureKind::kReported && close &&
          other.head.thread != origin.head.thread && other.head.thread != outer.head.thread &&
          other.head.site.python == origin.head.site.python) {
        incident.siblings.push_back(&other);
      }
      const bool is_behind =
          quotes(origin, other) || std::any_of(incident.causes.begin(), incident.causes.end(),
                                               [&](const Failure* cause) { return quotes(*cause, other); });
      if (other.head.kind == FailureKind::kThrown && &other < &origin && is_behind &&
          (incident.thrown == nullptr || incident.thrown->head.thread != origin.head.thread ||
           other.head.thread == origin.head.thread)) {
        incident.thrown = &other;
      }
    }
    link_call(incident);
    return incident;
  }

  Incident from_throw(const Failure& thrown) const {
    Incident incident{.thrown = &thrown, .time_ns = trace_.time_ns(thrown.head.ticks)};
    link_call(incident);
    return incident;
  }

  // The first failure that the process never got past. Calls that are not mere probes come first.
  std::optional<Incident> from_calls(bool with_probes) const {
    for (const bool probes : {false, true}) {
      for (const size_t index : failed_) {
        const Event& call = *events_[index];
        if (!is_sticky(call) &&
            (is_probe(call) != probes || (probes && !with_probes) || recovered(index, UINT64_MAX, false)))
          continue;
        Incident incident{.call_is_certain = is_sticky(call) || process_.state == State::kExited,
                          .time_ns = trace_.time_ns(call.begin)};
        attach(incident, index);
        return incident;
      }
    }
    return std::nullopt;
  }

  // A launch failed, and the program went on without looking.
  std::optional<Incident> from_unchecked_call() const {
    for (const size_t index : failed_) {
      const Event& call = *events_[index];
      if (call.kind != Kind::kLaunch) continue;
      const bool result_is_discarded = trace_.api_name(call).starts_with("__cuda");
      if (read_as_last_error(index) || (!result_is_discarded && recovered(index, UINT64_MAX, false))) continue;
      const bool went_on =
          std::any_of(events_.begin() + static_cast<ptrdiff_t>(index), events_.end(), [](const Event* later) {
            return later->result == 0 &&
                   (later->kind == Kind::kCopy || later->kind == Kind::kSyncDevice || later->kind == Kind::kSyncStream);
          });
      if (!result_is_discarded && !went_on) continue;
      // A static runtime's last error cannot be seen, so its program may have looked after all.
      return Incident{.severity = call.is_runtime() ? Severity::kError : Severity::kWarning,
                      .call = &call,
                      .time_ns = trace_.time_ns(call.begin)};
    }
    return std::nullopt;
  }

  // Whether the process put an exception behind it. Cleaning up does not count.
  bool went_on_after(const Failure& failure) const {
    const bool worked = std::any_of(events_.begin(), events_.end(), [&](const Event* call) {
      const bool is_progress = call->kind == Kind::kCreateCommunicator ||
                               (call->kind == Kind::kLaunch && call->result == 0 && !call->has(wire::kInsideNccl));
      return call->begin > failure.head.ticks && is_progress;
    });
    const bool started = process_.start() != nullptr && process_.start()->ticks > failure.head.ticks;
    // Libraries log what goes wrong while they are imported, and carry on.
    const std::vector<Frame> frames = python_frames(trace_, failure.head.site.python);
    const bool within_library =
        is_python(failure) && !frames.empty() && frames.back().function == "<module>" &&
        std::all_of(frames.begin(), frames.end(), [](const Frame& frame) { return is_installed(frame.file); });
    return worked || started || within_library;
  }

 private:
  bool made_by_nccl(const Event& call) const {
    if (call.has(wire::kInsideNccl)) return call.result != cuda_result::kOutOfMemory;
    const auto frame = trace_.find<wire::NativeFrame>(call.site.native);
    return !call.is_nccl() && frame && base_name(library_path(trace_, frame->library)).starts_with("libnccl") &&
           call.result != cuda_result::kOutOfMemory;
  }

  // Whether the process went on to do what the failed call was for.
  bool recovered(size_t index, uint64_t before, bool same_thread) const {
    const Event& failed = *events_[index];
    if (failed.begin < trace_.complete_since && !same_thread) return true;
    for (size_t i = index + 1; i < events_.size() && events_[i]->begin < before; ++i) {
      const Event& later = *events_[i];
      if (later.result != 0 || (same_thread && later.thread != failed.thread)) continue;
      if (is_work(later) && !failed.is_nccl()) return true;
      const bool same_purpose =
          later.kind == failed.kind && later.kind != Kind::kSelectDevice && !later.has(wire::kGrouped);
      if (same_purpose &&
          (later.kind != Kind::kAllocate || later.payload<wire::Block>().kind == failed.payload<wire::Block>().kind))
        return true;
    }
    return false;
  }

  bool read_as_last_error(size_t index) const {
    return std::any_of(failed_.begin(), failed_.end(), [&](size_t later) {
      return later > index && events_[later]->kind == Kind::kLastError &&
             events_[later]->thread == events_[index]->thread && events_[later]->result == events_[index]->result;
    });
  }

  // Follows an error back from where it was read to the call that returned it.
  void attach(Incident& incident, size_t index) const {
    incident.call = events_[index];
    for (auto earlier = failed_.rbegin(); earlier != failed_.rend(); ++earlier) {
      const Event& source = *events_[*earlier];
      if (*earlier >= index) continue;
      if (is_sticky(source) && (is_sticky(*incident.call) || incident.call->is_nccl())) {
        incident.call = &source;
      } else if (source.thread != events_[index]->thread) {
        continue;
      } else if (incident.call->kind == Kind::kLastError && source.result == incident.call->result &&
                 source.kind != Kind::kLastError) {
        if (recovered(*earlier, incident.call->begin, true)) incident.noticed_at = incident.call;
        incident.call = &source;
      }
    }
    // NCCL's own failing call begins after the call that it is part of.
    for (const size_t later : failed_) {
      const Event& inner = *events_[later];
      if (incident.call->is_nccl() && !inner.is_nccl() && inner.thread == incident.call->thread &&
          inner.begin > incident.call->begin && inner.begin < incident.call->end)
        incident.call = &inner;
    }
  }

  bool shares_line(const Event& call, const Failure& exception) const {
    const std::vector<Frame> stack = python_frames(trace_, call.site.python);
    const std::vector<Frame> traceback = python_frames(trace_, exception.head.site.python);
    // The traceback starts at the frame that caught it, and may go on into a helper that raised it.
    const auto own =
        std::find_if(traceback.begin(), traceback.end(), [](const Frame& frame) { return !is_installed(frame.file); });
    const Frame* anchor = own != traceback.end() ? &*own : traceback.empty() ? nullptr : &traceback.front();
    return anchor != nullptr && std::any_of(stack.begin(), stack.end(), [&](const Frame& frame) {
             return frame.line == anchor->line && frame.file == anchor->file;
           });
  }

  void link_call(Incident& incident) const {
    const Failure& failure = incident.thrown != nullptr ? *incident.thrown : *incident.exception;
    for (auto index = failed_.rbegin(); index != failed_.rend(); ++index) {
      const Event& call = *events_[*index];
      if (call.begin > failure.head.ticks) continue;
      const bool poisons_all = is_sticky(call) || call.kind == Kind::kCommunicatorError;
      if (!poisons_all && (call.thread != failure.head.thread || recovered(*index, failure.head.ticks, true))) continue;
      const bool same_place = incident.exception != nullptr
                                  ? shares_line(call, *incident.exception) ||
                                        (incident.thrown != nullptr && call.site.python == failure.head.site.python)
                                  : call.site.python == failure.head.site.python;
      const bool just_before =
          trace_.time_ns(failure.head.ticks) - trace_.time_ns(std::max(call.begin, call.end)) < kSecond;
      if (!same_place && !poisons_all &&
          !(just_before && mentions(failure.message, {"cuda", "nccl", "gpu", "device", "memory", "kernel"})))
        continue;
      incident.call_is_certain = same_place || poisons_all;
      return attach(incident, *index);
    }
  }

  const Process& process_;
  const Trace& trace_;
  std::vector<const Event*> events_;
  std::vector<size_t> failed_;
};

bool crashed(const Process& process) {
  const int signal = process.signal.value_or(0);
  return signal == SIGABRT || signal == SIGSEGV || signal == SIGBUS || signal == SIGILL || signal == SIGFPE ||
         signal == SIGTRAP;
}

// For a process that ended badly without an uncaught exception: the last thing that went wrong and stayed wrong.
Incident explain_bad_ending(const Process& process, const Detective& detective) {
  const std::vector<Failure>& failures = process.trace.failures;
  const auto last = [&](auto predicate) {
    const auto found = std::find_if(failures.rbegin(), failures.rend(), predicate);
    return found != failures.rend() && !detective.went_on_after(*found) ? &*found : nullptr;
  };
  const Failure* exception =
      last([](const Failure& failure) { return is_python(failure) && !is_interruption(failure); });
  const Failure* thrown = last([](const Failure& failure) { return failure.head.kind == FailureKind::kThrown; });
  if (exception != nullptr && (thrown == nullptr || thrown < exception)) return detective.from_exception(*exception);
  if (thrown != nullptr) return detective.from_throw(*thrown);
  if (const auto incident = detective.from_calls(true)) return *incident;
  if (const auto incident = detective.from_unchecked_call()) return *incident;
  return {.thrown = last([](const Failure& failure) { return failure.head.kind == FailureKind::kAbort; }),
          .time_ns = process.last_seen_ns};
}

}  // namespace

void find_incidents(Process& process) {
  const Trace& trace = process.trace;
  const auto failed = [](const Event* call) { return call->failed(); };
  const bool ended_badly = (process.exit_code.value_or(0) != 0 && !process.signal_from_parent) ||
                           (crashed(process) && process.signal_from_parent != process.signal);
  if (!ended_badly && trace.failures.empty() && std::none_of(trace.calls.begin(), trace.calls.end(), failed) &&
      std::none_of(trace.collectives.begin(), trace.collectives.end(), failed)) {
    return;
  }
  const Detective detective(process);
  bool interrupted = false;
  for (auto failure = trace.failures.rbegin();
       failure != trace.failures.rend() && process.incidents.size() < kMostIncidents; ++failure) {
    if (!is_python(*failure) || failure->head.kind == FailureKind::kReported) continue;
    interrupted |= is_interruption(*failure);
    const bool repeats = std::any_of(process.incidents.begin(), process.incidents.end(), [&](const Incident& known) {
      const Failure& other = known.wrapper != nullptr ? *known.wrapper : *known.exception;
      return other.message == failure->message && other.head.site.python == failure->head.site.python;
    });
    if (!repeats && !is_interruption(*failure)) process.incidents.push_back(detective.from_exception(*failure));
  }
  if (!process.incidents.empty()) return;

  if (ended_badly && !interrupted) {
    process.incidents.push_back(explain_bad_ending(process, detective));
  } else if (auto incident = detective.from_calls(false);
             incident && (is_sticky(*incident->call) || !process.succeeded())) {
    // It hangs or was stopped. A live process may be about to recover, or may have handled this and be idle.
    const bool is_fresh = !process.ended() && trace.read_ns - incident->time_ns < kSecond / 5;
    if (!is_sticky(*incident->call) && !incident->call->is_nccl() && (!process.ended() || interrupted))
      incident->severity = Severity::kWarning;
    if (is_sticky(*incident->call) || !is_fresh) process.incidents.push_back(*incident);
  } else if (const auto unchecked = process.succeeded() ? detective.from_unchecked_call() : std::nullopt) {
    process.incidents.push_back(*unchecked);
  }
}

void adopt_relayed_failures(Process& child, Process& parent) {
  for (Incident& relayed : parent.incidents) {
    if (relayed.exception == nullptr) continue;
    const std::vector<Failure>& failures = child.trace.failures;
    const auto original = std::find_if(failures.rbegin(), failures.rend(), [&](const Failure& failure) {
      return is_python(failure) && quotes(*relayed.exception, failure);
    });
    if (original != failures.rend() && child.incidents.empty())
      child.incidents.push_back(Detective(child).from_exception(*original));
    if (original != failures.rend()) child.incidents.front().relayed = true;
    const bool child_failed = !child.incidents.empty() || (child.signal && !child.signal_from_parent);
    relayed.second_hand |= original != failures.rend() ||
                           (child_failed && relayed.call == nullptr && relayed.time_ns >= child.last_seen_ns);
  }
}

bool is_victim_of_wait(const Process& process) {
  if (process.incidents.empty()) return false;
  const Incident& incident = process.incidents.front();
  if (incident.call != nullptr) return incident.call->is_nccl() && incident.call->result == nccl_result::kRemoteError;
  const auto is_distributed = [&](const Failure* failure) {
    if (failure == nullptr) return false;
    const std::vector<Frame> frames = python_frames(process.trace, failure->head.site.python);
    return mentions(failure->type, {"dist", "gloo"}) ||
           (!frames.empty() && contains(frames.front().file, "/distributed/"));
  };
  const bool was_waiting = std::any_of(process.unfinished.begin(), process.unfinished.end(),
                                       [](const Unfinished& operation) { return operation.awaited; });
  // A program's own watchdog gives up without an exception: it aborts the communicator, or the process.
  const bool gave_up = process.signal == SIGABRT ||
                       std::any_of(process.members.begin(), process.members.end(), [](const Member& member) {
                         return member.record.state == wire::CommunicatorState::kAborted;
                       });
  if (was_waiting && gave_up && incident.exception == nullptr && incident.message().empty()) return true;
  return (was_waiting || is_distributed(incident.exception) || is_distributed(incident.thrown)) &&
         mentions(incident.message(), {"timeout", "timed out", "connection closed", "connection reset", "broken pipe",
                                       "was aborted", "failed to recv", "remote process"});
}

}  // namespace gputrace
