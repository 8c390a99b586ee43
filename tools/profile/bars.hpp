// Charts for a terminal.
#pragma once

#include <algorithm>
#include <cmath>
#include <string>

namespace gputrace {

inline constexpr size_t kMostChartRows = 8;

inline std::string bar(double value, double full) {
  constexpr double kWidth = 32;
  return std::string(full > 0 ? std::lround(std::clamp(value / full, 0.0, 1.0) * kWidth) : 0, '#');
}

}  // namespace gputrace
