// Where the host waits for other ranks. Besides set-up, that is the first use of each connection.
#include "common/machine.h"
#include "nccl/communicator.h"

namespace sim {
namespace {

ncclResult_t wait_for_peers(const ncclComm& comm, const std::function<bool()>& have_come) {
  const int interruptions = comm.interruptions;
  sleep_until([&] { return have_come() || comm.aborted || comm.interruptions != interruptions; });
  return have_come() ? ncclSuccess : ncclInternalError;
}

// What some operations need to be connected.
struct Connections {
  bool ring = false;
  std::set<int> send_to;
  std::set<int> receive_from;
};

// NCCL turns all-to-all, gather and scatter into sends and receives.
void add_transfers(Connections& needed, const Operation& operation, int rank, int peer) {
  const bool is_root = rank == operation.root;
  const bool peer_is_root = peer == operation.root;
  bool sends = false;
  bool receives = false;
  switch (operation.kind) {
    case Kind::kSend:
      sends = peer_is_root;
      break;
    case Kind::kRecv:
      receives = peer_is_root;
      break;
    case Kind::kAlltoAll:
      sends = receives = true;
      break;
    case Kind::kGather:
      sends = peer_is_root;
      receives = is_root;
      break;
    case Kind::kScatter:
      sends = is_root;
      receives = peer_is_root;
      break;
    default:
      break;
  }
  if (sends) needed.send_to.insert(peer);
  if (receives) needed.receive_from.insert(peer);
}

Connections needed_for(const ncclComm& comm, const std::vector<Operation>& operations) {
  Connections needed;
  for (const Operation& operation : operations) {
    needed.ring |= operation.kind <= Kind::kAllGather && machine().nccl_lazy_connect;
    for (int peer = 0; peer < comm.size; ++peer) {
      if (peer != comm.rank) add_transfers(needed, operation, comm.rank, peer);
    }
  }
  return needed;
}

Pipe& pipe_between(const ncclComm& comm, int from, int to) { return comm.fabric.pipe(Lane::kPointToPoint, from, to); }

}  // namespace

// Short rests at first, for latency; long ones later, so that a hung job leaves the CPU to others.
void sleep_until(const std::function<bool()>& condition) {
  for (int rest = 100; !condition(); rest = std::min(rest + 50, 5000)) usleep(rest);
}

ncclResult_t wait_until_all_reach(const ncclComm& comm, std::atomic<uint64_t> Member::*counter, uint64_t value) {
  return wait_for_peers(comm, [&] { return comm.fabric.all_reached(counter, value); });
}

ncclResult_t meet_all_ranks(const ncclComm& comm) {
  return wait_until_all_reach(comm, &Member::meetings, ++comm.fabric.member(comm.rank).meetings);
}

void offer_connections(const ncclComm& comm, const std::vector<Operation>& operations) {
  const Connections needed = needed_for(comm, operations);
  if (needed.ring) comm.fabric.member(comm.rank).connected = 1;
  for (const int peer : needed.send_to) pipe_between(comm, comm.rank, peer).sender_connected = true;
  for (const int peer : needed.receive_from) pipe_between(comm, peer, comm.rank).receiver_connected = true;
}

ncclResult_t wait_for_connections(const ncclComm& comm, const std::vector<Operation>& operations) {
  const Connections needed = needed_for(comm, operations);
  for (const int peer : needed.send_to) {
    TRY(wait_for_peers(comm, [&] { return pipe_between(comm, comm.rank, peer).receiver_connected.load(); }));
  }
  for (const int peer : needed.receive_from) {
    TRY(wait_for_peers(comm, [&] { return pipe_between(comm, peer, comm.rank).sender_connected.load(); }));
  }
  return needed.ring ? wait_until_all_reach(comm, &Member::connected, 1) : ncclSuccess;
}

}  // namespace sim
