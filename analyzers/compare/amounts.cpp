// Step time and memory, by line.
#include <algorithm>
#include <cmath>

#include "analyzers/compare/differences.hpp"
#include "analyzers/describe/ranks.hpp"
#include "analyzers/profile/memory_use.hpp"
#include "analyzers/profile/pace.hpp"
#include "analyzers/profile/step_view.hpp"

namespace gputrace {
namespace {

using Kind = Difference::Kind;

// How much one line took of something.
struct Amount {
  std::string of;  // An activity, or a library.
  std::optional<Frame> frame;
  std::string place;
  double size;
  std::string source = {};
};
using Amounts = std::vector<Amount>;

// Lines move when a file is edited, and a script is often copied under a new name.
std::string function_key(const Process& process, const Amount& amount) {
  if (!amount.frame) return amount.of;
  const bool is_script = base_name(amount.frame->file) == base_name(process.program);
  return fmt::format("{}|{}|{}", amount.of, is_script ? "" : base_name(amount.frame->file), amount.frame->function);
}

std::map<std::string, Amounts> by_function(const Process& process, Locator& locator, Amounts amounts) {
  std::map<std::string, Amounts> groups;
  for (Amount& amount : amounts) {
    if (amount.frame) amount.source = first_line(locator.source_line(process, *amount.frame));
    groups[function_key(process, amount)].push_back(std::move(amount));
  }
  return groups;
}

double sum_of(const Amounts& amounts) {
  double sum = 0;
  for (const Amount& amount : amounts) sum += amount.size;
  return sum;
}

// The line of `larger` that most exceeds its match in `smaller`. Lines match by their text, or else by their size.
const Amount& odd_one(const Amounts& larger, Amounts smaller) {
  std::vector<double> excess;
  for (const Amount& amount : larger) {
    auto match = std::ranges::find_if(
        smaller, [&](const Amount& one) { return !one.source.empty() && one.source == amount.source; });
    if (match == smaller.end()) {
      match = std::ranges::find_if(smaller, [&](const Amount& one) {
        return (one.source.empty() || amount.source.empty()) && std::abs(one.size - amount.size) < amount.size / 3;
      });
    }
    excess.push_back(amount.size - (match != smaller.end() ? match->size : 0));
    if (match != smaller.end()) smaller.erase(match);
  }
  return larger[std::ranges::max_element(excess) - excess.begin()];
}

struct Scale {
  Kind kind;
  double least;  // The smallest change that matters.
  double least_ratio;
  std::string (*words)(double);
};

// Sums are compared function by function, because line numbers may differ between the runs.
Differences compare_amounts(const Side& good, const Side& bad, const Twins& twins, Amounts before, Amounts after,
                            const Scale& scale) {
  auto good_groups = by_function(twins.good, good.locator, std::move(before));
  auto bad_groups = by_function(twins.bad, bad.locator, std::move(after));
  for (const auto& [key, amounts] : good_groups) bad_groups.try_emplace(key);
  std::multimap<double, Difference, std::greater<>> found;
  for (const auto& [key, amounts] : bad_groups) {
    const Amounts& earlier = good_groups[key];
    const double was = sum_of(earlier), is = sum_of(amounts);
    if (std::abs(is - was) < scale.least || std::max(is, was) < std::min(is, was) * scale.least_ratio) continue;
    const Amount& line = is > was ? odd_one(amounts, earlier) : odd_one(earlier, amounts);
    const std::string what = fmt::format("{}{}{}{}{}", line.of, line.place.empty() ? "" : " ", line.place,
                                         is > was || line.place.empty() ? "" : " of the good run",
                                         twins.bad.rank ? ", on " + name_of(twins.bad) : "");
    found.emplace(is - was, Difference{scale.kind, what, scale.words(was), scale.words(is), true, &twins.bad,
                                       is > was ? line.frame : std::nullopt});
  }
  constexpr size_t kMostLines = 5;
  Differences differences;
  for (auto& [change, difference] : found) {
    if (differences.size() < kMostLines) differences.push_back(std::move(difference));
  }
  return differences;
}

// Waits for the GPU and for other ranks are merged, since either may be caused by whichever rank is late.
Amounts time_by_line(const Process& process, Locator& locator) {
  Amounts amounts;
  for (const Line& line :
       lines_of(process, typical_views({&process}, locator).front().portions, &Portion::ns, locator)) {
    const bool is_wait = line.activity == Activity::kGpu || line.activity == Activity::kRanks;
    const bool is_dense = line.activity == Activity::kLaunching || line.activity == Activity::kAfterWait;
    const std::string_view of =
        is_wait ? "waiting for the GPU or other ranks" : activity_words(is_dense ? Activity::kHost : line.activity);
    amounts.push_back({std::string(of), line.frame, place_of(process, line), line.ns});
  }
  return amounts;
}

TimeUses todays_step(const Process& process, Locator& locator) {
  TimeUses step;
  const std::vector<StepView> views = typical_views({&process}, locator);
  for (const Portion& portion : views.front().portions) step[portion.use] += static_cast<float>(portion.ns);
  return step;
}

Amounts memory_by_line(const Process& process, Locator& locator) {
  Amounts amounts;
  for (const MemoryProfile& memory : process.memory) {
    for (const LibraryMemory& library : libraries_of(process, memory, Moment::kPeak, locator)) {
      for (const MemoryLine& line : library.lines) {
        amounts.push_back({fmt::format("memory that {} took", library.allocator.name), line.frame,
                           line.frame ? "at " + short_location(process, *line.frame) : "",
                           static_cast<double>(line.bytes)});
      }
    }
  }
  return amounts;
}

double peak_of(const Process& process) {
  double bytes = 0;
  for (const MemoryProfile& memory : process.memory) bytes += static_cast<double>(memory.peak);
  return bytes;
}

std::string bytes_words(double bytes) { return byte_size(static_cast<uint64_t>(bytes)); }

}  // namespace

void compare_time(const Side& good, const Side& bad, const std::vector<Twins>& twins, Comparison& comparison) {
  constexpr uint64_t kFewestSteps = 3;
  const Twins* chosen = nullptr;
  double most_growth = -HUGE_VAL;
  // Compare the rank whose own work grew most, since the others only wait for it.
  for (const Twins& pair : twins) {
    if (std::min(pair.good.time.measured_steps, pair.bad.time.measured_steps) < kFewestSteps) continue;
    const TimeUses was = todays_step(pair.good, good.locator), is = todays_step(pair.bad, bad.locator);
    const double growth = is.host() + is[TimeUse::kOwnWait] - was.host() - was[TimeUse::kOwnWait];
    if (growth > most_growth) std::tie(chosen, most_growth) = std::pair(&pair, growth);
  }
  if (chosen == nullptr) {
    if (std::ranges::any_of(twins, [](const Twins& pair) { return pair.good.steps.count + pair.bad.steps.count != 0; }))
      comparison.not_compared.emplace_back("step time: one of the runs has too few timed steps");
    return;
  }
  const double was = todays_step(chosen->good, good.locator).total(),
               is = todays_step(chosen->bad, bad.locator).total();
  if (std::max(was, is) < std::min(was, is) * 1.1) return;
  // Two runs of one job differ by what else their hosts were doing, and by more if their steps are short or uneven.
  const auto spread_of = [](const Process& process) {
    const auto duration = [](const StepSpan& step) { return step.each.total(); };
    const std::optional<Slowdown> slowdown = slowdown_of(process.time);
    const std::vector<StepSpan> steps = recent_steps(process.time, slowdown ? slowdown->step : 0);
    return quantile_of(steps, 0.75, duration) - quantile_of(steps, 0.25, duration);
  };
  const double change = std::abs(is - was);
  const bool matters =
      change >= std::max({5e6, std::min(was, is) * 0.15, spread_of(chosen->good) + spread_of(chosen->bad)});
  if (matters) {
    const Scale scale{Kind::kTime, change / 4, 1.15, [](double ns) { return fine_duration(ns) + " of a step"; }};
    std::ranges::move(compare_amounts(good, bad, *chosen, time_by_line(chosen->good, good.locator),
                                      time_by_line(chosen->bad, bad.locator), scale),
                      std::back_inserter(comparison.differences));
  }
  comparison.differences.push_back({Kind::kTime, "a typical step", fine_duration(was), fine_duration(is), matters});
}

void compare_memory(const Side& good, const Side& bad, const std::vector<Twins>& twins, Comparison& comparison) {
  const Twins& chosen = *std::ranges::max_element(
      twins, {}, [](const Twins& pair) { return std::abs(peak_of(pair.bad) - peak_of(pair.good)); });
  const double was = peak_of(chosen.good), is = peak_of(chosen.bad), change = std::abs(is - was);
  if (change == 0) return;
  // Less memory does not matter in a run that failed, since it may not have reached all its allocations.
  const bool matters =
      change >= std::max(32.0 * (1 << 20), std::min(was, is) / 20) && (is > was || chosen.bad.succeeded());
  if (matters) {
    const Scale scale{Kind::kMemory, change / 5, 1.05, bytes_words};
    std::ranges::move(compare_amounts(good, bad, chosen, memory_by_line(chosen.good, good.locator),
                                      memory_by_line(chosen.bad, bad.locator), scale),
                      std::back_inserter(comparison.differences));
  }
  comparison.differences.push_back({Kind::kMemory,
                                    "peak memory" + (chosen.bad.rank ? " of " + name_of(chosen.bad) : ""),
                                    bytes_words(was), bytes_words(is), matters});
}

}  // namespace gputrace
