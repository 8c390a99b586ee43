#include "analyzers/sources/history.hpp"

#include <algorithm>

#include "analyzers/sources/trace_view.hpp"
#include "tracer/format/names.hpp"
#include "tracer/format/totals.hpp"
#include "tracer/reader/limits.hpp"

namespace gputrace {
namespace {

using wire::Kind;

std::string short_text(std::string_view text) { return std::string(slice(text, 0, 200)); }

Steps training_steps(const Trace& trace) {
  Steps steps;
  for (const auto& passes : trace.all<wire::Passes>()) {
    if (passes.count == 0 || steps.basis == Steps::Basis::kOptimizer) continue;
    steps = {passes.kind == wire::PassKind::kOptimizer ? Steps::Basis::kOptimizer : Steps::Basis::kBackward,
             passes.count, site_of(passes.site)};
    for (uint64_t pass = passes.count - std::min<uint64_t>(passes.count, wire::kTimedPasses); pass < passes.count;
         ++pass)
      steps.latest_ns.push_back(trace.time_ns(passes.began[pass % wire::kTimedPasses]));
    std::ranges::sort(steps.latest_ns);
  }
  return steps;
}

std::optional<wire::Loop> main_loop(const Trace& trace, int64_t after_ns) {
  std::vector<Defined<wire::Loop>> loops = trace.all<wire::Loop>();
  std::erase_if(loops,
                [&](const wire::Loop& loop) { return loop.returns < 2 || trace.time_ns(loop.last_ticks) < after_ns; });
  double most = 0;
  for (const wire::Loop& loop : loops) most = std::max(most, work_in(loop));
  std::erase_if(loops, [&](const wire::Loop& loop) { return work_in(loop) < most * wire::kMostOfTheWork; });
  if (loops.empty()) return std::nullopt;
  return std::ranges::min(loops, {}, [](const wire::Loop& loop) { return wire::depth_of(loop); });
}

// Finds the loop's returns as the shim does, for as far back as both rings reach.
std::vector<int64_t> times_of_returns(const Trace& trace, const wire::Loop& loop) {
  const uint64_t since = std::max(trace.complete_since, trace.header.rings[wire::kCollectiveRing].overwritten_until);
  std::vector<int64_t> times;
  uint64_t later_order = 0, later_ticks = 0;
  auto call = trace.calls.rbegin(), collective = trace.collectives.rbegin();
  while (times.size() < wire::kTimedPasses && (call != trace.calls.rend() || collective != trace.collectives.rend())) {
    const bool call_is_later =
        collective == trace.collectives.rend() || (call != trace.calls.rend() && (*call)->begin > (*collective)->begin);
    const Event& event = **(call_is_later ? call++ : collective++);
    if (event.begin < since) break;
    const bool is_work =
        event.kind == Kind::kLaunch || event.kind == Kind::kGraphLaunch || event.kind == Kind::kCollective;
    if (!is_work || event.thread != loop.thread ||
        (event.flags & (wire::kInsideNccl | wire::kCaptured | wire::kReplayed)) != 0)
      continue;
    const uint64_t order = wire::order_of(event.site), head = wire::order_of(loop.head);
    if (later_order == head && order >= head && wire::is_same_call(loop.head, event.site) == (loop.is_one_call != 0))
      times.push_back(trace.time_ns(later_ticks));
    std::tie(later_order, later_ticks) = std::pair(order, event.begin);
  }
  std::ranges::reverse(times);
  return times;
}

Steps steps_of(const Trace& trace, const Process& process) {
  Steps steps = training_steps(trace);
  // A training step that has gone into a graph is from then on only a pass of the loop that launches it.
  const bool replays_training = std::ranges::any_of(trace.all<wire::Passes>(), &wire::Passes::was_captured);
  const bool trains = steps.basis != Steps::Basis::kNone;
  const std::optional<wire::Loop> loop =
      !trains || replays_training ? main_loop(trace, trains ? steps.latest_ns.back() : 0) : std::nullopt;
  if (!loop || (trains && trace.time_ns(loop->first_ticks) < steps.latest_ns.back())) return steps;
  steps = {Steps::Basis::kLoop, steps.count + loop->returns, site_of(loop->head), times_of_returns(trace, *loop)};
  // A loop's last pass has no jump back to its head, so it has not been counted.
  if (process.succeeded()) {
    ++steps.count;
    steps.latest_ns.push_back(process.last_seen_ns);
  }
  return steps;
}

void read_groups(const Trace& trace, Process& process) {
  for (const auto& record : trace.all<wire::ProcessGroup>()) {
    std::string_view name = trace.text(record.description);
    const bool is_default = name == "default_pg";
    // It begins a new world, whose groups are numbered afresh.
    if (is_default) process.groups.clear();
    // DeviceMesh puts this before the name of the dimension.
    if (name.starts_with("mesh_")) name.remove_prefix(strlen("mesh_"));
    if (is_default || name == "undefined" || name == "default") name = "";
    process.groups.push_back({short_text(trace.text(record.key)), short_text(name), is_default,
                              static_cast<int>(std::min<uint32_t>(record.size, limits::kRanks)), record.items<int>(),
                              record.digest, site_of(record.site), trace.time_ns(record.ticks)});
  }
}

void read_names(const Trace& trace, Process& process) {
  for (const auto& package : trace.all<wire::Package>()) {
    std::string_view version = package.tail;
    const std::string name = short_text(take_until(version, '='));
    process.packages[name] = short_text(version);
  }
  for (const auto& name : trace.all<wire::Name>()) {
    if (name.what == wire::Named::kModule) process.module_names[name.number] = short_text(name.tail);
    const bool is_new = std::ranges::count(process.unreduced_parameters, name.tail) == 0;
    if (name.what == wire::Named::kUnreducedParameter && process.unreduced_parameters.size() < 64 && is_new)
      process.unreduced_parameters.push_back(short_text(name.tail));
  }
  for (const auto& record : trace.all<wire::SourceBlock>())
    process.source_blocks[std::string(slice(trace.text(record.file), 0, limits::kFrameText))].push_back(record.block);
}

}  // namespace

void import_history(const Trace& trace, Process& process) {
  process.steps = steps_of(trace, process);
  for (const auto& total : trace.all<wire::CollectiveSite>()) {
    process.collective_sites.push_back({site_of(total.site), total.operation, total.type, total.largest_count,
                                        total.calls, trace.time_ns(total.last_ticks), total.last_step});
  }
  process.provenance.counts_caught = trace.has(wire::kCountsCaughtExceptions);
  for (const auto& total : trace.all<wire::CaughtExceptions>()) {
    process.caught.push_back({{0, total.traceback},
                              short_text(trace.text(total.type)),
                              short_text(total.tail),
                              total.count,
                              trace.time_ns(total.last_ticks),
                              total.last_step});
  }
  read_groups(trace, process);
  read_names(trace, process);
}

void import_graphs(const Trace& trace, Process& process) {
  size_t room = 8192;
  for (auto call = process.calls.rbegin(); call != process.calls.rend(); ++call) {
    const uint32_t graph = call->as<Call::Handles>().graph;
    if (graph == 0 || call->finished || process.graphs.contains(graph)) continue;
    std::vector<Call> launches;
    for (auto node = trace.find<wire::GraphNode>(graph); node; node = trace.find<wire::GraphNode>(node->previous)) {
      if (room-- == 0) return;
      launches.push_back({.kind = CallKind::kLaunch,
                          .replayed = true,
                          .site = site_of(node->site),
                          .details = Call::Launch{.kernel = node->kernel}});
    }
    if (!launches.empty()) process.graphs[graph].assign(launches.rbegin(), launches.rend());
  }
}

}  // namespace gputrace
