// The shared memory through which the ranks of one communicator talk, whether or not they share a process.
#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <cstring>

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
  int pid;
  int node;
  int buffer_file;
  std::array<char, 16> gpu_uuid;
  std::atomic<uint64_t> splits;
  SplitChoice split_choices[2];
  std::atomic<uint64_t> collectives;
  Signature signatures[2];
};

// A byte queue from one rank to another. A send that fits into it finishes without a receiver.
class Pipe {
 public:
  static constexpr size_t kCapacity = size_t{256} * 1024;

  size_t readable() const { return written_ - read_; }
  size_t writable() const { return kCapacity - readable(); }

  void write(const void* from, size_t size) {
    const size_t start = written_ % kCapacity;
    const size_t first = std::min(size, kCapacity - start);
    std::memcpy(bytes_ + start, from, first);
    std::memcpy(bytes_, static_cast<const char*>(from) + first, size - first);
    written_ += size;
  }

  void read(void* to, size_t size) {
    const size_t start = read_ % kCapacity;
    const size_t first = std::min(size, kCapacity - start);
    std::memcpy(to, bytes_ + start, first);
    std::memcpy(static_cast<char*>(to) + first, bytes_, size - first);
    read_ += size;
  }

  void discard(size_t size) { read_ += size; }

 private:
  std::atomic<uint64_t> written_;
  std::atomic<uint64_t> read_;
  char bytes_[kCapacity];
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

  // False if another rank gave a different number.
  bool agree_on_size() {
    int size = 0;
    return header_->ranks.compare_exchange_strong(size, ranks_) || size == ranks_;
  }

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

  size_t bytes() const { return sizeof(Header) + sizeof(Pipe) * 2 * ranks_ * ranks_; }

  Header* header_ = nullptr;
  int ranks_ = 0;
};

}  // namespace sim
