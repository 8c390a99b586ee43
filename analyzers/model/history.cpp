#include "analyzers/model/history.hpp"

#include <algorithm>

namespace gputrace {

std::optional<uint64_t> Steps::at(int64_t time_ns) const {
  const auto later = static_cast<uint64_t>(latest_ns.end() - std::ranges::upper_bound(latest_ns, time_ns));
  const bool is_too_early = later == latest_ns.size() && later < count && time_ns != kAtTheEnd;
  if (basis == Basis::kNone || is_too_early || later > count) return std::nullopt;
  return count - later;
}

}  // namespace gputrace
