#include "analyzers/rules/rule.hpp"

namespace gputrace::rules::wrong_device_stream {
namespace {

struct Clash {
  std::string summary;
  int expected;
  int actual;
};

std::optional<Clash> clash_in(const Process& process, const Call& call) {
  const auto differ = [&](int expected, int actual, std::string_view expectation,
                          std::string_view object) -> std::optional<Clash> {
    if (expected < 0 || actual < 0 || expected == actual) return std::nullopt;
    return Clash{fmt::format("{} uses {} of {}, but {} {}", describe(process, call), object, gpu_name(process, actual),
                             expectation, gpu_name(process, expected)),
                 expected, actual};
  };
  if (call.kind == CallKind::kLaunch)
    return differ(call.device, call.as<Call::Launch>().stream_device, "the current device is", "a stream");
  if (call.kind == CallKind::kCollective) {
    const Call::OnCommunicator& collective = call.as<Call::OnCommunicator>();
    const Member* member = process.member(collective.member);
    return differ(member != nullptr ? member->device : kNoDevice, collective.stream_device, "the communicator is on",
                  "a stream");
  }
  if (call.kind != CallKind::kRecordEvent && call.kind != CallKind::kEventInterval) return std::nullopt;
  const Call::Handles& handles = call.as<Call::Handles>();
  return differ(handles.first_device, handles.second_device,
                call.kind == CallKind::kRecordEvent ? "the stream is on" : "the other event is on", "an event");
}

Finding describe_clash(const Clash& clash, const Call& call) {
  return {.summary = clash.summary,
          .evidence = {call.failed() ? fmt::format("it returned {}", result_name(call))
                                     : "NCCL requires a stream of the communicator's device"},
          .fix = fmt::format("a stream or event belongs to the device that was current when it was made; make one with "
                             "cuda:{} current, or do this work on cuda:{}",
                             clash.expected, clash.actual),
          .data = {{"device", fmt::format("cuda:{}", clash.expected)},
                   {"stream_device", fmt::format("cuda:{}", clash.actual)}},
          .merge_key = ""};
}

Findings check(const Analysis& analysis) {
  Findings found;
  for (const auto& process : analysis.job.processes) {
    const Incident* incident = own_incident(*process);
    if (const auto clash =
            incident != nullptr && incident->call != nullptr ? clash_in(*process, *incident->call) : std::nullopt;
        clash && (incident->call->is_nccl() || !cuda_result::is_sticky(incident->call->result))) {
      found.push_back(about({*process, *incident}, describe_clash(*clash, *incident->call), clash->expected));
      continue;
    }
    // Some drivers run such a launch on the stream's device instead, so a launch counts only if it failed. No program
    // makes that error on purpose, as a probe.
    for (const Call& call : process->calls) {
      const bool refused = call.failed() && call.result == cuda_result::kInvalidHandle;
      const auto clash =
          refused || (call.kind == CallKind::kCollective && !call.replayed) ? clash_in(*process, call) : std::nullopt;
      if (!clash) continue;
      Finding finding = describe_clash(*clash, call);
      finding.severity = call.failed() ? Severity::kError : Severity::kWarning;
      finding.culprits = {{process.get(), clash->expected}};
      finding.place = {process.get(), call.site};
      found.push_back(finding);
      break;
    }
  }
  return found;
}

}  // namespace

extern const Rule kRule{
    .name = "wrong-device-stream",
    .meaning =
        "A launch, an event or a collective uses a stream or event that belongs to another device. Waiting on another "
        "device's event is legal.",
    .example = "A stream is created while cuda:0 is current, and used for a launch after cudaSetDevice(1).",
    .fix = "Keep one stream, and one set of events, for each device.",
    .data = "device, stream_device",
    .depth = Depth::kMisuse,
    .check = check};

}  // namespace gputrace::rules::wrong_device_stream
