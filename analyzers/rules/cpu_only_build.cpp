#include "analyzers/describe/cpu_builds.hpp"
#include "analyzers/knowledge/installed_code.hpp"
#include "analyzers/rules/rule.hpp"

namespace gputrace::rules::cpu_only_build {
namespace {

// The framework's own folder, from the frames that raised the exception.
std::string folder_of(const Analysis& analysis, const Failing& failing, std::string_view marker) {
  for (const Frame& frame : analysis.locator.stack(failing.process, failing.incident.site(), true)) {
    if (const size_t at = frame.file.rfind(marker); at != std::string::npos && is_installed(frame.file))
      return frame.file.substr(0, at + marker.size() - 1);
  }
  return "";
}

Findings check(const Analysis& analysis) {
  Findings found;
  for (const Failing& failing : analysis.own_incidents()) {
    const std::string_view message = failing.incident.message();
    const bool is_pytorch = failing.incident.means(Meaning::kPyTorchWithoutCuda);
    if (!is_pytorch && !failing.incident.means(Meaning::kJaxWithoutCuda)) continue;
    Finding finding = cpu_only_finding({is_pytorch ? Framework::kPyTorch : Framework::kJax,
                                        folder_of(analysis, failing, is_pytorch ? "/torch/" : "/jax/")});
    finding.confidence = proven_if(is_pytorch);
    finding.evidence.push_back(fmt::format("the job asked for a GPU, and got: {}", first_line(message)));
    found.push_back(about(failing, finding));
  }
  return found;
}

}  // namespace

extern const Rule kRule{
    .name = "cpu-only-build",
    .meaning =
        "The installed PyTorch, JAX or TensorFlow has no CUDA support at all, so no driver or setting can give it a "
        "GPU. It is an error when a job fails on asking for one, and when `gputrace check` finds no other GPU "
        "framework. A "
        "job that runs on the CPU gets a note from `gputrace run`, and only on a machine with a GPU.",
    .example = "torch 2.10.0+cpu: torch.cuda.is_available() is False, and .cuda() raises an AssertionError.",
    .fix = "Install the framework's CUDA build, and confirm it with `gputrace check`.",
    .data = "framework, folder",
    .depth = Depth::kSetUp,
    .check = check};

}  // namespace gputrace::rules::cpu_only_build
