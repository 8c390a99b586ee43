#include "analyzers/blame/detective.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <span>
#include <utility>

#include "analyzers/knowledge/installed_code.hpp"
#include "tracer/format/text.hpp"
#include "tracer/values/symbols.hpp"

namespace gputrace {
namespace {

constexpr size_t kMostCauses = 16;

// Whether `message` quotes `text`. A short text, such as "77", can occur by chance, so it must be the whole first line
// or follow its exception's type.
bool repeats(std::string_view message, std::string_view text, std::string_view type) {
  constexpr size_t kDistinctive = 16;
  if (text.size() >= kDistinctive) return contains(message, text);
  if (text.empty()) return false;
  const std::string lines = fmt::format("{}\n", message);
  return lines.starts_with(fmt::format("{}\n", text)) || contains(lines, fmt::format("{}: {}\n", type, text)) ||
         contains(lines, fmt::format("{}: '{}'", type, text)) || contains(lines, fmt::format("{}({})", type, text)) ||
         contains(lines, fmt::format("{}('{}')", type, text));
}

bool is_routine(const Call& call) {
  return !call.is_nccl() &&
         (call.result == cuda_result::kShuttingDown || call.result == cuda_result::kPeerAlreadyEnabled);
}

// NCCL makes CUDA calls that are allowed to fail, and returns an error of its own for the failures that matter.
bool is_nccls_business(const Call& call) {
  return call.inside_nccl && !call.failed_for_good() && call.result != cuda_result::kOutOfMemory;
}

bool is_work(const Call& call) {
  return call.succeeded() &&
         (call.kind == CallKind::kLaunch || call.kind == CallKind::kGraphLaunch || call.kind == CallKind::kCollective);
}

// Whether programs make this call to test for something, and expect that it may fail.
bool is_probe(const Call& call) {
  return call.kind == CallKind::kKernelQuery || call.kind == CallKind::kDeviceQuery || call.kind == CallKind::kOther ||
         call.kind == CallKind::kInitialise || call.kind == CallKind::kLastError || call.kind == CallKind::kEnablePeer;
}

bool has_same_purpose(const Call& later, const Call& failed) {
  if (later.kind != failed.kind || later.kind == CallKind::kSelectDevice || later.grouped) return false;
  if (later.kind == CallKind::kBookkeeping) return later.name == failed.name;
  return later.as<Call::Block>().kind == failed.as<Call::Block>().kind;
}

}  // namespace

// A long message is recorded without its middle, so a match of either its start or its end counts.
bool quotes(const Exception& outer, const Exception& inner) {
  constexpr size_t kEnd = 60;
  const std::string_view text = inner.message;
  return repeats(outer.message, slice(text, 0, std::min(kEnd * 2, text.find('\n'))), inner.type) ||
         (text.size() > kEnd && contains(outer.message, text.substr(text.size() - kEnd)) &&
          contains(outer.message, inner.type));
}

Detective::Detective(const Process& process) : process_(process), calls_(process.calls) {
  for (size_t i = 0; i < calls_.size(); ++i) {
    if (calls_[i].failed() && !is_routine(calls_[i]) && !is_nccls_business(calls_[i])) failed_.push_back(i);
  }
  if (constexpr size_t kEnds = 64; failed_.size() > 2 * kEnds)
    failed_.erase(failed_.begin() + kEnds, failed_.end() - kEnds);
}

Incident Detective::from_exception(const Exception& outer) const {
  Incident incident{.exception = &outer, .time_ns = outer.time_ns};
  const std::span<const Exception> earlier(process_.exceptions.data(), &outer);
  for (auto inner = earlier.rbegin(); inner != earlier.rend() && incident.wrapper == nullptr; ++inner) {
    const bool is_same = inner->thread == outer.thread && inner->message == outer.message;
    if (inner->how != Raised::kReported || is_same ||
        !repeats(outer.message, slice(inner->message, 0, 400), inner->type))
      continue;
    if (inner->thread != outer.thread || contains(outer.message, inner->type))
      incident.wrapper = std::exchange(incident.exception, &*inner);
  }
  const Exception& origin = *incident.exception;
  for (const Exception* cause = &origin;
       cause != process_.exceptions.data() && incident.causes.size() < kMostCauses && cause[-1].how == Raised::kCause;)
    incident.causes.push_back(--cause);
  for (const Exception& other : earlier) {
    const bool failed_alongside =
        other.how == Raised::kReported && incident.time_ns - other.time_ns < kSiblingWindowNs &&
        other.thread != origin.thread && other.thread != outer.thread && other.site.python == origin.site.python;
    if (incident.wrapper != nullptr && failed_alongside) incident.siblings.push_back(&other);
    if (other.how != Raised::kThrown || &other >= &origin) continue;
    const bool is_behind = quotes(origin, other) || std::ranges::any_of(incident.causes, [&](const Exception* cause) {
                             return quotes(*cause, other);
                           });
    const bool has_closer =
        incident.thrown != nullptr && incident.thrown->thread == origin.thread && other.thread != origin.thread;
    if (is_behind && !has_closer) incident.thrown = &other;
  }
  link_call(incident);
  return incident;
}

Incident Detective::from_throw(const Exception& thrown) const {
  Incident incident{.thrown = &thrown, .time_ns = thrown.time_ns};
  link_call(incident);
  return incident;
}

std::optional<Incident> Detective::from_calls(bool with_probes) const {
  for (const bool probes : {false, true}) {
    for (const size_t index : failed_) {
      const Call& call = calls_[index];
      const bool is_wanted = is_probe(call) == probes && (with_probes || !probes);
      if (!call.failed_for_good() && (!is_wanted || recovered(index, INT64_MAX, false))) continue;
      Incident incident{.call_is_certain = call.failed_for_good() || process_.state == State::kExited,
                        .time_ns = call.is_nccl() ? call.latest_ns() : call.begin_ns};
      attach(incident, index);
      return incident;
    }
  }
  return std::nullopt;
}

std::optional<Incident> Detective::from_unchecked_call() const {
  for (const size_t index : failed_) {
    const Call& call = calls_[index];
    if (call.kind != CallKind::kLaunch) continue;
    const bool result_is_discarded = process_.name_of(call).starts_with("__cuda");
    if (read_as_last_error(index) || (!result_is_discarded && recovered(index, INT64_MAX, false))) continue;
    const bool went_on = std::ranges::any_of(std::span(calls_).subspan(index), [](const Call& later) {
      return later.succeeded() && (later.kind == CallKind::kCopy || later.kind == CallKind::kSynchronize);
    });
    if (!result_is_discarded && !went_on) continue;
    // cudaGetLastError is not recorded for a static runtime, so such a program may have checked after all.
    return Incident{.severity = call.api == Api::kRuntime ? Severity::kError : Severity::kWarning,
                    .call = &call,
                    .survived = true,
                    .time_ns = call.begin_ns};
  }
  return std::nullopt;
}

std::optional<Incident> Detective::from_printed_error() const {
  const auto name_of = [&](const Kernel& kernel) { return bare_function_name(demangle(kernel.name)); };
  for (const size_t index : failed_) {
    const Call& call = calls_[index];
    if (call.kind != CallKind::kLaunch) continue;
    const uint32_t kernel = call.as<Call::Launch>().kernel;
    const bool was_printed = std::ranges::any_of(std::span(calls_).subspan(index), [&](const Call& later) {
      return later.kind == CallKind::kDescribeError && later.as<Call::Launch>().kernel == kernel;
    });
    // If an exception follows at once, the error's text was fetched for that exception, which was then handled.
    const bool was_raised = std::ranges::any_of(process_.exceptions, [&](const Exception& exception) {
      return exception.how != Raised::kDriverLog && exception.thread == call.thread &&
             exception.time_ns > call.begin_ns && exception.time_ns < call.begin_ns + kSecond;
    });
    if (!was_printed || was_raised) continue;
    // An autotuner may print the errors of variants that it skips, so ignore a kernel if one of that name has run.
    const std::string name = name_of(process_.kernel(kernel));
    const bool has_run = std::ranges::any_of(process_.kernels, [&](const auto& entry) {
      return entry.second.device != kNoDevice && name_of(entry.second) == name;
    });
    if (!has_run) return Incident{.call = &call, .was_only_printed = true, .survived = true, .time_ns = call.begin_ns};
  }
  return std::nullopt;
}

bool Detective::went_on_after(const Exception& exception) const {
  const bool worked = std::ranges::any_of(calls_, [&](const Call& call) {
    const bool is_progress = call.kind == CallKind::kCreateCommunicator ||
                             (call.kind == CallKind::kLaunch && call.succeeded() && !call.inside_nccl);
    return call.begin_ns > exception.time_ns && is_progress;
  });
  const bool started = process_.start() != nullptr && process_.start()->time_ns > exception.time_ns;
  // Libraries log what goes wrong while they are imported, and carry on.
  const std::vector<Frame> frames = process_.stacks.python(exception.site.python);
  const bool within_library = exception.is_python() && !frames.empty() && frames.back().function == "<module>" &&
                              std::ranges::all_of(frames, is_installed, &Frame::file);
  return worked || started || within_library;
}

// Whether the process went on to do what the failed call was for.
bool Detective::recovered(size_t index, int64_t before_ns, bool same_thread) const {
  const Call& failed = calls_[index];
  if (failed.begin_ns < process_.provenance.all_calls_since_ns && !same_thread &&
      failed.kind != CallKind::kCommunicatorError)
    return true;
  if (has_new_communicator(failed, before_ns)) return true;
  for (size_t i = index + 1; i < calls_.size() && calls_[i].begin_ns < before_ns; ++i) {
    const Call& later = calls_[i];
    if (!later.succeeded() || (same_thread && later.thread != failed.thread)) continue;
    if ((is_work(later) && !failed.is_nccl()) || has_same_purpose(later, failed)) return true;
  }
  return false;
}

// A communicator never recovers from an error. The job recovers by creating and using a new one.
bool Detective::has_new_communicator(const Call& failed, int64_t before_ns) const {
  return failed.is_nccl() && std::ranges::any_of(process_.members, [&](const Member& member) {
           const bool was_used = member.collective_count + member.transfer_count != 0;
           return member.began_ns > failed.begin_ns && member.began_ns < before_ns && was_used;
         });
}

bool Detective::read_as_last_error(size_t index) const {
  return std::ranges::any_of(failed_, [&](size_t later) {
    return later > index && calls_[later].kind == CallKind::kLastError &&
           calls_[later].thread == calls_[index].thread && calls_[later].result == calls_[index].result;
  });
}

// Follows an error back from where it was read to the call that returned it.
void Detective::attach(Incident& incident, size_t index) const {
  incident.call = &calls_[index];
  for (auto earlier = failed_.rbegin(); earlier != failed_.rend(); ++earlier) {
    const Call& source = calls_[*earlier];
    if (*earlier >= index) continue;
    const bool left_its_error = source.thread == calls_[index].thread && incident.call->kind == CallKind::kLastError &&
                                source.result == incident.call->result && source.kind != CallKind::kLastError;
    if (source.failed_for_good() && (incident.call->failed_for_good() || incident.call->is_nccl())) {
      incident.call = &source;
    } else if (left_its_error) {
      if (recovered(*earlier, incident.call->begin_ns, true)) incident.noticed_at = incident.call;
      incident.call = &source;
    }
  }
  // If a CUDA call failed inside the failing NCCL call, take that inner call as the cause.
  for (const size_t later : failed_) {
    const Call& inner = calls_[later];
    const Call& outer = *incident.call;
    if (outer.is_nccl() && !inner.is_nccl() && inner.thread == outer.thread && inner.begin_ns > outer.begin_ns &&
        inner.begin_ns < outer.end_ns)
      incident.call = &inner;
  }
}

bool Detective::shares_line(const Call& call, const Exception& exception) const {
  const std::vector<Frame> traceback = process_.stacks.python(exception.site.python);
  if (traceback.empty()) return false;
  // The traceback starts at the frame that caught the exception, and may go on into a helper that raised it.
  const auto own = std::ranges::find_if_not(traceback, is_installed, &Frame::file);
  const Frame& anchor = own != traceback.end() ? *own : traceback.front();
  return std::ranges::any_of(process_.stacks.python(call.site.python), [&](const Frame& frame) {
    return frame.line == anchor.line && frame.file == anchor.file;
  });
}

void Detective::link_call(Incident& incident) const {
  const Exception& failure = incident.thrown != nullptr ? *incident.thrown : *incident.exception;
  for (auto index = failed_.rbegin(); index != failed_.rend(); ++index) {
    const Call& call = calls_[*index];
    if (call.begin_ns > failure.time_ns) continue;
    const bool poisons_all = call.failed_for_good() || (call.kind == CallKind::kCommunicatorError &&
                                                        !has_new_communicator(call, failure.time_ns));
    if (!poisons_all && (call.thread != failure.thread || recovered(*index, failure.time_ns, true))) continue;
    const bool same_place = (incident.exception != nullptr && shares_line(call, *incident.exception)) ||
                            (incident.thrown != nullptr && call.site.python == failure.site.python);
    const bool follows_closely = failure.time_ns - call.latest_ns() < kSecond && failure.means(Meaning::kAboutGpuWork);
    if (!same_place && !poisons_all && !follows_closely) continue;
    incident.call_is_certain = same_place || poisons_all;
    return attach(incident, *index);
  }
}

}  // namespace gputrace
