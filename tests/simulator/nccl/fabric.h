// The shared memory through which the ranks of one communicator talk, whether or not they share a process.
#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdint>

#include "common/shared_file.h"

namespace sim {

// What the ranks must agree on in a collective.
struct Signature {
  int kind;
  int type;
  int reduction;
  int root;
  size_t bytes;

  bool operator==(const Signature&) const = default;
};

struct SplitChoice {
  int color;
  int key;
};

// Each rank writes only its own. Rings of two suffice, since no rank gets two steps ahead of another.
struct Member {
  std::atomic<int> claimed;
  std::atomic<uint64_t> setup_stage;
  std::atomic<uint64_t> connected;
  std::atomic<uint64_t> meetings;
  int pid;
  int node;
  int buffer_file;
  std::array<char, 16> gpu_uuid;
  std::atomic<uint64_t> splits;
  SplitChoice split_choices[2];
  std::atomic<uint64_t> collectives;
  Signature signatures[2];
};

// One direction between two ranks. As in one of NCCL's channels, a message is cut into chunks and there are eight
// slots for them: a send finishes without its receiver only if it fits into the slots that are free.
class Pipe {
 public:
  static constexpr size_t kSlots = 8;
  static constexpr size_t kNvlinkChunk = size_t{512} * 1024;
  static constexpr size_t kOtherChunk = size_t{128} * 1024;

  struct Slot {
    size_t message_size;
    size_t size;
    char bytes[kNvlinkChunk];
  };

  // Each is null if the other end has to move first.
  Slot* free_slot() { return written_ - read_ < kSlots ? &slots_[written_ % kSlots] : nullptr; }
  const Slot* filled_slot() const { return written_ > read_ ? &slots_[read_ % kSlots] : nullptr; }
  void publish() { ++written_; }
  void consume() { ++read_; }

  std::atomic<bool> sender_connected;
  std::atomic<bool> receiver_connected;
  std::atomic<int64_t> signals;  // Sent and not yet waited for.

 private:
  std::atomic<uint64_t> written_;
  std::atomic<uint64_t> read_;
  Slot slots_[kSlots];
};

enum class Lane { kCollective, kPointToPoint };

class Fabric {
 public:
  static constexpr int kMaxRanks = 256;

  Fabric() = default;
  Fabric(const Fabric&) = delete;
  Fabric& operator=(const Fabric&) = delete;
  ~Fabric() {
    if (header_) munmap(header_, bytes());
  }

  bool open(const std::string& path, int ranks) {
    ranks_ = ranks;
    header_ = static_cast<Header*>(map_shared_file(path, bytes()));
    return header_;
  }

  // The number of ranks that the first one to arrive gave.
  int agree_on_size() {
    int size = 0;
    return header_->ranks.compare_exchange_strong(size, ranks_) ? ranks_ : size;
  }

  size_t bytes() const { return sizeof(Header) + sizeof(Pipe) * 2 * ranks_ * ranks_; }

  Member& member(int rank) const { return header_->members[rank]; }

  bool all_reached(std::atomic<uint64_t> Member::*counter, uint64_t value) const {
    return std::all_of(header_->members, header_->members + ranks_,
                       [&](const Member& member) { return member.*counter >= value; });
  }

  Pipe& pipe(Lane lane, int from, int to) const {
    return reinterpret_cast<Pipe*>(header_ + 1)[(static_cast<int>(lane) * ranks_ + from) * ranks_ + to];
  }

 private:
  struct Header {
    std::atomic<int> ranks;
    Member members[kMaxRanks];
  };

  Header* header_ = nullptr;
  int ranks_ = 0;
};

}  // namespace sim
