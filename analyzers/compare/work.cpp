// The first place where a step's kernels or collectives differ.
#include <algorithm>

#include "analyzers/compare/differences.hpp"
#include "analyzers/describe/ranks.hpp"
#include "tracer/format/hash.hpp"

namespace gputrace {
namespace {

// A launch or a collective. Its identity holds no address, line or size.
struct Item {
  int64_t time_ns;
  uint64_t identity;
  const Call* launch = nullptr;
  const Operation* operation = nullptr;

  uint64_t bytes() const { return operation != nullptr ? operation->bytes() : 0; }
  Site site() const { return launch != nullptr ? launch->site : operation->site; }
};
using Items = std::vector<Item>;

struct Step {
  Items items;
  bool is_whole;

  uint64_t digest(bool with_sizes) const {
    uint64_t digest = 0;
    for (const Item& item : items) digest = mix(mix(digest, item.identity), with_sizes ? item.bytes() : 0);
    return digest;
  }
};
using StepsByNumber = std::map<uint64_t, Step>;

// Oldest first, and the time from which none is missing.
std::pair<Items, int64_t> items_of(const Process& process) {
  Items items;
  int64_t since_ns = process.provenance.all_calls_since_ns;
  std::map<uint32_t, uint64_t> names;
  for (const auto& [id, kernel] : process.kernels) names[id] = hash_text(kernel.name);
  for (const Call& call : process.calls) {
    if (call.inside_nccl || call.captured) continue;
    if (call.kind == CallKind::kLaunch) items.push_back({call.begin_ns, names[call.as<Call::Launch>().kernel], &call});
    if (call.kind == CallKind::kGraphLaunch) items.push_back({call.begin_ns, 1, &call});
  }
  const auto add = [&](const std::vector<Operation>& operations) {
    if (!operations.empty() && operations.front().sequence > 1)
      since_ns = std::max(since_ns, operations.front().called_ns);
    for (const Operation& operation : operations)
      items.push_back(
          {operation.called_ns, mix(static_cast<uint64_t>(operation.kind) + 2, operation.type), nullptr, &operation});
  };
  for (const Member& member : process.members) {
    add(member.collectives);
    for (const auto& [channel, operations] : member.transfers) add(operations);
  }
  std::ranges::stable_sort(items, {}, &Item::time_ns);
  return {std::move(items), since_ns};
}

// The steps whose start is in the evidence. If a process has no steps, all that it did is step zero.
StepsByNumber steps_of(const Process& process, bool as_one) {
  const auto [items, since_ns] = items_of(process);
  const std::vector<int64_t> ends = as_one ? std::vector<int64_t>() : process.steps.latest_ns;
  const uint64_t first_number = as_one ? 0 : process.steps.count - std::min<uint64_t>(process.steps.count, ends.size());
  StepsByNumber steps;
  for (const Item& item : items) {
    const size_t index = std::ranges::upper_bound(ends, item.time_ns) - ends.begin();
    const bool has_its_start =
        index != 0 ? ends[index - 1] >= since_ns : first_number == 0 && since_ns <= process.started_ns;
    const bool is_whole = index < ends.size() || (as_one && process.succeeded());
    if (has_its_start) steps.try_emplace(first_number + index, Step{{}, is_whole}).first->second.items.push_back(item);
  }
  // What a finished job did after its last step is no step.
  if (!as_one && !steps.empty() && process.succeeded() && !steps.rbegin()->second.is_whole)
    steps.erase(std::prev(steps.end()));
  if (!as_one && steps.size() > 1 && process.succeeded() && process.steps.basis == Steps::Basis::kLoop)
    steps.rbegin()->second.is_whole = false;
  return steps;
}

// Null unless most steps are alike.
const StepsByNumber::value_type* usual_step(const StepsByNumber& steps, bool with_sizes) {
  std::map<uint64_t, size_t> counts;
  for (const auto& step : steps) {
    if (++counts[step.second.digest(with_sizes)] > (steps.size() - 1) / 2) return &step;
  }
  return nullptr;
}

std::string describe(Locator& locator, const Process& process, const Items& items, size_t index) {
  if (index >= items.size()) return "the step ends";
  const Item& item = items[index];
  const std::string what = item.operation != nullptr ? describe(*item.operation)
                           : item.launch->kind == CallKind::kLaunch
                               ? kernel_name(process, item.launch->as<Call::Launch>().kernel)
                               : "a CUDA graph";
  return fmt::format("{} at {}", what, where(locator, process, item.site()));
}

std::optional<size_t> first_difference(const Step& good, const Step& bad, bool with_sizes) {
  const size_t common = std::min(good.items.size(), bad.items.size());
  for (size_t index = 0; index < common; ++index) {
    const Item &one = good.items[index], &other = bad.items[index];
    if (one.identity != other.identity || (with_sizes && one.bytes() != other.bytes())) return index;
  }
  const bool shorter_is_whole = (good.items.size() == common ? good : bad).is_whole;
  return good.items.size() != bad.items.size() && shorter_is_whole ? std::optional(common) : std::nullopt;
}

class WorkComparison {
 public:
  WorkComparison(const Side& good, const Side& bad, const Twins& twins)
      : good_side_(good),
        bad_side_(bad),
        twins_(twins),
        as_one_(twins.good.steps.count == 0 || twins.bad.steps.count == 0),
        good_(steps_of(twins.good, as_one_)),
        bad_(steps_of(twins.bad, as_one_)) {}

