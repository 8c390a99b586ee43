#include "analyzers/blame/habits.hpp"

#include <algorithm>
#include <span>

namespace gputrace {
namespace {

constexpr size_t kMostRemembered = 1024;

struct Step {
  const Member* member;
  const Operation* operation;
  size_t call = 0;  // Equal for steps that repeat each other.
};

template <class Visit>
void for_each_list(const Member& member, Visit visit) {
  visit(member.collectives);
  for (const auto& [channel, operations] : member.transfers) visit(operations);
}

// The key by which two steps count as the same call. It prefers the Python stack, since native stacks are cached by
// their top frames only. It ignores the size of a transfer, which can vary with the data, as between experts.
auto call_of(const Step& step) {
  Operation operation = *step.operation;
  if (is_transfer(operation.kind)) operation.count = 0;
  const Site site = operation.site;
  return std::tuple(step.member, site.python, site.python != 0 ? 0 : site.native, operation.signature(),
                    operation.module);
}

// The operations called on the party's GPU, oldest first, ending with the party's own operation.
std::vector<Step> history_of(const Gathering::Party& party) {
  const Operation& last = *party.operation;
  std::vector<Step> steps;
  for (const Member& member : party.process->members) {
    if (member.device != party.member->device) continue;
    for_each_list(member, [&](const std::vector<Operation>& operations) {
      const std::span earlier(operations.begin(),
                              std::ranges::upper_bound(operations, last.called_ns, {}, &Operation::called_ns));
      for (const Operation& operation : earlier.last(std::min(earlier.size(), kMostRemembered)))
        steps.push_back({&member, &operation});
    });
  }
  std::ranges::stable_sort(steps, {}, [](const Step& step) { return step.operation->called_ns; });
  // The operations of one NCCL group or one graph may share a timestamp, so drop those that follow the party's own.
  const auto own = std::ranges::find_if(steps, [&](const Step& step) {
    return step.member == party.member && step.operation->sequence == last.sequence &&
           step.operation->signature() == last.signature();
  });
  steps.erase(own != steps.end() ? own + 1 : steps.begin(), steps.end());
  steps.erase(steps.begin(), steps.end() - static_cast<ptrdiff_t>(std::min(steps.size(), kMostRemembered)));
  std::map<decltype(call_of({})), size_t> numbers;
  for (Step& step : steps) step.call = numbers.emplace(call_of(step), numbers.size()).first->second;
  return steps;
}

}  // namespace

Habit habit_of(const Gathering::Party& party) {
  const std::vector<Step> steps = history_of(party);
  if (steps.empty()) return {};
  const size_t now = steps.size() - 1;
  Habit habit;
  size_t precedent = 0;
  for (size_t then = now; then-- > 0 && then + 1 >= habit.length;) {
    size_t length = 0;
    while (length <= then && steps[then - length].call == steps[now - length].call) ++length;
    if (length >= habit.length) std::tie(habit.length, precedent) = std::pair(length, then);
  }
  if (now == 0) return habit;
  const Step& stray = steps[now - std::max<size_t>(habit.length, 1)];
  habit.since_ns = stray.operation->called_ns;
  if (habit.length == 0) return habit;

  // Tell the start of a loop from a break of habit. At the start of a loop, the calls before it never recur, and the
  // loop's last call has never led to any call but its first.
  const std::span<const Step> before_loop = std::span(steps).first(precedent + 1 - habit.length);
  const std::span<const Step> loop = std::span(steps).subspan(before_loop.size());
  const auto leads_on = [&](const Step& one, const Step& next) {
    return one.call == stray.call && next.call != one.call && next.call != loop.front().call;
  };
  const bool reaches_start =
      (before_loop.empty() || std::ranges::count(loop, before_loop.back().call, &Step::call) == 0) &&
      std::ranges::adjacent_find(steps.data(), &stray, leads_on) == &stray;
  habit.is_steady = reaches_start && (habit.length > 1 || steps[precedent].operation->progress == Progress::kFinished);
  if (habit.length == 1 && !before_loop.empty())
    std::tie(habit.omitted_on, habit.omitted) = std::pair(before_loop.back().member, before_loop.back().operation);
  return habit;
}

int64_t previous_operation_ns(const Process& process, int64_t before_ns) {
  int64_t latest_ns = 0;
  for (const Member& member : process.members) {
    for_each_list(member, [&](const std::vector<Operation>& operations) {
      const auto next = std::ranges::lower_bound(operations, before_ns, {}, &Operation::called_ns);
      if (next != operations.begin()) latest_ns = std::max(latest_ns, std::prev(next)->called_ns);
    });
  }
  return latest_ns;
}

}  // namespace gputrace
