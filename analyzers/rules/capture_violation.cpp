#include <algorithm>

#include "analyzers/rules/rule.hpp"

namespace gputrace::rules::capture_violation {
namespace {

bool failed_over_capture(const Call& call) {
  return call.failed() && !call.is_nccl() && cuda_result::is_about_capture(call.result);
}

// The last stream capture that began before the incident: the call that began it, and the first call on any thread that
// failed because of it.
struct Capture {
  const Call* begin = nullptr;
  const Call* refused = nullptr;
};

Capture capture_before(const Process& process, int64_t time_ns) {
  Capture capture;
  for (auto call = process.calls.rbegin(); call != process.calls.rend(); ++call) {
    if (call->begin_ns > time_ns) continue;
    if (call->kind == CallKind::kBeginCapture && call->succeeded()) return {&*call, capture.refused};
    if (failed_over_capture(*call) && (call->kind != CallKind::kLastError || capture.refused == nullptr))
      capture.refused = &*call;
  }
  return capture;
}

std::string_view remedy(const Call& call, bool on_other_thread) {
  const bool in_python = call.site.python != 0;
  if (on_other_thread)
    return "keep that thread from calling CUDA during the capture, or capture in thread-local mode "
           "(capture_error_mode=\"thread_local\" in PyTorch, cudaStreamCaptureModeThreadLocal in C++)";
  if (call.result == cuda_result::kCaptureUnjoined)
    return "make the capturing stream wait for each stream that it has forked work to, before the capture ends";
  if (call.result == cuda_result::kCaptureImplicit)
    return "put this work on the capturing stream; the default stream cannot take part in a capture";
  if (call.kind == CallKind::kAllocate || call.kind == CallKind::kFree)
    return in_python ? "run the code once before the capture, so that it sets itself up there"
                     : "allocate before the capture and free after it, or use cudaMallocAsync";
  if (call.kind == CallKind::kSynchronize || call.kind == CallKind::kCopy || call.kind == CallKind::kPoll)
    return in_python
               ? "read no value on the host during a capture (.item(), .cpu(), print, a tensor in an `if`); work it "
                 "out before, or keep it on the GPU"
               : "do not wait for the GPU during a capture; wait before it, or after the graph's launch";
  return "make this call before or after the capture";
}

Finding describe_violation(const Analysis& analysis, const Process& process, const Capture& capture) {
  const Call& call = *capture.refused;
  const bool on_other_thread = capture.begin != nullptr && capture.begin->thread != call.thread &&
                               !passes(process.stacks.python(call.site.python), Landmark::kBackward);
  Finding finding{.summary = fmt::format("{}{} broke the capture of a CUDA graph", describe(process, call),
                                         on_other_thread ? " on another thread" : ""),
                  .evidence = {outcome_of(process, call)},
                  .fix = std::string(remedy(call, on_other_thread)),
                  .data = {{"call", process.name_of(call)}, {"result", call.result}, {"other_thread", on_other_thread}},
                  .place = {&process, call.site}};
  if (call.result == cuda_result::kCaptureInvalidated) {
    finding.confidence = Confidence::kProbable;
    finding.summary = "a call that is not recorded broke the capture of a CUDA graph, probably just before this line";
    finding.fix = "look for a wait, an allocation or a library's set-up before this line, on any thread";
  }
  if (capture.begin != nullptr) {
    finding.evidence.push_back(fmt::format("the capture began at {}", analysis.where(process, capture.begin->site)));
    finding.data.emplace_back("capture_began_at", analysis.where(process, capture.begin->site));
  }
  return finding;
}

Findings check(const Analysis& analysis) {
  Findings found;
  for (const Failing& failing : analysis.own_incidents()) {
    const auto& [process, incident] = failing;
    if (incident.call != nullptr && failed_over_capture(*incident.call)) {
      Capture capture = capture_before(process, incident.call->begin_ns);
      if (capture.refused == nullptr) capture.refused = incident.call;
      found.push_back(about(failing, describe_violation(analysis, process, capture), capture.refused->device));
    } else if (incident.means(Meaning::kAboutCapture)) {
      found.push_back(
          about(failing, {.summary = "the framework refused this line during the capture of a CUDA graph",
                          .evidence = {describe(*incident.failure())},
                          .fix = "move it before the capture, and give the graph tensors that are on the GPU"}));
    }
  }
  return found;
}

}  // namespace

extern const Rule kRule{
    .name = "capture-violation",
    .meaning =
        "A call that is not allowed while a CUDA graph is being captured broke the capture. Later calls report only "
        "\"a previous error during capture\"; the finding gives the first one, on whichever thread it was made.",
    .example = "The model calls .item() inside torch.cuda.graph, or a loader's thread pins memory meanwhile.",
    .fix = "Move that call out of the capture.",
    .data = "call, result, other_thread, capture_began_at",
    .depth = Depth::kMisuse,
    .check = check};

}  // namespace gputrace::rules::capture_violation
