#include <algorithm>

#include "analyzers/rules/rule.hpp"

namespace gputrace::rules::unsynchronized_gradients {
namespace {

using PurposeKind = Purpose::Kind;

// Fewer steps may be a warm-up, a search for the batch size, or one round of gradient accumulation.
constexpr uint64_t kManySteps = 8;
// Local SGD and DiLoCo exchange weights every few hundred steps, so an unfinished job may not have come to that yet.
constexpr uint64_t kLongestLocalRound = 2000;
// A reduction of at most this many elements is taken for a loss, a counter or a flag.
constexpr uint64_t kMostMetrics = 32;

Finding unused_parameters(const Analysis& analysis, const Failing& failing) {
  const auto& [process, incident] = failing;
  std::vector<std::string> names;
  std::ranges::transform(process.unreduced_parameters, std::back_inserter(names), plain_module_name);
  Finding finding{
      .evidence = {"DistributedDataParallel reduces gradients in buckets, and a bucket that lacks one is never "
                   "reduced; it notices that only in the next forward pass"},
      .fix =
          "pass find_unused_parameters=True to DistributedDataParallel, or use every parameter in each "
          "step's loss; freeze those that are never used",
      .data = {{"parameters", names}},
      .place = {&process, incident.site()}};
  if (const auto next = process.steps.at(incident.time_ns); next > 0U) finding.step = *next - 1;
  finding.summary = fmt::format("{} got no gradient{}, so the gradients were not reduced",
                                names.empty() ? "some parameters" : join(names, ", ", 6), at_step(finding.step));
  add_traceback(analysis, failing, finding);
  return about(failing, finding);
}

// The last step at which the ranks exchanged gradients or weights. Empty unless DDP was set up among several ranks.
std::optional<uint64_t> last_exchange(const Process& process) {
  std::vector<std::pair<const CollectiveSite*, PurposeKind>> totals;
  uint64_t model_bytes = 0;
  for (const CollectiveSite& total : process.collective_sites) {
    totals.emplace_back(&total, purpose_of(process.stacks.python(total.site.python), total.kind).kind);
    if (totals.back().second == PurposeKind::kReplicaStart)
      model_bytes = std::max(model_bytes, total.largest_count * type_size(total.type));
  }
  if (model_bytes == 0) return std::nullopt;
  uint64_t last = 0;
  for (const auto& [total, purpose] : totals) {
    const bool may_hold_weights =
        reduces(total->kind)
            ? total->largest_count > kMostMetrics
            : total->largest_count * type_size(total->type) * 16 > model_bytes && total->largest_count > kMostMetrics;
    const bool is_users_or_sharding = purpose == PurposeKind::kUnknown || purpose == PurposeKind::kShardedModule;
    if (purpose == PurposeKind::kGradients || purpose == PurposeKind::kReplicaStart ||
        (is_users_or_sharding && may_hold_weights))
      last = std::max(last, total->last_step);
  }
  return last;
}

// The latest forward pass before the last step: the line that calls the model, and whether that went through DDP.
std::optional<std::pair<Site, bool>> last_forward_pass(const Process& process) {
  const std::vector<int64_t>& steps_ns = process.steps.latest_ns;
  std::optional<std::pair<Site, bool>> found;
  std::set<uint32_t> seen;
  for (auto call = process.calls.rbegin(); call != process.calls.rend(); ++call) {
    if (steps_ns.size() < 2 || call->begin_ns < steps_ns[steps_ns.size() - 2]) break;
    if (call->begin_ns > steps_ns.back() || !seen.insert(call->site.python).second) continue;
    const std::vector<Frame> frames = process.stacks.python(call->site.python);
    const auto outermost = std::find_if(frames.rbegin(), frames.rend(),
                                        [](const Frame& frame) { return is_landmark(frame, Landmark::kModuleCall); });
    if (passes(frames, Landmark::kReplicaForward))
      return std::pair(Site{0, outermost != frames.rend() ? outermost->id : 0}, true);
    if (outermost != frames.rend()) found = {{0, outermost->id}, false};
  }
  return found;
}

std::optional<Finding> never_reduced(const Process& process) {
  const uint64_t steps = process.steps.count;
  const bool has_peers = std::ranges::any_of(process.members, [](const Member& member) { return member.size > 1; });
  const bool trains = process.steps.basis == Steps::Basis::kOptimizer;
  if (!has_peers || !trains || steps < kManySteps) return std::nullopt;
  const std::optional<uint64_t> since = last_exchange(process);
  if (!since || *since > steps) return std::nullopt;
  // A job with local steps may end without a last exchange. So report a finished job only if it ran more steps after
  // its last exchange than before it.
  const uint64_t least = process.succeeded() ? std::max(kManySteps, *since + 2) : kLongestLocalRound;
  if (steps - *since < least) return std::nullopt;

  const auto forward = last_forward_pass(process);
  const bool is_bypassed = forward && !forward->second;
  return Finding{
      .severity = process.succeeded() ? Severity::kError : Severity::kWarning,
      .confidence = proven_if(process.succeeded() && is_bypassed),
      .summary =
          fmt::format("the optimizer took {} steps{} without any reduction of the gradients, so each rank trained "
                      "a model of its own",
                      with_commas(steps - *since), *since != 0 ? " after step " + with_commas(*since) : ""),
      .evidence = {is_bypassed ? "the model is wrapped in DistributedDataParallel, but this line calls what is inside"
                               : "the model is wrapped in DistributedDataParallel, which reduces only after a forward "
                                 "pass through the wrapper and outside no_sync()"},
      .fix = forward && forward->second
                 ? "run the last forward and backward pass before each optimizer.step() outside no_sync()"
                 : "call the wrapper itself, model(x), and not model.module or another method of the inner model",
      .data = {{"parameters", std::vector<std::string>()}, {"steps", steps - *since}},
      .place = {&process, forward ? forward->first : process.steps.site},
      .step = *since};
}

Findings check(const Analysis& analysis) {
  Findings found;
  for (const Failing& failing : analysis.own_incidents()) {
    if (failing.incident.means(Meaning::kUnreducedGradients)) found.push_back(unused_parameters(analysis, failing));
  }
  // Checking one rank is enough, because a reduction involves all of them.
  for (const World& world : analysis.job.worlds) {
    std::optional<Finding> finding =
        world.by_rank.empty() ? std::nullopt : never_reduced(*world.by_rank.begin()->second);
    if (!finding) continue;
    for (const auto& [rank, process] : world.by_rank) finding->culprits.push_back({process});
    found.push_back(std::move(*finding));
  }
  return found;
}

}  // namespace

extern const Rule kRule{
    .name = "unsynchronized-gradients",
    .meaning =
        "A model is wrapped in DistributedDataParallel, but its gradients were not reduced. Either some parameters got "
        "no gradient in a step, which DDP reports a step later by their indices; or the optimizer went on stepping "
        "with "
        "no exchange of gradients or weights at all, and the job ends well with a worse model. Since Local SGD "
        "exchanges weights only now and then, an unfinished job gets a warning, and only after 2,000 such steps.",
    .example = "The loop calls model.module(batch) instead of model(batch).",
    .fix = "Call the wrapper, and pass find_unused_parameters=True if a step may leave parameters out.",
    .data = "parameters, steps",
    .depth = Depth::kMisuse,
    .check = check};

}  // namespace gputrace::rules::unsynchronized_gradients
