#include <algorithm>

#include "analyzers/blame/nccl_words.hpp"
#include "analyzers/rules/rule.hpp"
#include "analyzers/rules/shared/absentees.hpp"
#include "analyzers/rules/shared/addresses.hpp"
#include "analyzers/rules/shared/transport_causes.hpp"

namespace gputrace::rules::network_error {
namespace {

// The most telling first: a cause before its aftermath, a rank's own error before a lost peer, and then by time.
std::vector<const Incident*> failures_of_transport(const Job& job, std::map<const Incident*, const Process*>& owners) {
  std::vector<const Incident*> failures;
  for (const auto& process : job.processes) {
    for (const Incident& incident : process->incidents) {
      if (!is_of_transport(incident) || incident.kind == Incident::Kind::kSecondHand) continue;
      failures.push_back(&incident);
      owners[&incident] = process.get();
    }
  }
  std::ranges::stable_sort(failures, {}, [&](const Incident* incident) {
    return std::tuple(transport_cause(*incident).is_aftermath, incident->kind != Incident::Kind::kOwn,
                      job_time(*owners.at(incident), incident->time_ns));
  });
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

// Whether every rank's end is known. Otherwise a peer may have died first, unrecorded.
bool sees_all_peers(const Job& job) {
  return std::ranges::all_of(job.worlds, &World::complete) &&
         std::ranges::none_of(job.processes, [](const auto& other) {
           return other->rank && (other->fate == Fate::kVanished || other->fate == Fate::kUnknown);
         });
}

void add_peer(const Job& job, const Failing& failing, const TransportCause& cause, Finding& finding) {
  const Incident& incident = failing.incident;
  const Exception* words = incident.nccl_said != nullptr ? incident.nccl_said : incident.failure();
  const std::string address = words != nullptr ? words->peer : "";
  const Peer peer = find_peer(job, failing.process, address);
  finding.data.emplace_back("peer", address.empty() ? Fact::Value() : Fact::Value(address));
  finding.data.emplace_back("peer_host", peer.host.empty() ? Fact::Value() : Fact::Value(peer.host));
  finding.data.emplace_back("peer_ranks", ranks_of(peer.ranks));
  if (address.empty()) return;
  finding.summary += peer.ranks.empty()
                         ? fmt::format("; the peer is {}", address)
                         : fmt::format("; the peer is {}{} on {} ({})", peer.ranks.size() > 1 ? "one of " : "",
                                       names_of(peer.ranks), peer.host, address);
  const auto wrong = cause.name == "unreachable" ? wrong_interface(job, failing.process, address) : std::nullopt;
  if (!wrong) return;
  finding.evidence.push_back(wrong->reason);
  finding.category = Category::kConfig;
  finding.action = Action::kFixJob;
  finding.culprits.clear();
  finding.fix =
      wrong->better.empty()
          ? "set NCCL_SOCKET_IFNAME on every host to an interface on a network that they share"
          : fmt::format("set NCCL_SOCKET_IFNAME={} on every host; that network is one that they share", wrong->better);
  std::ranges::find(finding.data, "cause", &Fact::name)->value = std::string("wrong-interface");
}

void add_words(const Failing& failing, const TransportCause& cause, Finding& finding) {
  const auto& [process, incident] = failing;
  if (incident.call != nullptr)
    finding.evidence.push_back(
        fmt::format("{} gave {}", describe(process, *incident.call), result_name(*incident.call)));
  if (const Exception* said = incident.nccl_said;
      said != nullptr && !said->message.empty() && process.provenance.is_traced) {
    constexpr std::string_view kQuoted = "Last error:\n";
    const size_t quoted = said->message.find(kQuoted);
    const std::string_view text =
        quoted != std::string::npos ? slice(said->message, quoted + kQuoted.size()) : said->message;
    finding.evidence.push_back(fmt::format(
        "NCCL's last error{}: {}", incident.nccl_cause ? "" : ", which may be an older one", first_line(text, 300)));
  }
  const std::vector<std::string> settings = transport_settings(process);
  if (!settings.empty()) finding.evidence.push_back(fmt::format("NCCL settings: {}", join(settings)));
  if (settings.empty() && process.provenance.is_traced)
    finding.evidence.emplace_back("no NCCL transport variable is set");
  if (const std::string interfaces = interfaces_of(process);
      (cause.name == "no-interface" || cause.name == "unreachable") && !interfaces.empty())
    finding.evidence.push_back(fmt::format("{} has {}", process.host, interfaces));
  finding.data.emplace_back("settings", settings);
}

Findings check(const Analysis& analysis) {
  std::map<const Incident*, const Process*> owners;
  const std::vector<const Incident*> failures = failures_of_transport(analysis.job, owners);
  if (failures.empty()) return {};
  const Failing first{*owners.at(failures.front()), *failures.front()};
  const TransportCause& cause = transport_cause(first.incident);
  const bool is_own = first.incident.kind == Incident::Kind::kOwn;
  if (!is_own && follows_a_departure(analysis.job, first)) return {};
  // If a log does not name the peer, this message shows only that the rank was a victim.
  if (cause.is_aftermath && !first.process.provenance.is_traced && first.incident.failure()->peer.empty()) return {};

  Finding finding{
      .severity = first.incident.severity,
      .category = cause.category,
      .fix = std::string(cause.fix),
      .action = cause.action,
      .data = {{"cause", cause.name},
               {"host", first.process.named_host()},
               {"result", first.incident.call != nullptr ? std::optional(first.incident.call->result) : std::nullopt}},
      .place = {&first.process, first.incident.site()}};
  Processes affected;
  for (const Incident* incident : failures) {
    if (&transport_cause(*incident) != &cause || incident->kind != first.incident.kind) continue;
    affected.push_back(owners.at(incident));
    // Blame the reporting rank only for a local cause, since a remote error happened at the other end.
    if (is_own && cause.is_local) finding.culprits.push_back({affected.back()});
    finding.explains.incidents.push_back(incident);
  }
  if (finding.severity == Severity::kError) finding.explains.standstills = affected;
  const bool is_on_one_host = first.process.named_host() &&
                              std::ranges::count(affected, first.process.host, &Process::host) == std::ssize(affected);
  const bool is_plain = cause.category == Category::kConfig;
  finding.confidence = proven_if(is_own && (is_plain || (sees_all_peers(analysis.job) && affected.size() == 1)));
  finding.summary = fmt::format("NCCL on {}{} {}", names_of(affected),
                                is_on_one_host ? fmt::format(" ({})", first.process.host) : "", cause.what);
  if (!first.process.rank && first.process.pid == 0) finding.summary = fmt::format("NCCL {}", cause.what);
  add_words(first, cause, finding);
  add_peer(analysis.job, first, cause, finding);
  if (cause.category == Category::kHardware) {
    const Device* gpu = first.process.device(as_culprit(first.process).ordinal);
    finding.data.emplace_back("gpu_uuid",
                              gpu != nullptr && !gpu->uuid.empty() ? std::optional(gpu->uuid) : std::nullopt);
  }
  if (const auto downed = finding.category == Category::kNetwork ? downed_link(analysis.job) : std::nullopt)
    blame_link(analysis.job, *downed, finding);
  return {finding};
}

}  // namespace

extern const Rule kRule{
    .name = "network-error",
    .meaning =
        "NCCL could not set up its transport, or lost it; no rank's death or timeout explains that, and the job did "
        "not go on with a new communicator. The cause comes from NCCL's last error and from what was seen of the "
        "hosts' "
        "interfaces and ports. The category is `config` for a setting, `network` for a connection, and `hardware` for "
        "a port that is down or a failure of Fabric Manager. A rank that only saw the other end go is not accused.",
    .example = "NCCL_SOCKET_IFNAME names an interface that one host lacks, or an InfiniBand link flaps.",
    .fix = "It depends on the cause, which the finding names.",
    .data =
        "cause (no-interface, wrong-interface, unreachable, peer-closed, shared-memory, shared-memory-removed, "
        "registration, gpu-direct, ib-retries, ib-completion, ib-adapter, ib-address, ib-rails, mixed-adapters, "
        "fabric-manager, imex, peer-access, sizes or unknown), host, peer, peer_host, peer_ranks, result, settings, "
        "waiting_ranks; for the hardware, gpu_uuid; for a port that went down, port",
    .depth = Depth::kTransport,
    .needs_history = false,
    .reads_logs = true,
    .check = check};

}  // namespace gputrace::rules::network_error
