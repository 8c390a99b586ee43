// Definitions that give things the names by which the job's own program knows them.
#pragma once

#include "tracer/format/definitions.hpp"
#include "tracer/values/source_block.hpp"

namespace gputrace::wire {

// A Python framework that the process has imported. Tail: NAME=version.
struct Package : Typed<Type::kPackage> {};

enum class Named : uint32_t {
  kModule,             // By the number in a Collective.
  kUnreducedParameter  // By the index in DistributedDataParallel's complaint.
};

// Tail: the path from the model's root, such as layers.3.mlp.
struct Name : Typed<Type::kName> {
  Named what;
  uint32_t number;
};

inline constexpr size_t kListedRanks = 64;

// A process group of PyTorch's that the process belongs to. Tail: its first kListedRanks ranks, as 32-bit integers.
struct ProcessGroup : Typed<Type::kProcessGroup> {
  uint64_t ticks;
  uint64_t digest;  // Of all its ranks, in their order: mix() of each into zero.
  Site site;        // Of the call that made it, if that was seen.
  Id key;           // Under which its members look for each other in the store.
  Id description;
  uint32_t size;
  uint32_t reserved;
};

// Only in a pack, which travels without the sources.
struct SourceBlock : Typed<Type::kSourceBlock> {
  Id file;
  gputrace::SourceBlock block;
};

static_assert(sizeof(ProcessGroup) == 40 && sizeof(SourceBlock) == 16);

}  // namespace gputrace::wire
