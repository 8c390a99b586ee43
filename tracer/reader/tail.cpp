#include "tracer/reader/tail.hpp"

#include <algorithm>
#include <numeric>

namespace gputrace {
namespace {

constexpr size_t kCallsInChunk = 48, kCollectivesInChunk = 32;

std::vector<wire::ChunkOwner> read_owners(const ReadAt& read, const wire::Header& header, wire::RingIndex index) {
  struct {
    wire::Definition head;
    wire::ChunkOwner of_ring[2][wire::kOwnersOfEachRing];
  } table{};
  if (header.chunk_owners == 0 || header.chunk_owners == wire::kTooManyOwners) return {};
  read(header.definitions.offset + header.chunk_owners * uint64_t{8}, {reinterpret_cast<char*>(&table), sizeof table});
  if (table.head.type != wire::Type::kChunkOwners) return {};
  const auto& owners = table.of_ring[index == wire::kCallRing ? 1 : 0];
  return {std::begin(owners), std::end(owners)};
}

}  // namespace

RingEnd find_ring_end(const ReadAt& read, const wire::Header& header, wire::RingIndex index, uint64_t chunks_present,
                      Tail tail) {
  const wire::Ring& ring = header.rings[index];
  const uint64_t wanted =
      2 + (index == wire::kCallRing ? tail.calls / kCallsInChunk : tail.collectives / kCollectivesInChunk);
  const bool is_all_there = chunks_present == std::min<uint64_t>(ring.tickets, ring.chunk_count);
  RingEnd end;
  if (index != wire::kFailureRing && wanted < chunks_present && is_all_there)
    end.owners = read_owners(read, header, index);
  if (end.owners.empty()) {
    end.chunks.resize(chunks_present);
    std::iota(end.chunks.begin(), end.chunks.end(), 0);
    return end;
  }

  end.first_ticket = ring.tickets - wanted;
  for (uint64_t ticket = end.first_ticket; ticket < ring.tickets; ++ticket)
    end.chunks.push_back(ticket % ring.chunk_count);
  for (const wire::ChunkOwner& owner : end.owners) {
    for (const uint32_t number : {owner.previous, owner.chunk}) {
      if (number != 0 && number <= chunks_present) end.chunks.push_back(number - 1);
    }
  }
  std::ranges::sort(end.chunks);
  end.chunks.erase(std::unique(end.chunks.begin(), end.chunks.end()), end.chunks.end());
  return end;
}

void gather_chunks(const ReadAt& read, const wire::Ring& ring, std::span<const uint64_t> chunks, std::span<char> into) {
  while (!chunks.empty() && !into.empty()) {
    size_t adjacent = 1;
    while (adjacent < chunks.size() && chunks[adjacent] == chunks.front() + adjacent) ++adjacent;
    const std::span<char> part = into.first(std::min<size_t>(into.size(), adjacent * ring.chunk_size));
    std::ranges::fill(part.subspan(read(ring.region.offset + chunks.front() * ring.chunk_size, part)), 0);
    chunks = chunks.subspan(adjacent);
    into = into.subspan(part.size());
  }
}

}  // namespace gputrace
