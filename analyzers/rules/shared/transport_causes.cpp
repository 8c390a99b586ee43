#include "analyzers/rules/shared/transport_causes.hpp"

namespace gputrace {
namespace {

using enum Meaning;

constexpr std::string_view kLookAtThePeer =
    "look at what happened to that rank and its host, and then at the links between the two";

constexpr std::pair<Meaning, TransportCause> kCauses[] = {
    {kSegmentNotMade,
     {"shared-memory", Category::kConfig, Action::kFixJob, "could not make its buffers in /dev/shm",
      "check that /dev/shm exists there, is writable and has room; NCCL_SHM_DISABLE=1 does without it, more slowly"}},
    {kSegmentRemoved,
     {"shared-memory-removed", Category::kConfig, Action::kRestart, "found its file in /dev/shm removed",
      "systemd removes a user's shared memory at logout; set RemoveIPC=no in logind.conf on that host"}},
    {kSegmentNotAttached,
     {"shared-memory", Category::kConfig, Action::kFixJob, "could not attach to another rank's shared memory",
      "give the ranks of one host the same /dev/shm (--ipc=host), and set NCCL_CUMEM_HOST_ENABLE=0 on all of them"}},
    {kRegistrationRefused,
     {"registration", Category::kUnknown, Action::kRestart, "could not register memory with the InfiniBand adapter",
      "check that `ulimit -l` is unlimited inside the job, and that the host has free RAM"}},
    {kGpuNotRegistered,
     {"gpu-direct", Category::kConfig, Action::kFixJob, "could not register GPU memory with the InfiniBand adapter",
      "load the nvidia-peermem module on that host; NCCL_NET_GDR_LEVEL=0 does without GPUDirect, more slowly"}},
    {kNoInterface,
     {"no-interface", Category::kConfig, Action::kFixJob, "found no network interface to use",
      "set NCCL_SOCKET_IFNAME to an interface that exists on every host, or unset it"}},
    {kCannotConnect,
     {"unreachable", Category::kNetwork, Action::kRestart, "could not connect",
      "check the route and the firewall between the two hosts, and that NCCL_SOCKET_IFNAME names an interface that "
      "they share"}},
    {kConnectionRefused,
     {"unreachable", Category::kNetwork, Action::kRestart, "was refused a connection",
      "check that the other rank still lives, that no firewall is between the hosts, and that NCCL_SOCKET_IFNAME names "
      "an interface that they share",
      false}},
    {kPeerClosed,
     {"peer-closed", Category::kNetwork, Action::kRestart, "lost the connection", kLookAtThePeer, false, true}},
    {kRetriesExceeded,
     {"ib-retries", Category::kNetwork, Action::kRestart, "got no answer over InfiniBand",
      "restart the job, and check the links of both hosts with `ibstat`; NCCL_IB_TIMEOUT=22 rides out short flaps",
      false}},
    {kLocalProtection,
     {"gpu-direct", Category::kConfig, Action::kFixJob, "was refused access to GPU memory by its InfiniBand adapter",
      "PCIe ACS breaks GPUDirect, so have it switched off on that host; NCCL_NET_GDR_LEVEL=0 confirms this, and works "
      "around it"}},
    {kFlushed,
     {"ib-completion", Category::kNetwork, Action::kRestart,
      "had its InfiniBand requests flushed after an earlier error",
      "restart with NCCL_DEBUG=WARN, whose first warning is the real one", false, true}},
    {kBadCompletion,
     {"ib-completion", Category::kNetwork, Action::kRestart, "got an error over InfiniBand", kLookAtThePeer, false}},
    {kAdapterEvent,
     {"ib-adapter", Category::kNetwork, Action::kRestart, "was told of an error by its InfiniBand adapter",
      "look at `ibstat` and `dmesg` on that host, and restart the job"}},
    {kBadGid,
     {"ib-address", Category::kConfig, Action::kFixJob, "could not set up a RoCE connection with its address",
      "unset NCCL_IB_GID_INDEX, which NCCL chooses by itself from 2.21 on, or take the right one from `show_gids`"}},
    {kRailsApart,
     {"ib-rails", Category::kConfig, Action::kFixJob, "found no path between two RoCE adapters",
      "set NCCL_CROSS_NIC=0 if the rails are not connected to each other, and list only connected adapters in "
      "NCCL_IB_HCA"}},
    {kMixedAdapters,
     {"mixed-adapters", Category::kConfig, Action::kFixJob,
      "found that the ranks' network adapters differ in kind or number",
      "list adapters of one kind in NCCL_IB_HCA; if the hosts should be alike, look with `ibstat` for one that has "
      "lost an adapter",
      false}},
    {kFabricManager,
     {"fabric-manager", Category::kHardware, Action::kResetGpu,
      "could not set up NVLink SHARP, which needs Fabric Manager",
      "have that host's GPUs reset and Fabric Manager started afresh; until then, NCCL_NVLS_ENABLE=0 works around it"}},
    {kImex,
     {"imex", Category::kConfig, Action::kRestart, "found that NVLink between hosts does not work",
      "check /dev/nvidia-caps-imex-channels and `nvidia-imex-ctl -N` on that host; NCCL_MNNVL_ENABLE=0 works around "
      "it"}},
    {kPeerAccessFailed,
     {"peer-access", Category::kUnknown, Action::kRestart, "could not open peer access between two GPUs",
      "look at `nvidia-smi topo -p2p r` and at ACS and the IOMMU on that host; NCCL_P2P_DISABLE=1 works around it"}},
    {kSizesDiffer,
     {"sizes", Category::kCode, Action::kFixJob, "received a message of another size than it expected",
      "this is not the network: make all ranks pass the same count and type, and set NCCL_PROTO and NCCL_ALGO alike",
      false}},
};

constexpr TransportCause kRemote{
    "unknown", Category::kNetwork, Action::kRestart, "lost the connection", kLookAtThePeer, false, true};
constexpr TransportCause kUnknown{"unknown", Category::kUnknown, Action::kRestart, "failed in a call to the system",
                                  "run with NCCL_DEBUG=WARN, whose first warning names the call"};

}  // namespace

const TransportCause& transport_cause(const Incident& incident) {
  for (const auto& [meaning, cause] : kCauses) {
    if (meaning == incident.nccl_cause) return cause;
  }
  return incident.nccl_returned(nccl_result::kRemoteError) ? kRemote : kUnknown;
}

}  // namespace gputrace
