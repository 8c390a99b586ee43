// Small values that the whole model uses.
#pragma once

#include <cstdint>

namespace gputrace {

// Times are nanoseconds since 1970, by the clock of the process's own host. Zero means unknown.
inline constexpr int64_t kSecond = 1'000'000'000;
inline constexpr int64_t kAtTheEnd = INT64_MAX;

inline constexpr int kNoDevice = -1;
inline constexpr int kMostDevices = 64;

enum class Severity { kError, kWarning, kNote };

// Where something happened: the innermost native and Python frames in the process's Stacks. Zero means none.
struct Site {
  uint32_t native = 0;
  uint32_t python = 0;

  bool is_known() const { return native != 0 || python != 0; }
  bool operator==(const Site&) const = default;
};

}  // namespace gputrace