  bool is_possible() const { return !good_.empty() && !bad_.empty(); }

  std::optional<Difference> find() const {
    // Compare sizes only if they are steady in the good run. What varies from step to step also varies from run to run.
    const auto* usual = usual_step(good_, false);
    const bool with_sizes = good_.size() <= 2 || usual_step(good_, true) != nullptr;
    std::set<uint64_t> known;
    for (const auto& [number, step] : good_) known.insert(step.digest(with_sizes));
    const auto* bads_usual = usual_step(bad_, with_sizes);
    for (const auto& [number, step] : bad_) {
      const auto same = good_.find(number);
      const bool is_the_usual = bads_usual != nullptr && number == bads_usual->first;
      const Step* counterpart = same != good_.end()                ? &same->second
                                : is_the_usual && usual != nullptr ? &usual->second
                                                                   : nullptr;
      // A step that is rare in the good run still counts as a difference if it is the bad run's usual step.
      if (is_the_usual && usual != nullptr && bad_.size() > 2)
        counterpart = &usual->second;
      else if (counterpart == nullptr || known.contains(step.digest(with_sizes)))
        continue;
      if (const auto index = first_difference(*counterpart, step, with_sizes))
        return difference_at(number, *counterpart, step, *index, usual != nullptr);
    }
    return std::nullopt;
  }

 private:
  Difference difference_at(uint64_t number, const Step& good, const Step& bad, size_t index, bool matters) const {
    Difference difference{
        Difference::Kind::kWork,
        fmt::format("call {} of {}{}", with_commas(index + 1), as_one_ ? "the run" : "step " + with_commas(number),
                    twins_.bad.rank ? " on " + name_of(twins_.bad) : ""),
        describe(good_side_.locator, twins_.good, good.items, index),
        describe(bad_side_.locator, twins_.bad, bad.items, index),
        matters,
        &twins_.bad};
    if (index < bad.items.size()) difference.frame = bad_side_.locator.location(twins_.bad, bad.items[index].site());
    return difference;
  }

  const Side& good_side_;
  const Side& bad_side_;
  const Twins& twins_;
  bool as_one_;
  StepsByNumber good_;
  StepsByNumber bad_;
};

}  // namespace

void compare_work(const Side& good, const Side& bad, const std::vector<Twins>& twins, Comparison& comparison) {
  bool was_possible = false;
  for (const Twins& pair : twins) {
    const WorkComparison work(good, bad, pair);
    was_possible |= work.is_possible();
    if (auto difference = work.is_possible() ? work.find() : std::nullopt)
      return comparison.differences.push_back(std::move(*difference));
  }
  if (!was_possible)
    comparison.not_compared.emplace_back("kernels and collectives: one of the runs holds no step from its start");
}

}  // namespace gputrace
