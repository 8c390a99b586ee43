// What NCCL's kernel does on the simulated GPU: it holds up its stream until the other ranks have done their part.
#include "common/machine.h"
#include "nccl/communicator.h"

namespace sim {
namespace {

bool finishes_despite_mismatch(int rank) {
  return machine().mismatch_finishes_everywhere || std::ranges::count(machine().mismatch_finishes_on, rank) > 0;
}

size_t chunk_size(const ncclComm& comm, int peer) {
  const bool nvlink = machine().peer_access && comm.fabric.member(peer).node == machine().node;
  return nvlink ? Pipe::kNvlinkChunk : Pipe::kOtherChunk;
}

// One message through a pipe.
struct Transfer {
  Pipe* pipe = nullptr;
  bool sends = false;
  char* data = nullptr;
  size_t size = 0;
  size_t chunk = 0;
  bool tolerates_mismatch = false;
  size_t moved = 0;

  // True when it is over.
  bool advance() { return sends ? send() : receive(); }

  bool send() {
    while (Pipe::Slot* slot = pipe->free_slot()) {
      const size_t part = std::min(size - moved, chunk);
      slot->message_size = size;
      slot->size = part;
      if (part) std::memcpy(slot->bytes, data + moved, part);
      pipe->publish();
      moved += part;
      if (moved == size) return true;
    }
    return false;
  }

  bool receive() {
    while (const Pipe::Slot* slot = pipe->filled_slot()) {
      const size_t sent = slot->message_size;
      if (sent != size && !tolerates_mismatch) return false;
      if (moved < size) std::memcpy(data + moved, slot->bytes, std::min(slot->size, size - moved));
      moved += slot->size;
      pipe->consume();
      if (moved == sent) return true;
    }
    return false;
  }
};

// Transfers that run side by side, except that those on one end of one pipe keep their order.
class Exchange {
 public:
  Exchange(const ncclComm& comm, Lane lane) : comm_(&comm), lane_(lane) {}

  void send(int peer, char* data, size_t size) {
    transfers_.push_back({&comm_->fabric.pipe(lane_, comm_->rank, peer), true, data, size, chunk_size(*comm_, peer)});
  }

  void receive(int peer, char* data, size_t size) {
    const bool tolerant = finishes_despite_mismatch(comm_->rank);
    transfers_.push_back({&comm_->fabric.pipe(lane_, peer, comm_->rank), false, data, size, 0, tolerant});
  }

  bool advance() {
    std::set<std::pair<Pipe*, bool>> occupied;
    std::vector<Transfer> unfinished;
    for (Transfer& transfer : transfers_) {
      if (!occupied.contains({transfer.pipe, transfer.sends}) && transfer.advance()) continue;
      occupied.insert({transfer.pipe, transfer.sends});
      unfinished.push_back(transfer);
    }
    transfers_ = std::move(unfinished);
    return transfers_.empty();
  }

 private:
  const ncclComm* comm_;
  Lane lane_;
  std::vector<Transfer> transfers_;
};

// Who sends to whom, and which buffers hold one block for each rank.
struct Pattern {
  bool only_root_sends;
  bool only_root_receives;
  bool input_per_rank;
  bool output_per_rank;
};

Pattern pattern_of(Kind kind) {
  return {kind == Kind::kBroadcast || kind == Kind::kScatter, kind == Kind::kReduce || kind == Kind::kGather,
          kind == Kind::kReduceScatter || kind == Kind::kAlltoAll || kind == Kind::kScatter,
          kind == Kind::kAllGather || kind == Kind::kAlltoAll || kind == Kind::kGather};
}

Signature signature_of(const Operation& operation) {
  // Only reductions care about the type, and every PreMulSum counts as the same operator.
  return {static_cast<int>(operation.kind), operation.reduces() ? operation.type : 0,
          std::min<int>(operation.reduction, ncclNumOps), operation.root, operation.bytes()};
}

class Collective {
 public:
  Collective(const ncclComm& comm, const Operation& operation)
      : comm_(&comm), operation_(operation), exchange_(comm, Lane::kCollective) {}

  CUresult advance() {
    if (stage_ == Stage::kNew) {
      if (!find_buffers()) return CUDA_ERROR_ILLEGAL_ADDRESS;
      announce();
      stage_ = Stage::kAnnounced;
    }
    if (stage_ == Stage::kAnnounced) {
      if (!comm_->fabric.all_reached(&Member::collectives, sequence_ + 1)) return CUDA_ERROR_NOT_READY;
      stage_ = all_agree() ? Stage::kMoving : Stage::kMismatched;
      if (stage_ == Stage::kMoving) plan_transfers();
    }
    if (stage_ == Stage::kMismatched) {
      return finishes_despite_mismatch(comm_->rank) ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
    }
    if (!exchange_.advance()) return CUDA_ERROR_NOT_READY;
    if (!parts_.empty()) reduce(operation_, parts_, output_);
    return CUDA_SUCCESS;
  }

 private:
  enum class Stage { kNew, kAnnounced, kMoving, kMismatched };

  bool sends(int rank) const { return !pattern_of(operation_.kind).only_root_sends || rank == operation_.root; }
  bool receives(int rank) const { return !pattern_of(operation_.kind).only_root_receives || rank == operation_.root; }
  char* input_for(int rank) const {
    return input_ + (pattern_of(operation_.kind).input_per_rank ? rank * operation_.bytes() : 0);
  }
  char* output_for(int rank) const {
    return output_ + (pattern_of(operation_.kind).output_per_rank ? rank * operation_.bytes() : 0);
  }

