#include "analyzers/describe/cpu_builds.hpp"

#include <fmt/core.h>

namespace gputrace {

Finding cpu_only_finding(const CpuOnlyBuild& build) {
  struct Words {
    std::string_view name;
    std::string_view fix;
  };
  constexpr Words kFrameworks[] = {
      {"PyTorch",
       "replace it with a CUDA build: `pip uninstall torch`, then the command that pytorch.org/get-started gives; from "
       "conda-forge, install pytorch-gpu"},
      {"JAX", "add its CUDA plugin: `pip install \"jax[cuda12]\"`, or \"jax[cuda13]\" on driver 580 or later"},
      {"TensorFlow",
       "replace it with a CUDA build: `pip uninstall tensorflow-cpu`, then `pip install \"tensorflow[and-cuda]\"`"}};
  const Words& words = kFrameworks[static_cast<int>(build.framework)];
  Finding finding{
      .category = Category::kConfig,
      .summary = fmt::format(
          "the installed {} is {}: it has no CUDA support, whatever the GPU and driver", words.name,
          build.other_vendor.empty() ? "a CPU-only build" : fmt::format("built for {} GPUs", build.other_vendor)),
      .fix = std::string(words.fix),
      .data = {{"framework", words.name}, {"folder", build.folder.empty() ? Fact::Value() : build.folder}},
      .rule = "cpu-only-build"};
  if (!build.folder.empty()) finding.evidence.push_back(fmt::format("it is in {}", build.folder));
  return finding;
}

}  // namespace gputrace
