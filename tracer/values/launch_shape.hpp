// The limits on grids and blocks, which are the same for every GPU since compute capability 3.0.
#pragma once

#include <cstdint>

namespace gputrace {

inline constexpr uint32_t kLargestGrid[] = {INT32_MAX, 65535, 65535};
inline constexpr uint32_t kLargestBlock[] = {1024, 1024, 64};
inline constexpr uint32_t kMostThreadsInBlock = 1024;

}  // namespace gputrace
