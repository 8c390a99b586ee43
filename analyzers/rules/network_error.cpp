#include <algorithm>

#include "analyzers/describe/ranks.hpp"
#include "analyzers/rule.hpp"

namespace gputrace {
namespace {

// NCCL names the other end in its messages, which frameworks quote: "... remote peer node3<51234>".
std::string peer_in(std::string_view message) {
  for (const std::string_view marker : {"remote peer ", "from peer ", "Connect to ", "connect to "}) {
    if (const size_t at = message.find(marker); at != std::string_view::npos) {
      const std::string_view rest = slice(message, at + marker.size());
      return first_line(slice(rest, 0, rest.find_first_of(" <\n")), 80);
    }
  }
  return "";
}

void check(Diagnosis& diagnosis) {
  std::vector<OpenIncident> own, remote;
  for (const OpenIncident& open : diagnosis.open_incidents()) {
    const Event* call = open.incident.call;
    if (call != nullptr && call->is_nccl() && call->result == nccl_result::kSystemError) own.push_back(open);
    if (call != nullptr && call->is_nccl() && call->result == nccl_result::kRemoteError) remote.push_back(open);
  }
  const std::vector<OpenIncident>& leading = own.empty() ? remote : own;
  if (leading.empty()) return;
  const auto& [process, incident] = leading.front();
  Processes affected;
  Finding finding{
      .confidence = proven_if(!own.empty()), .category = Category::kNetwork, .place = {&process, incident.site()}};
  for (const OpenIncident& open : leading) {
    affected.push_back(&open.process);
    finding.culprits.push_back({&open.process});
  }
  for (const auto* incidents : {&own, &remote}) {
    for (const OpenIncident& open : *incidents) diagnosis.claim(open.incident);
  }
  const std::string peer = peer_in(incident.message());
  const std::vector<std::string> settings = transport_settings(process);
  finding.summary = own.empty() ? fmt::format("{} lost the connection to {}, probably through the network",
                                              names_of(affected), peer.empty() ? "another rank" : peer)
                                : fmt::format("NCCL's transport failed on {} ({}){}", names_of(affected),
                                              process.host(), peer.empty() ? "" : ", talking to " + peer);
  finding.evidence = {
      fmt::format("{} gave {}", describe(process.trace, *incident.call), result_name(*incident.call)),
      settings.empty() ? "no NCCL transport variable is set" : fmt::format("NCCL settings: {}", join(settings))};
  finding.fix = fmt::format(
      "check the links, NCCL_SOCKET_IFNAME and the size of /dev/shm on {}; NCCL_DEBUG=WARN shows the system call that "
      "failed",
      process.host());
  finding.data = {{"host", process.host()},
                  {"peer", peer.empty() ? Fact::Value() : Fact::Value(peer)},
                  {"result", incident.call->result},
                  {"settings", settings}};
  for (const Process* failed : affected) {
    for (const Member& member : failed->members) {
      if (member.record.result == 0 && failed != &process) continue;
      for (const Member* other : member.communicator->members) diagnosis.account_for(*other->process);
    }
    if (diagnosis.accounted_for.size() >= diagnosis.job.processes.size()) break;
  }
  add_waits(diagnosis, claim_waits_on(diagnosis, affected), finding);
  diagnosis.report(finding);
}

}  // namespace

extern const Rule kNetworkError{
    .name = "network-error",
    .meaning = "NCCL reported a system or remote error, and no rank's death explains it. The category is `network`.",
    .example = "An InfiniBand link flaps, and one rank gets ncclRemoteError.",
    .fix = "Check the network and shared memory on the host that the finding names.",
    .data = "host, peer, result, settings, waiting_ranks",
    .check = check};

}  // namespace gputrace
