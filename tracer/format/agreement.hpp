// What ranks must agree on in a collective, and the digest that remembers it.
#pragma once

#include <bit>

#include "tracer/format/definitions.hpp"
#include "tracer/format/events.hpp"
#include "tracer/format/hash.hpp"

namespace gputrace::wire {

using gputrace::is_transfer;
using gputrace::reduces;
using gputrace::type_size;

// Operations that only move data need equal bytes, not equal types.
constexpr uint64_t signature(Operation operation, uint64_t count, uint8_t type, uint8_t reduction, int32_t root) {
  const uint64_t how = reduces(operation) ? type << 8 | reduction : 0;
  const uint64_t what = uint64_t{static_cast<uint32_t>(root)} << 32 | how << 8 | static_cast<uint8_t>(operation);
  return mix(mix(0, what), count * type_size(type));
}

// Checkpoints fall at 1, 2, 3, 4, 6, 8, 12, 16, 24...
constexpr uint64_t checkpoint_sequence(size_t index) {
  return index == 0 ? 1 : (index % 2 == 1 ? 2ULL : 3ULL) << ((index - 1) / 2);
}

// Counts a collective that runs, and gives it its sequence number and digest.
inline void advance(Communicator& communicator, Collective& call) {
  call.sequence = communicator.collectives + 1;
  call.digest = mix(communicator.digest, signature(call.operation, call.count, call.type, call.reduction, call.root));
  communicator.digest = call.digest;
  const size_t octave = std::bit_width(call.sequence) - 1;
  const size_t index = octave == 0 ? 0 : 2 * octave - (std::has_single_bit(call.sequence) ? 1 : 0);
  if (index < kCheckpoints && checkpoint_sequence(index) == call.sequence)
    communicator.checkpoints[index] = call.digest;
  __atomic_store_n(&communicator.collectives, call.sequence, __ATOMIC_RELEASE);
}

}  // namespace gputrace::wire
