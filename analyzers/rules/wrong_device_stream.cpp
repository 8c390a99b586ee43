#include "analyzers/rule.hpp"

namespace gputrace {
namespace {

struct Clash {
  std::string summary;
  int expected;
  int actual;
};

std::optional<Clash> clash_in(const Process& process, const Event& call) {
  const std::string what = describe(process.trace, call);
  const auto differ = [&](int expected, int actual, std::string_view expectation,
                          std::string_view object) -> std::optional<Clash> {
    if (expected < 0 || actual < 0 || expected == actual) return std::nullopt;
    return Clash{fmt::format("{} uses {} of {}, but {} {}", what, object, gpu_name(process, actual), expectation,
                             gpu_name(process, expected)),
                 expected, actual};
  };
  if (call.kind == Kind::kLaunch)
    return differ(call.device, call.payload<wire::Launch>().stream_device, "the current device is", "a stream");
  if (call.kind == Kind::kCollective) {
    const auto communicator = process.trace.find<wire::Communicator>(call.payload<wire::Collective>().communicator);
    return differ(communicator ? communicator->device : -1, call.payload<wire::Collective>().stream_device,
                  "the communicator is on", "a stream");
  }
  if (call.kind != Kind::kRecordEvent && call.kind != Kind::kEventInterval) return std::nullopt;
  const wire::Handles& handles = call.payload<wire::Handles>();
  return differ(handles.stream_device, handles.object_device,
                call.kind == Kind::kRecordEvent ? "the stream is on" : "the other event is on", "an event");
}

Finding describe_clash(const Clash& clash, const Event& call) {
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

void check(Diagnosis& diagnosis) {
  for (const auto& process : diagnosis.job.processes) {
    const Incident* incident = diagnosis.open_incident(*process);
    if (const auto clash =
            incident != nullptr && incident->call != nullptr ? clash_in(*process, *incident->call) : std::nullopt;
        clash && (incident->call->is_nccl() || !cuda_result::is_sticky(incident->call->result))) {
      diagnosis.report({*process, *incident}, describe_clash(*clash, *incident->call), clash->expected);
      continue;
    }
    // Some drivers run a launch on the stream's device instead, so only a refusal counts. Nobody probes with one.
    for (const auto* calls : {&process->trace.calls, &process->trace.collectives}) {
      for (const Event* call : *calls) {
        const bool refused = call->failed() && call->result == cuda_result::kInvalidHandle;
        const auto clash = refused || (call->kind == Kind::kCollective && !call->has(wire::kReplayed))
                               ? clash_in(*process, *call)
                               : std::nullopt;
        if (!clash) continue;
        Finding finding = describe_clash(*clash, *call);
        finding.severity = call->failed() ? Severity::kError : Severity::kWarning;
        finding.culprits = {{process.get(), clash->expected}};
        finding.place = {process.get(), call->site};
        diagnosis.report(finding);
        break;
      }
    }
  }
}

}  // namespace

extern const Rule kWrongDeviceStream{
    .name = "wrong-device-stream",
    .meaning =
        "A launch, an event or a collective uses a stream or event that belongs to another device. Waiting on another "
        "device's event is legal.",
    .example = "A stream is created while cuda:0 is current, and used for a launch after cudaSetDevice(1).",
    .fix = "Keep one stream, and one set of events, for each device.",
    .data = "device, stream_device",
    .check = check};

}  // namespace gputrace
