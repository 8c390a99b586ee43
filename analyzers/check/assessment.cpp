#include "analyzers/check/assessment.hpp"

#include <algorithm>

#include "analyzers/describe/calls.hpp"
#include "analyzers/describe/toolkits.hpp"
#include "analyzers/describe/words.hpp"

namespace gputrace {
namespace {

struct Case {
  const Package& package;
  const TargetGpu& gpu;
  Fit fit;
};

bool all_binaries(const Package& package, bool (*test)(const Binary&)) {
  return std::all_of(package.binaries.begin(), package.binaries.end(), test);
}

// Installed because another package needs it.
bool is_dependency(const Package& package) {
  return all_binaries(package, [](const Binary& one) { return is_vendor_library(one) || is_optional_library(one); });
}

bool is_pytorch(const Binary& binary) { return base_name(binary.path).starts_with("libtorch_cuda"); }

bool is_gpu_framework(const Package& package) {
  return package.name.starts_with("jax") || package.name == "tensorflow" ||
         std::any_of(package.binaries.begin(), package.binaries.end(), is_pytorch);
}

int branch_for(int Toolkit::*field, int value) {
  const auto toolkit = first_toolkit_with(field, value);
  return toolkit ? toolkit->driver_branch : 0;
}

std::string update_driver(int branch) {
  return branch != 0 ? fmt::format("update the driver to {} or later", branch) : "update the driver";
}

std::vector<wire::Code> codes_of(const Fit& fit) {
  std::vector<wire::Code> codes;
  for (const DeviceModule* module : fit.modules) {
    for (const wire::Code& code : module->codes) {
      if (std::find(codes.begin(), codes.end(), code) == codes.end()) codes.push_back(code);
    }
  }
  return codes;
}

std::string what_it_holds(const Fit& fit) {
  const size_t total = modules_with_kernels(*fit.binary);
  const std::string codes = code_list(codes_of(fit));
  if (fit.modules.size() == total) return fmt::format("{} holds {}", fit.binary->path, codes);
  return fmt::format("{} of the {} modules in {} {} only {}", fit.modules.size(), total, fit.binary->path,
                     fit.modules.size() == 1 ? "holds" : "hold", codes);
}

std::string rebuild_flag(int sm) { return fmt::format("-gencode arch=compute_{0},code=sm_{0}", sm); }

std::string remedy(const Case& one, std::string_view age) {
  const int sm = one.gpu.sm;
  const std::string toolkit = last_major_for(sm) != 0
                                  ? fmt::format("CUDA {} or older", last_major_for(sm))
                                  : fmt::format("CUDA {} or newer", cuda_version(first_toolkit_for(sm)));
  const std::string list = fmt::format("TORCH_CUDA_ARCH_LIST=\"{}.{}\"", sm / 10, sm % 10);
  if (is_pytorch(*one.fit.binary)) {
    // PyTorch dropped these GPUs before NVIDIA did.
    const std::string build = last_major_for(sm) == 12 ? "CUDA 12.6 or older" : toolkit;
    return fmt::format("install {} PyTorch build that includes sm_{} ({}), or build PyTorch from source with {}", age,
                       sm, build, list);
  }
  if (is_vendor_library(*one.fit.binary))
    return fmt::format("install {} release of {} ({})", age, one.package.name, toolkit);
  const std::string rebuild =
      fmt::format("with {} ({}); for a PyTorch extension, set {}", rebuild_flag(sm), toolkit, list);
  return one.package.version.empty()
             ? fmt::format("rebuild {} {}", one.package.name, rebuild)
             : fmt::format("install {} build of {}, or build it from source {}", age, one.package.name, rebuild);
}

Finding lacks_code(const Case& one) {
  const std::vector<wire::Code> codes = codes_of(one.fit);
  const bool too_old = std::all_of(codes.begin(), codes.end(), [&](const auto& code) { return code.sm > one.gpu.sm; });
  const bool too_new = std::all_of(codes.begin(), codes.end(), [&](const auto& code) { return code.sm < one.gpu.sm; });
  std::vector<std::string> held;
  held.reserve(codes.size());
  for (const wire::Code& code : codes) held.push_back(code_list({code}));
  const bool partly = one.fit.support == Support::kPartly;
  return {.summary =
              fmt::format("{}{} has no code for {}{}", partly ? "part of " : "", one.package.label(), one.gpu.label(),
                          partly    ? ", so a job that uses that part will probably fail"
                          : too_old ? ": the GPU is too old for this build"
                          : too_new ? ": the GPU is too new for this build"
                                    : ""),
          .evidence = {what_it_holds(one.fit)},
          .fix = remedy(one, too_old   ? "an older"
                             : too_new ? "a newer"
                                       : "another"),
          .data = {{"architectures", held},
                   {"direction", too_old   ? Fact::Value("older")
                                 : too_new ? Fact::Value("newer")
                                           : Fact::Value()}},
          .rule = "no-kernel-image"};
}

Finding needs_newer_compiler(const Case& one, const TargetDriver& driver) {
  const std::string version = fmt::format("{}.{}", one.fit.ptx_version / 10, one.fit.ptx_version % 10);
  return {.summary = fmt::format("{}{} has only PTX {} for {}, which {} cannot compile",
                                 one.fit.support == Support::kPartly ? "part of " : "", one.package.label(), version,
                                 one.gpu.label(), driver_label(driver)),
          .evidence = {what_it_holds(one.fit)},
          .fix = fmt::format("{}, or use a build with machine code for the GPU ({})",
                             update_driver(branch_for(&Toolkit::ptx_version, one.fit.ptx_version)),
                             rebuild_flag(one.gpu.sm)),
          .data = {{"ptx_version", version}, {"driver_cuda_version", cuda_version(driver.cuda_version)}},
          .rule = "ptx-too-new"};
}

Finding needs_newer_driver(const Case& one, const TargetDriver& driver) {
  const int version = 1000 * one.fit.binary->cuda_major;
  return {
      .summary = fmt::format("{} is built for CUDA {}, which is too new for {}", one.package.label(), version / 1000,
                             driver_label(driver)),
      .fix = fmt::format("{}, or install a build for CUDA {}", update_driver(branch_for(&Toolkit::version, version)),
                         cuda_version(driver.cuda_version)),
      .data = {{"driver_cuda_version", cuda_version(driver.cuda_version)}, {"runtime_version", cuda_version(version)}},
      .rule = "driver-too-old"};
}

Finding compiles_at_start(const Case& one) {
  return {.summary = fmt::format("{} lacks machine code for {}, so the driver compiles its PTX at the first start",
                                 one.package.label(), one.gpu.label()),
          .evidence = {what_it_holds(one.fit)},
          .fix = fmt::format("build with {} for a faster start", rebuild_flag(one.gpu.sm)),
          .rule = "jit-fallback"};
}

Finding finding_of(const Case& one, const Targets& targets) {
  Finding finding = one.fit.obstacle == Obstacle::kNoCode         ? lacks_code(one)
                    : one.fit.obstacle == Obstacle::kPtxTooNew    ? needs_newer_compiler(one, *targets.driver)
                    : one.fit.obstacle == Obstacle::kDriverTooOld ? needs_newer_driver(one, *targets.driver)
                                                                  : compiles_at_start(one);
  finding.category = Category::kConfig;
  finding.severity = one.fit.support == Support::kNone     ? Severity::kError
                     : one.fit.support == Support::kPartly ? Severity::kWarning
                                                           : Severity::kNote;
  if (finding.severity == Severity::kWarning) finding.confidence = Confidence::kProbable;
  finding.data.insert(
      finding.data.begin(),
      {{"package", one.package.name}, {"library", one.fit.binary->path}, {"gpu", one.gpu.architecture()}});
  return finding;
}

// One note for the optional libraries that do not run, in an installation that otherwise does.
void note_optional_libraries(const std::vector<Package>& packages, const TargetGpu& gpu, const Targets& targets,
                             std::vector<Finding>& findings) {
  std::vector<std::string> names;
  for (const Package& package : packages) {
    for (const Binary& binary : package.binaries) {
      if (is_optional_library(binary) && fit_of(binary, gpu.sm, targets.driver).support == Support::kNone)
        names.emplace_back(base_name(binary.path));
    }
  }
  if (names.empty()) return;
  findings.push_back({.severity = Severity::kNote,
                      .category = Category::kConfig,
                      .summary = fmt::format("{} cannot run on {}; most jobs never use {}", join(names), gpu.label(),
                                             names.size() == 1 ? "it" : "them"),
                      .fix = "nothing, unless a job fails in one of these",
                      .data = {{"libraries", names}, {"gpu", gpu.architecture()}},
                      .rule = "no-kernel-image"});
}

// A framework's dependencies fail along with it and are replaced along with it, so they get no finding of their own.
void assess_gpu(const std::vector<Package>& packages, const TargetGpu& gpu, const Targets& targets,
                std::vector<Finding>& findings) {
  const bool has_dependent = !std::all_of(packages.begin(), packages.end(), is_dependency);
  const size_t first = findings.size();
  std::vector<Case> dependencies;
  for (const Package& package : packages) {
    const Case one{package, gpu, fit_of(package, gpu.sm, targets.driver)};
    if (one.fit.support == Support::kNative) continue;
    if (!has_dependent || !is_dependency(package))
      findings.push_back(finding_of(one, targets));
    else if (!all_binaries(package, is_optional_library))
      dependencies.push_back(one);
  }
  const size_t own = findings.size();
  size_t error = first;
  while (error < own && findings[error].severity != Severity::kError) ++error;
  std::vector<std::string> likewise;
  for (const Case& one : dependencies) {
    if (error < own) {
      if (one.fit.support != Support::kJit) likewise.push_back(one.package.name);
      continue;
    }
    Finding& finding = findings.emplace_back(finding_of(one, targets));
    if (finding.severity != Severity::kError) continue;
    finding.severity = Severity::kWarning;
    finding.evidence.emplace_back("that matters only if a job uses it; it may be left over from an earlier install");
  }
  if (!likewise.empty()) findings[error].evidence.push_back(fmt::format("likewise {}", join(likewise)));
  if (error == own && has_dependent) note_optional_libraries(packages, gpu, targets, findings);
}

std::optional<Finding> gpu_needs_newer_driver(const TargetGpu& gpu, const std::optional<TargetDriver>& driver) {
  const int needed = first_toolkit_for(gpu.sm);
  if (!driver || gpu.sm < 80 || driver->cuda_version >= needed) return std::nullopt;
  return Finding{.category = Category::kConfig,
                 .summary = fmt::format("{} is older than {}", driver_label(*driver), gpu.label()),
                 .fix = update_driver(branch_for(&Toolkit::version, needed)),
                 .data = {{"gpu", gpu.architecture()}, {"driver_cuda_version", cuda_version(driver->cuda_version)}},
                 .rule = "driver-too-old"};
}

}  // namespace

std::string driver_label(const TargetDriver& driver) {
  return driver.release.empty() ? fmt::format("a driver for CUDA {}", cuda_version(driver.cuda_version))
                                : fmt::format("driver {} (CUDA {})", driver.release, cuda_version(driver.cuda_version));
}

int driver_needed(const std::vector<Package>& packages, const std::vector<TargetGpu>& gpus) {
  int branch = 0;
  for (const TargetGpu& gpu : gpus) {
    for (const Package& package : packages) {
      const Fit fit = fit_of(package, gpu.sm, std::nullopt);
      if (fit.support == Support::kNone || (fit.binary->cuda_major == 0 && fit.ptx_version == 0)) continue;
      branch = std::max({branch, branch_for(&Toolkit::version, first_toolkit_for(gpu.sm)),
                         branch_for(&Toolkit::version, 1000 * fit.binary->cuda_major),
                         branch_for(&Toolkit::ptx_version, fit.ptx_version)});
    }
  }
  return branch;
}

std::vector<Finding> assess(const std::vector<Package>& packages, const std::vector<CpuOnlyBuild>& cpu_only,
                            const Targets& targets) {
  std::vector<Finding> all;
  for (const CpuOnlyBuild& build : cpu_only) {
    all.push_back(cpu_only_finding(build));
    // A second framework often comes in as somebody's dependency.
    if (std::any_of(packages.begin(), packages.end(), is_gpu_framework))
      all.back().severity = build.framework == Framework::kPyTorch ? Severity::kWarning : Severity::kNote;
  }
  for (const TargetGpu& gpu : targets.gpus) {
    if (auto finding = gpu_needs_newer_driver(gpu, targets.driver)) all.push_back(*finding);
    assess_gpu(packages, gpu, targets, all);
  }
  // An old driver is the same finding for every GPU.
  std::vector<Finding> findings;
  for (Finding& finding : all) {
    const auto is_same = [&](const Finding& other) {
      return other.summary == finding.summary && other.evidence == finding.evidence;
    };
    if (std::none_of(findings.begin(), findings.end(), is_same)) findings.push_back(std::move(finding));
  }
  std::stable_sort(findings.begin(), findings.end(),
                   [](const Finding& a, const Finding& b) { return a.severity < b.severity; });
  return findings;
}

}  // namespace gputrace
