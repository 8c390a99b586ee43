#include "analyzers/rules/shared/addresses.hpp"

#include <arpa/inet.h>

#include <algorithm>

#include "analyzers/rules/shared/absentees.hpp"

namespace gputrace {
namespace {

// Returns a Link in which only the address is set.
std::optional<Link> parse_address(std::string_view text) {
  const std::string bare(slice(text, 0, text.find('%')));
  Link link{.address_size = static_cast<uint8_t>(contains(bare, ":") ? 16 : 4)};
  return inet_pton(link.address_size == 4 ? AF_INET : AF_INET6, bare.c_str(), link.address) == 1 ? std::optional(link)
                                                                                                 : std::nullopt;
}

bool has_address(const Link& link, const Link& other) {
  return link.address_size == other.address_size && std::ranges::equal(link.address, other.address);
}

bool is_in_subnet_of(const Link& link, const Link& other) {
  if (link.address_size == 0 || link.address_size != other.address_size || link.prefix_length == 0) return false;
  for (int bit = 0; bit < std::min<int>(link.prefix_length, 128); ++bit) {
    if (((link.address[bit / 8] ^ other.address[bit / 8]) >> (7 - bit % 8) & 1) != 0) return false;
  }
  return true;
}

bool is_loopback(const Link& link) { return link.address_size == 4 && link.address[0] == 127; }

// The process's interface that is in one subnet with a different address of the peer's, or null.
const Link* shared_network(const Process& process, const HostEvidence& peer) {
  for (const Link& own : process.host_evidence.links) {
    const auto is_neighbour = [&](const Link& other) {
      return is_in_subnet_of(own, other) && !has_address(own, other);
    };
    if (own.is_up != 0 && !is_loopback(own) && std::ranges::any_of(peer.links, is_neighbour)) return &own;
  }
  return nullptr;
}

std::string_view short_name(std::string_view host) { return slice(host, 0, host.find('.')); }

Processes partners_on(const Process& process, std::string_view host) {
  Processes partners;
  for (const Member& member : process.members) {
    if (member.error == 0 && std::ranges::any_of(process.members, &Member::error)) continue;
    for (const Member* other : member.communicator->members) {
      if (other->process != &process && other->process->host == host) partners.push_back(other->process);
    }
  }
  return in_rank_order(std::move(partners));
}

}  // namespace

Peer find_peer(const Job& job, const Process& process, std::string_view address) {
  const std::optional<Link> wanted = parse_address(address);
  std::vector<Peer> owners;
  for (const auto& [name, host] : job.hosts) {
    const auto link =
        std::ranges::find_if(host.links, [&](const Link& one) { return wanted && has_address(one, *wanted); });
    if (link != host.links.end())
      owners.push_back({name, &*link});
    else if (!wanted && !address.empty() && short_name(name) == short_name(address))
      owners.push_back({name});
  }
  // An address that several hosts have, such as loopback or Docker's bridge, identifies no peer.
  if (owners.size() != 1) return {};
  owners.front().ranks = partners_on(process, owners.front().host);
  return owners.front();
}

std::optional<WrongInterface> wrong_interface(const Job& job, const Process& process, std::string_view address) {
  const std::optional<Link> wanted = parse_address(address);
  if (!wanted || job.hosts.size() < 2) return std::nullopt;
  const std::vector<Link>& own = process.host_evidence.links;
  for (const auto& [name, host] : job.hosts) {
    const auto link = std::ranges::find_if(host.links, [&](const Link& one) { return has_address(one, *wanted); });
    if (name == process.host || link == host.links.end()) continue;
    const Link* better = shared_network(process, host);
    const bool is_own_too = std::ranges::any_of(own, [&](const Link& one) { return has_address(one, *wanted); });
    const bool is_apart = std::ranges::none_of(own, [&](const Link& one) { return is_in_subnet_of(one, *wanted); });
    if (!is_own_too && !(is_apart && better != nullptr)) return std::nullopt;
    return WrongInterface{is_own_too
                              ? fmt::format("{} is the address of {} on {} as well as on {}, so it leads nowhere",
                                            address, field_text(link->name), name, process.host)
                              : fmt::format("{} belongs to {} on {}, and {} has no interface on that network", address,
                                            field_text(link->name), name, process.host),
                          better != nullptr ? std::string(field_text(better->name)) : ""};
  }
  return std::nullopt;
}

std::string interfaces_of(const Process& process) {
  std::vector<std::string> names;
  for (const Link& link : process.host_evidence.links) {
    char address[INET6_ADDRSTRLEN]{};
    if (link.is_port != 0) continue;
    inet_ntop(link.address_size == 4 ? AF_INET : AF_INET6, link.address, address, sizeof address);
    names.push_back(fmt::format("{} ({}{})", field_text(link.name), address, link.is_up != 0 ? "" : ", down"));
  }
  return join(names, ", ", 8);
}

std::optional<DownedLink> downed_link(const Job& job) {
  std::optional<DownedLink> found;
  for (const auto& process : job.processes) {
    if (process->members.empty()) continue;
    for (const Link& link : job.host_of(*process).links) {
      // A bridge goes down when its last container ends, so only ports count.
      const bool went_down =
          link.is_port != 0 && link.was_up != 0 && (link.is_up == 0 || link.times_downed > link.times_downed_before);
      const bool is_better =
          !found || link.is_up < found->link->is_up ||
          (process->host == found->process->host && found->process->incidents.empty() && !process->incidents.empty());
      if (went_down && is_better) found = {process.get(), &link};
    }
  }
  return found;
}

void blame_link(const Job& job, const DownedLink& downed, Finding& finding) {
  const Process& process = *downed.process;
  const Culprit culprit = as_culprit(process);
  const Device* device = process.device(culprit.ordinal);
  const std::string uuid = device != nullptr ? device->uuid : "";
  const std::string_view port = field_text(downed.link->name);
  const bool is_down = downed.link->is_up == 0;
  finding.evidence.insert(finding.evidence.begin(), finding.summary);
  finding.summary = fmt::format("InfiniBand port {} on {} went down during the job{}", port, process.host,
                                is_down ? "" : ", and has come up again");
  finding.category = is_down ? Category::kHardware : Category::kNetwork;
  finding.action = is_down ? Action::kDrainNode : Action::kRestart;
  finding.fix =
      is_down ? fmt::format("drain {}, and have the cable and the switch port of {} checked; run the job elsewhere",
                            process.host, port)
              : fmt::format(
                    "restart the job; if the port flaps again, have its cable on {} checked; a higher NCCL_IB_TIMEOUT "
                    "rides out short flaps",
                    process.host);
  finding.culprits = {culprit};
  const auto neighbours = std::ranges::count_if(
      job.processes, [&](const auto& other) { return other->host == process.host && !other->members.empty(); });
  // The evidence does not say which of a host's ranks uses which port, so blame no rank that did not fail itself.
  if (neighbours > 1 && process.incidents.empty()) finding.culprits.clear();
  if (!uuid.empty()) finding.evidence.push_back(fmt::format("{} runs there on {}", name_of(process), uuid));
  std::erase_if(finding.data, [](const Fact& fact) { return fact.name == "host"; });
  finding.data.emplace_back("host", process.host);
  finding.data.emplace_back("gpu_uuid", uuid);
  finding.data.emplace_back("port", port);
}

}  // namespace gputrace
