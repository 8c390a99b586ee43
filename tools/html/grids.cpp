// For each communicator, its ranks against a window of its collectives.
#include <algorithm>

#include "analyzers/describe/ranks.hpp"
#include "tools/html/sections.hpp"

namespace gputrace {
namespace {

constexpr size_t kMostGrids = 16;
constexpr uint64_t kColumns = 28, kColumnsAfterMark = 6;
// Any other cell is a call's index times four, plus its Progress.
constexpr int kNotCalled = -1, kOverwritten = -2;

std::string signature_text(const Operation& operation) {
  const auto [kind, root, bytes, reduction] = operation.signature();
  return fmt::format("{} {} {} {}", static_cast<int>(kind), root, bytes, reduction);
}

std::pair<uint64_t, uint64_t> fewest_and_most(const Members& members) {
  const auto [fewest, most] = std::minmax_element(members.begin(), members.end(), [](const Member* a, const Member* b) {
    return a->collective_count < b->collective_count;
  });
  return {(*fewest)->collective_count, (*most)->collective_count};
}

// A digest covers all collectives so far, so the first that differs is the divergence, or the oldest remaining sign of
// it.
void mark_difference(Grid& grid) {
  const Members& members = grid.communicator->members;
  std::map<uint64_t, const Operation*> first_seen;
  for (const Member* member : members) {
    if (!member->process->provenance.counts_operations) return;
  }
  for (const Member* member : members) {
    for (const Operation& operation : member->collectives) {
      if (grid.mark != Mark::kNone && operation.sequence > grid.marked) break;
      const Operation& other = *first_seen.try_emplace(operation.sequence, &operation).first->second;
      if (other.digest == operation.digest) continue;
      const bool differs_here = other.signature() != operation.signature() ||
                                (grid.mark == Mark::kDiffers && grid.marked == operation.sequence);
      grid = {grid.communicator, differs_here ? Mark::kDiffers : Mark::kDiffersEarlier, operation.sequence,
              operation.called_ns};
    }
  }
}

// Ranks of a live job are always at different collectives. That is marked only if some rank waits, or all have exited.
void mark_absence(Grid& grid, const Roles& roles) {
  const Members& members = grid.communicator->members;
  const auto [fewest, most] = fewest_and_most(members);
  const bool waited_for = roles.waited_on.contains(grid.communicator);
  const bool all_left =
      std::all_of(members.begin(), members.end(), [](const Member* member) { return member->process->succeeded(); });
  if (fewest != most && (waited_for || all_left)) grid = {grid.communicator, Mark::kMissing, fewest + 1};
}

std::string title_of(const Process& process, const Operation& operation) {
  const std::string named = describe(process, operation), plain = describe(operation);
  return named.starts_with(plain) ? named : named + ": " + plain;
}

Json grid_json(const Grid& grid, const Roles& roles, Places& places) {
  constexpr std::string_view kMarks[] = {"differs", "differs-earlier", "missing", "none"};
  const Members& members = grid.communicator->members;
  const uint64_t most = fewest_and_most(members).second;
  const uint64_t last =
      grid.mark == Mark::kNone ? most : std::min(most, std::max(grid.marked + kColumnsAfterMark, kColumns));
  const uint64_t first = last > kColumns ? last - kColumns + 1 : 1;
  const bool one_process = members.size() > 1 && members.front()->process == members.back()->process;
  Dictionary calls;
  Json rows = Json::array();
  for (const Member* member : members) {
    const Process& process = *member->process;
    std::vector<int> cells;
    for (uint64_t column = 0; column <= last - first; ++column) {
      const Operation* operation = member->collective(first + column);
      if (operation == nullptr) {
        cells.push_back(first + column > member->collective_count ? kNotCalled : kOverwritten);
        continue;
      }
      const size_t call = calls.index({title_of(process, *operation), places.of(process, operation->site),
                                       std::string(operation_name(operation->kind)), signature_text(*operation)});
      cells.push_back(static_cast<int>(call) * 4 + static_cast<int>(operation->progress));
    }
    rows.push_back({{"number", one_process ? member->device : process.rank.value_or(member->rank)},
                    {"role", roles.of(process)},
                    {"cells", cells}});
  }
  const Member& creator = *members.front();
  const Group* group = group_of(*grid.communicator);
  return {{"size", grid.communicator->size},
          {"name", group != nullptr ? group->name : grid.communicator->members.front()->group},
          {"members", names_of(members)},
          {"created_at", places.of(*creator.process, creator.site)},
          {"by_device", one_process},
          {"total", most},
          {"first", first},
          {"mark", kMarks[static_cast<size_t>(grid.mark)]},
          {"marked", grid.marked},
          {"calls", calls.entries},
          {"rows", rows}};
}

}  // namespace

std::vector<Grid> plan_grids(const Report& report, const Roles& roles) {
  std::vector<Grid> grids;
  for (const Communicator& communicator : report.job->communicators) {
    if (communicator.members.empty() || fewest_and_most(communicator.members).second == 0) continue;
    Grid& grid = grids.emplace_back(Grid{&communicator});
    if (report.has_problems()) mark_difference(grid);
    if (report.has_problems() && grid.mark == Mark::kNone) mark_absence(grid, roles);
  }
  std::stable_sort(grids.begin(), grids.end(), [](const Grid& a, const Grid& b) {
    return std::tuple(a.mark, a.marked_ns, b.communicator->size) <
           std::tuple(b.mark, b.marked_ns, a.communicator->size);
  });
  return grids;
}

Json grids_json(const Report& report, const Roles& roles, const std::vector<Grid>& grids) {
  Places places(report);
  Json shown = Json::array();
  for (size_t i = 0; i < std::min(grids.size(), kMostGrids); ++i) shown.push_back(grid_json(grids[i], roles, places));
  return {{"total", grids.size()}, {"shown", shown}};
}

}  // namespace gputrace
