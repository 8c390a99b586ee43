#include <algorithm>

#include "analyzers/rules/rule.hpp"

namespace gputrace {
namespace {

std::vector<Failing> failures_with(const Job& job, int32_t result) {
  std::vector<Failing> failures;
  for (const auto& process : job.processes) {
    for (const Incident& incident : process->incidents) {
      if (incident.nccl_returned(result) && incident.kind != Incident::Kind::kSecondHand)
        failures.push_back({*process, incident});
    }
  }
  return failures;
}

// A rank that fails, or gives up a wait, closes its connections, and the others then see them break.
bool follows_a_departure(const Job& job, const Failing& failing) {
  return std::ranges::any_of(job.processes, [&](const auto& process) {
    const int64_t by_ns = job_time(failing.process, failing.incident.time_ns) + kSecond / 2;
    const bool had_failed = process->rank && process->own_failure() != nullptr && failed_by(*process) < by_ns;
    return had_failed || (process->gave_up_ns && job_time(*process, *process->gave_up_ns) < by_ns);
  });
}

Findings check(const Analysis& analysis) {
  const std::vector<Failing> own = failures_with(analysis.job, nccl_result::kSystemError);
  const std::vector<Failing> remote = failures_with(analysis.job, nccl_result::kRemoteError);
  const std::vector<Failing>& leading = own.empty() ? remote : own;
  if (leading.empty()) return {};
  const Failing& first = *std::ranges::min_element(
      leading, {}, [](const Failing& one) { return job_time(one.process, one.incident.time_ns); });
  const auto& [process, incident] = first;
  if (incident.kind != Incident::Kind::kOwn && follows_a_departure(analysis.job, first)) return {};

  const bool is_own = incident.kind == Incident::Kind::kOwn;
  // A peer whose end nobody recorded may have died first.
  const bool sees_all_peers = std::ranges::all_of(analysis.job.worlds, &World::complete) &&
                              std::ranges::none_of(analysis.job.processes, [](const auto& other) {
                                return other->rank && (other->fate == Fate::kVanished || other->fate == Fate::kUnknown);
                              });
  Finding finding{.severity = incident.severity,
                  .confidence = proven_if(is_own && sees_all_peers && leading.size() == 1),
                  .category = Category::kNetwork,
                  .place = {&process, incident.site()}};
  Processes affected;
  for (const Failing& failing : leading) {
    affected.push_back(&failing.process);
    // The end that reports a remote error is not the one where it happened.
    if (is_own && failing.incident.kind == Incident::Kind::kOwn) finding.culprits.push_back({&failing.process});
    finding.explains.incidents.push_back(&failing.incident);
  }
  if (finding.severity == Severity::kError) finding.explains.standstills = affected;
  const std::string peer = incident.failure() != nullptr ? incident.failure()->peer : "";
  const std::vector<std::string> settings = transport_settings(process);
  finding.summary = is_own ? fmt::format("NCCL's transport failed on {} ({}){}", names_of(affected), process.host,
                                         peer.empty() ? "" : ", talking to " + peer)
                           : fmt::format("{} lost the connection to {}, probably through the network",
                                         names_of(affected), peer.empty() ? "another rank" : peer);
  finding.evidence = {
      fmt::format("{} gave {}", describe(process, *incident.call), result_name(*incident.call)),
      settings.empty() ? "no NCCL transport variable is set" : fmt::format("NCCL settings: {}", join(settings))};
  finding.fix = fmt::format(
      "check the links, NCCL_SOCKET_IFNAME and the size of /dev/shm on {}; NCCL_DEBUG=WARN shows the system call that "
      "failed",
      process.host);
  finding.data = {{"host", process.host},
                  {"peer", peer.empty() ? Fact::Value() : Fact::Value(peer)},
                  {"result", incident.call->result},
                  {"settings", settings}};
  return {finding};
}

}  // namespace

extern const Rule kNetworkError{
    .name = "network-error",
    .meaning =
        "NCCL reported a system or remote error, no rank's death or timeout explains it, and the job did not go on "
        "with "
        "a new communicator. The category is `network`. A rank that only saw the other end go is not accused.",
    .example = "An InfiniBand link flaps, and one rank gets ncclRemoteError.",
    .fix = "Check the network and shared memory on the host that the finding names.",
    .data = "host, peer, result, settings, waiting_ranks",
    .depth = Depth::kTransport,
    .needs_history = false,
    .check = check};

}  // namespace gputrace
