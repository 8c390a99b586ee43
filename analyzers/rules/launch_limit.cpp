#include "analyzers/rules/rule.hpp"
#include "tracer/values/launch_shape.hpp"

namespace gputrace::rules::launch_limit {
namespace {

struct Breach {
  Excess excess;
  std::string_view fix;
};

std::optional<Breach> breach_of_shape(const LaunchLimits& launch) {
  constexpr std::string_view kFewerThreads = "use smaller blocks, and more of them";
  for (size_t axis = 0; axis < 3; ++axis) {
    const std::string grid = fmt::format("grid.{}", "xyz"[axis]), block = fmt::format("block.{}", "xyz"[axis]);
    if (launch.grid[axis] == 0 || launch.block[axis] == 0)
      return Breach{{launch.grid[axis] == 0 ? grid : block, 0, 1},
                    "skip the launch when there is no work, and round the number of blocks up"};
    if (launch.grid[axis] > kLargestGrid[axis])
      return Breach{{grid, launch.grid[axis], kLargestGrid[axis]},
                    "put the large dimension in grid.x, or split the work over several launches"};
    if (launch.block[axis] > kLargestBlock[axis])
      return Breach{{block, launch.block[axis], kLargestBlock[axis]}, kFewerThreads};
  }
  const int64_t threads = int64_t{launch.block[0]} * launch.block[1] * launch.block[2];
  if (threads > kMostThreadsInBlock) return Breach{{"threads in a block", threads, kMostThreadsInBlock}, kFewerThreads};
  if (launch.most_threads <= 0 || threads <= launch.most_threads) return std::nullopt;
  if (launch.device_registers > 0 && threads * launch.registers > launch.device_registers)
    return Breach{{"registers in a block", threads * launch.registers, launch.device_registers},
                  "use smaller blocks, or hold the kernel to fewer registers with __launch_bounds__"};
  return Breach{{"threads in a block of this kernel", threads, launch.most_threads}, kFewerThreads};
}

std::optional<Breach> breach_of(const Call& call) {
  const LaunchLimits* launch = call.as<Call::Launch>().limits.get();
  if (launch == nullptr) return std::nullopt;
  if (auto breach = call.kind == CallKind::kLaunch ? breach_of_shape(*launch) : std::nullopt) return breach;
  const int64_t shared_bytes = int64_t{launch->dynamic_shared_bytes} + launch->static_shared_bytes;
  if (launch->device_shared_bytes > 0 && shared_bytes > launch->device_shared_bytes)
    return Breach{{"bytes of shared memory", shared_bytes, launch->device_shared_bytes},
                  "use smaller tiles or fewer stages on this GPU"};
  const bool is_beyond_share = call.kind == CallKind::kLaunch && launch->most_dynamic_shared_bytes > 0 &&
                               std::cmp_greater(launch->dynamic_shared_bytes, launch->most_dynamic_shared_bytes);
  if (!is_beyond_share) return std::nullopt;
  return Breach{
      {"bytes of dynamic shared memory", launch->dynamic_shared_bytes, launch->most_dynamic_shared_bytes},
      "raise the kernel's share first, with cudaFuncSetAttribute and cudaFuncAttributeMaxDynamicSharedMemorySize"};
}

Finding describe_excess(std::string_view kernel, const Excess& excess) {
  const bool is_axis = contains(excess.what, ".");
  const std::string needed = with_commas(excess.needed);
  return {.summary = fmt::format("{} asks for {}, but {} is {}", kernel,
                                 is_axis ? excess.what + " = " + needed : needed + ' ' + excess.what,
                                 excess.needed < excess.limit ? "the least" : "the limit", with_commas(excess.limit)),
          .data = {{"kernel", kernel}, {"what", excess.what}, {"requested", excess.needed}, {"limit", excess.limit}}};
}

Finding describe_refusal(const Analysis& analysis, const Failing& failing, const Breach& breach) {
  const auto& [process, incident] = failing;
  const Call& call = *incident.call;
  const LaunchLimits& launch = *call.as<Call::Launch>().limits;
  Finding finding = describe_excess(kernel_name(process, call.as<Call::Launch>().kernel), breach.excess);
  finding.evidence = {outcome_of(process, call)};
  if (call.kind == CallKind::kLaunch) {
    const auto& [grid, block] = std::tie(launch.grid, launch.block);
    finding.evidence.push_back(fmt::format("the grid is {} x {} x {}, and each block {} x {} x {}", grid[0], grid[1],
                                           grid[2], block[0], block[1], block[2]));
  }
  if (incident.survived) {
    finding.evidence.emplace_back(incident.was_only_printed
                                      ? "the program printed the error and went on, but that kernel never ran"
                                      : "nothing checked the launch, so the program went on without its results");
  }
  finding.place = {&process, call.site};
  // If the user's line is Python and names no grid or block, the kernel is a library's, and only its input can change.
  const std::optional<Frame> frame = analysis.locator.location(process, call.site);
  if (!frame || !frame->is_python || mentions(analysis.locator.source_line(process, *frame), {"grid", "block"}))
    finding.fix = breach.fix;
  else if (breach.excess.needed == 0)
    finding.fix = "skip this call when its input is empty";
  else if (breach.excess.what.starts_with("grid"))
    finding.fix = "give this call a smaller input: split the batch, as with torch.split, and join the results";
  else
    finding.fix = "choose smaller sizes or another implementation for this call; its kernel does not fit this GPU";
  return about(failing, finding, call.work_device);
}

Findings check(const Analysis& analysis) {
  Findings found;
  for (const Failing& failing : analysis.own_incidents()) {
    const Incident& incident = failing.incident;
    if (const auto breach = incident.call != nullptr ? breach_of(*incident.call) : std::nullopt) {
      found.push_back(describe_refusal(analysis, failing, *breach));
    } else if (incident.exception != nullptr && incident.exception->excess) {
      Excess excess = *incident.exception->excess;
      if (mentions(excess.what, {"memory"})) excess.what = "bytes of " + excess.what;
      Finding finding = describe_excess("the Triton kernel", excess);
      finding.fix = "lower its block sizes, num_stages or num_warps for this GPU";
      found.push_back(about(failing, finding));
    }
  }
  return found;
}

}  // namespace

extern const Rule kRule{
    .name = "launch-limit",
    .meaning =
        "A launch asks for a grid, a block, shared memory or registers beyond what the GPU or the kernel allows, so "
        "the "
        "kernel does not run. It is also reported if the program never checks the launch, or only prints the error of "
        "a kernel that never runs. A launch that is tried, refused and replaced is not.",
    .example = "kernel<<<dim3(1, 1, batch), 32>>>() with a batch of 70,000; grid.z may be at most 65,535.",
    .fix = "Keep the launch within the limit that the finding gives.",
    .data = "kernel, what, requested, limit",
    .depth = Depth::kMisuse,
    .needs_history = false,
    .check = check};

}  // namespace gputrace::rules::launch_limit
