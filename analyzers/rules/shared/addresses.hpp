// Finds the hosts and ranks behind the addresses in NCCL's messages, and the links that failed.
#pragma once

#include "analyzers/rules/rule.hpp"

namespace gputrace {

struct Peer {
  std::string host;            // Empty if the address belongs to none of the job's hosts.
  const Link* link = nullptr;  // The host's interface with that address.
  Processes ranks;  // The ranks on that host that share a communicator with the process. Any may be the peer.
};

// `address` is numeric, or a host's name.
Peer find_peer(const Job& job, const Process& process, std::string_view address);

// Why the process cannot reach its peer at that address, and the interface that it should use if one stands out.
struct WrongInterface {
  std::string reason;
  std::string better;
};
std::optional<WrongInterface> wrong_interface(const Job& job, const Process& process, std::string_view address);

// "eth0 (10.0.0.5), lo (127.0.0.1)"
std::string interfaces_of(const Process& process);

// A port or an interface that was up when the job began, and has gone down since.
struct DownedLink {
  const Process* process;  // Any process on the link's host.
  const Link* link;
};
std::optional<DownedLink> downed_link(const Job& job);
// Makes that link the finding's cause.
void blame_link(const Job& job, const DownedLink& downed, Finding& finding);

}  // namespace gputrace
