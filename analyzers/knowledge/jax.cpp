// JAX.
#include "analyzers/knowledge/sign.hpp"

namespace gputrace {

std::span<const Sign> jax_signs() {
  using enum Meaning;
  using enum Field;
  static constexpr Sign kSigns[] = {
      // It also says this of a plugin that is installed but could not be loaded.
      {kJaxWithoutCuda, kMessage, "backend 'cuda' is not in the list of known backends"},
      {kOutOfMemory, kFirstLine, "resource_exhausted", "out of memory"},
      {kOutOfMemory, kFirstLine, "resource_exhausted", "failed to allocate"},
      {kBetweenRanks, kMessage, "coordination service"},
      {kFromGlooOrStore, kMessage, "coordination service"},
      {kTimedOut, kMessage, "deadline_exceeded"},
  };
  return kSigns;
}

}  // namespace gputrace
