#include "analyzers/compare/differences.hpp"

#include <algorithm>

namespace gputrace {
namespace {

// Ranks by their number, and other workers in the order in which they started.
std::map<std::pair<int, int>, const Process*> workers_of(const Job& job) {
  std::map<std::pair<int, int>, const Process*> workers;
  int unranked = 0;
  for (const auto& process : job.processes) {
    if (process->rank)
      workers.emplace(std::pair(process->world, *process->rank), process.get());
    else if (job.worlds.empty() && !process->is_launcher && !process->is_wrapper)
      workers.emplace(std::pair(0, unranked++), process.get());
  }
  return workers;
}

}  // namespace

Comparison compare(const Side& good, const Side& bad) {
  const auto good_workers = workers_of(good.job), bad_workers = workers_of(bad.job);
  std::vector<Twins> twins;
  for (const bool suspects : {true, false}) {
    for (const auto& [key, process] : bad_workers) {
      const auto twin = good_workers.find(key);
      if (twin != good_workers.end() && (std::ranges::count(bad.suspects, process) != 0) == suspects)
        twins.push_back({*twin->second, *process});
    }
  }
  Comparison comparison;
  compare_setups(good, bad, twins, comparison);
  if (twins.empty()) {
    comparison.not_compared.emplace_back("work, time and memory: the runs have no rank in common");
  } else {
    for (const auto part : {compare_work, compare_time, compare_memory}) part(good, bad, twins, comparison);
  }
  std::ranges::stable_sort(comparison.differences, {},
                           [](const Difference& one) { return std::pair(!one.matters, one.kind); });
  return comparison;
}

}  // namespace gputrace
