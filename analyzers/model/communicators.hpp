// Communicators, and what each of their members asked of them.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "analyzers/model/units.hpp"
#include "tracer/values/operation_kind.hpp"

namespace gputrace {

struct Process;
struct Communicator;

// How far an operation is known to have come. Most operations finish without the evidence showing it.
enum class Progress : uint8_t { kCalled, kEnqueued, kFinished };

// In place of a type or a reduction that a log or dump does not give. With a count of zero, the size is unknown too.
inline constexpr uint8_t kUnstated = 255;

// A collective, send or receive. Small, because a large job has millions.
struct Operation {
  uint64_t sequence = 0;  // From 1: within the communicator, or for one peer and direction.
  uint64_t count = 0;
  int64_t called_ns = 0;
  Site site;
  uint32_t digest = 0;  // Of all the member's collectives up to this one. Members that agree have equal digests.
  int32_t root = -1;    // Or the peer; -1 if there is none.
  OperationKind kind = OperationKind::kAllReduce;
  uint8_t type = 0;       // ncclDataType_t
  uint8_t reduction = 0;  // ncclRedOp_t
  Progress progress = Progress::kEnqueued;
  bool in_handler = false;  // An exception was in flight.
  bool is_barrier = false;  // By the name that a log or dump gives it.
  uint16_t module = 0;      // In the process's `module_names`.

  uint64_t bytes() const { return count * type_size(type); }
  // What ranks must agree on. Operations that only move data need equal bytes, not equal types.
  auto signature() const { return std::tuple(kind, root, bytes(), reduces(kind) ? type << 8 | reduction : 0); }
};

enum class Origin : uint8_t {
  kUniqueId,
  kInitAll,
  kSplit,
  kShrink,
  kGrow,
  kUnseen,  // It was made out of sight, so its other members are unknown.
};

enum class MemberState : uint8_t { kCreating, kReady, kFailed, kDestroyed, kAborted };

// A framework's process group, as one of its members was told of it.
struct Group {
  std::string key;   // Under which the members look for each other.
  std::string name;  // Empty if it was given none.
  bool is_default = false;
  int size = 0;
  std::vector<int> first_ranks;
  uint64_t digest = 0;  // Of all its ranks.
  Site site;
  int64_t made_ns = 0;
};

// A direction and a peer.
using Channel = std::pair<OperationKind, int>;

// A process's part in a communicator. What it called after it had aborted or revoked the communicator is left out.
struct Member {
  uint32_t id = 0;        // Within its process. A process's members are in the order of their ids, oldest first.
  uint64_t identity = 0;  // Equal on all members.
  uint64_t alias = 0;     // A second identity, by which the root of a grown communicator joins old and new members.
  uint32_t parent = 0;    // The id of the member that it was split, shrunk or grown from.
  int rank = -1;          // This and size are -1 if unknown.
  int size = -1;
  int key = 0;  // Of a split.
  int device = kNoDevice;
  int thread = 0;  // The one that last used it.
  Origin origin = Origin::kUniqueId;
  MemberState state = MemberState::kReady;  // A revoked one counts as aborted.
  int32_t error = 0;                        // NCCL's first.
  Site site;
  int64_t began_ns = 0;    // When the creating call was made,
  int64_t created_ns = 0;  // when it succeeded,
  int64_t closed_ns = 0;   // and when the member began to finalise, destroy, abort or revoke it.
  bool used_in_graphs = false;
  std::string group;                                    // Its name, where a log or dump gives it.
  std::shared_ptr<const std::vector<int>> world_ranks;  // Of all members, where a dump lists them.

  uint64_t collective_count = 0;
  uint64_t transfer_count = 0;
  std::vector<Operation> collectives;  // By sequence. The oldest may be missing.
  // The digests after certain sequence numbers. They remain when the operations are overwritten.
  std::vector<std::pair<uint64_t, uint32_t>> checkpoints;
  std::map<Channel, std::vector<Operation>> transfers;
  // How many splits it began, and other calls that block until all members have made them.
  std::optional<uint32_t> splits;
  std::optional<uint32_t> meetings;

  // Set when the job is assembled.
  const Process* process = nullptr;
  const Communicator* communicator = nullptr;

  const Operation* collective(uint64_t sequence) const;
  const Operation* transfer(Channel channel, uint64_t sequence) const;
  // The digest of its first `sequence` collectives, if that is still known.
  std::optional<uint32_t> digest_at(uint64_t sequence) const;
};

using Members = std::vector<const Member*>;

struct Communicator {
  Members members;  // Those of whom there is evidence, by rank.
  int size = 0;     // Zero if unknown.

  bool complete() const { return size > 0 && static_cast<int>(members.size()) == size; }
  const Member* member(int rank) const;
};

}  // namespace gputrace
