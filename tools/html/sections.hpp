// The data behind the page's pictures, which the scripts in page/ draw. Its format is not a stable interface.
#pragma once

#include "tools/report/json.hpp"
#include "tools/report/report.hpp"

namespace gputrace {

// What every picture needs to know of the diagnosis.
struct Roles {
  explicit Roles(const Report& report);
  // "culprit", "waiting", "failed" or "fine"
  std::string_view of(const Process& process) const;

  std::set<const Communicator*> waited_on;
  std::set<const Process*> culprits;
  std::set<const Process*> waiters;
  std::set<std::pair<const Process*, int>> blamed_gpus;
};

// The wait that the process was left in, if any. A blocking call is preferred to a poll.
const Wait* wait_of(const Process& process);

// "train.py:33" for each call site, looked up once. Empty if unknown.
class Places {
 public:
  explicit Places(const Report& report) : locator_(report.locator) {}
  const std::string& of(const Process& process, Site site);

 private:
  SourceLocator& locator_;
  std::map<std::tuple<uint64_t, int, uint32_t, uint32_t>, std::string> known_;
};

// Numbers texts that repeat, so that the page holds each once.
class Dictionary {
 public:
  size_t index(const std::vector<std::string>& entry) {
    const auto [known, is_new] = indices_.try_emplace(entry, entries.size());
    if (is_new) entries.push_back(entry);
    return known->second;
  }
  std::vector<std::vector<std::string>> entries;

 private:
  std::map<std::vector<std::string>, size_t> indices_;
};

// Why a column is marked, the most telling first.
enum class Mark { kDiffers, kDiffersEarlier, kMissing, kNone };

struct Grid {
  const Communicator* communicator;
  Mark mark = Mark::kNone;
  uint64_t marked = 0;
  int64_t marked_ns = 0;
};

// One for each communicator that has collectives, marked ones first.
std::vector<Grid> plan_grids(const Report& report, const Roles& roles);

Json machines_json(const Report& report, const Roles& roles);
Json grids_json(const Report& report, const Roles& roles, const std::vector<Grid>& grids);
Json moments_json(const Report& report, const Roles& roles, const std::vector<Grid>& grids);

}  // namespace gputrace