  bool find_buffers() {
    const Pattern pattern = pattern_of(operation_.kind);
    input_ = back_door().reach(operation_.input, operation_.bytes() * (pattern.input_per_rank ? comm_->size : 1));
    output_ = back_door().reach(operation_.output, operation_.bytes() * (pattern.output_per_rank ? comm_->size : 1));
    return (input_ || !sends(comm_->rank)) && (output_ || !receives(comm_->rank));
  }

  // Numbered when it runs, not when it was called, so that graph launches count too.
  void announce() {
    Member& self = comm_->fabric.member(comm_->rank);
    sequence_ = self.collectives;
    self.signatures[sequence_ % 2] = signature_of(operation_);
    ++self.collectives;
  }

  bool all_agree() const {
    for (int rank = 0; rank < comm_->size; ++rank) {
      if (comm_->fabric.member(rank).signatures[sequence_ % 2] != signature_of(operation_)) return false;
    }
    return true;
  }

  void plan_transfers() {
    if (operation_.reduces() && !can_reduce(operation_)) return;
    const size_t bytes = operation_.bytes();
    const int self = comm_->rank;
    if (operation_.reduces() && receives(self)) parts_.assign(comm_->size, std::vector<char>(bytes));
    for (int peer = 0; peer < comm_->size; ++peer) {
      const bool incoming = receives(self) && sends(peer);
      char* target = !incoming ? nullptr : parts_.empty() ? output_for(peer) : parts_[peer].data();
      if (peer == self) {
        if (incoming && target != input_for(self)) std::memmove(target, input_for(self), bytes);
        continue;
      }
      if (sends(self) && receives(peer)) exchange_.send(peer, input_for(peer), bytes);
      if (incoming) exchange_.receive(peer, target, bytes);
    }
  }

  const ncclComm* comm_;
  Operation operation_;
  Exchange exchange_;
  Stage stage_ = Stage::kNew;
  uint64_t sequence_ = 0;
  char* input_ = nullptr;
  char* output_ = nullptr;
  std::vector<std::vector<char>> parts_;
};

class KernelRun {
 public:
  KernelRun(Communicator comm, std::vector<Operation> operations)
      : comm_(std::move(comm)), operations_(std::move(operations)), messages_(*comm_, Lane::kPointToPoint) {}

  CUresult operator()() {
    if (!started_ && !start()) return CUDA_ERROR_ILLEGAL_ADDRESS;
    if (comm_->async_error != ncclSuccess) return CUDA_ERROR_NOT_READY;
    const bool messages_done = messages_.advance();
    for (; next_collective_ < collectives_.size(); ++next_collective_) {
      if (const CUresult result = collectives_[next_collective_].advance()) return result;
    }
    return messages_done && take_signals() ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
  }

 private:
  bool start() {
    started_ = true;
    ++comm_->kernels_started;
    for (const NcclFault& fault : machine().nccl_faults) {
      if (fault.rank != comm_->rank || fault.nth != comm_->kernels_started) continue;
      comm_->async_error = raise_planted_error(*comm_, fault.result);
    }
    return std::ranges::all_of(operations_, [this](const Operation& operation) { return add(operation); });
  }

  // True once all that it waits for have come.
  bool take_signals() {
    std::erase_if(awaited_signals_, [this](const Operation& wait) {
      std::atomic<int64_t>& signals = comm_->fabric.pipe(Lane::kPointToPoint, wait.root, comm_->rank).signals;
      const auto wanted = static_cast<int64_t>(wait.count);
      if (signals < wanted) return false;
      signals -= wanted;
      return true;
    });
    return awaited_signals_.empty();
  }

  bool add(const Operation& operation) {
    if (operation.kind == Kind::kSignal) {
      ++comm_->fabric.pipe(Lane::kPointToPoint, comm_->rank, operation.root).signals;
      return true;
    }
    if (operation.kind == Kind::kWaitSignal) {
      awaited_signals_.push_back(operation);
      return true;
    }
    if (!operation.is_point_to_point()) {
      collectives_.emplace_back(*comm_, operation);
      return true;
    }
    const bool sends = operation.kind == Kind::kSend;
    char* data = back_door().reach(sends ? operation.input : operation.output, operation.bytes());
    (messages_.*(sends ? &Exchange::send : &Exchange::receive))(operation.root, data, operation.bytes());
    return data || operation.count == 0;
  }

  Communicator comm_;
  std::vector<Operation> operations_;
  Exchange messages_;
  std::vector<Collective> collectives_;
  std::vector<Operation> awaited_signals_;
  size_t next_collective_ = 0;
  bool started_ = false;
};

}  // namespace

KernelBody make_kernel_body(const Communicator& comm, std::vector<Operation> operations, bool captured) {
  // Every copy that a graph keeps of the body holds the token, which is how teardown knows of the graph.
  const std::shared_ptr<char> token = captured ? comm->graph_token : nullptr;
  const auto is_aborted = [comm, token, interruptions = comm->interruptions.load()] {
    return comm->aborted || comm->interruptions != interruptions;
  };
  return {KernelRun(comm, std::move(operations)), is_aborted};
}

}  // namespace sim
