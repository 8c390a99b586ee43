#include "analyzers/check/assessment.hpp"

#include <algorithm>

#include "analyzers/describe/calls.hpp"
#include "analyzers/describe/missing_code.hpp"
#include "analyzers/describe/words.hpp"
#include "analyzers/knowledge/toolkits.hpp"
#include "tracer/format/hash.hpp"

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
  return all_binaries(package,
                      [](const Binary& one) { return is_vendor_library(one.path) || is_optional_library(one); });
}

bool is_pytorch(const Binary& binary) { return is_pytorch_library(binary.path); }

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

std::vector<Code> codes_of(const Fit& fit) {
  std::vector<Code> codes;
  for (const DeviceModule* module : fit.modules) {
    for (const Code& code : module->codes) {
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

Finding lacks_code(const Case& one) {
  const MissingCode missing{one.fit.binary->path, one.package.name, !one.package.version.empty(), codes_of(one.fit),
                            one.gpu.sm};
  const bool partly = one.fit.support == Support::kPartly;
  return {.summary =
              fmt::format("{}{} has no code for {}{}", partly ? "part of " : "", one.package.label(), one.gpu.label(),
                          partly ? ", so a job that uses that part will probably fail" : missing.reason()),
          .evidence = {what_it_holds(one.fit)},
          .fix = missing.remedy(),
          .data = missing.facts(),
          .rule = "no-kernel-image"};
}

// The table of releases starts too late to tell for GPUs before sm_80.
bool is_older_than(const TargetDriver& driver, const TargetGpu& gpu) {
  return gpu.sm >= 80 && driver.cuda_version < first_toolkit_for(gpu.sm);
}

// Suggests another build only if the driver supports the GPUs. Otherwise only a driver update helps.
std::string update_driver_or(std::string_view other_build, int branch, const Targets& targets) {
  bool knows_gpus = true;
  for (const TargetGpu& gpu : targets.gpus) {
    if (!is_older_than(*targets.driver, gpu)) continue;
    knows_gpus = false;
    if (branch != 0) branch = std::max(branch, branch_for(&Toolkit::version, first_toolkit_for(gpu.sm)));
  }
  return knows_gpus ? fmt::format("{}, or {}", update_driver(branch), other_build) : update_driver(branch);
}

Finding needs_newer_compiler(const Case& one, const TargetDriver& driver) {
  const std::string version = fmt::format("{}.{}", one.fit.ptx_version / 10, one.fit.ptx_version % 10);
  return {
      .summary = fmt::format("{}{} has only PTX {} for {}, which {} cannot compile",
                             one.fit.support == Support::kPartly ? "part of " : "", one.package.label(), version,
                             one.gpu.label(), driver_label(driver)),
      .evidence = {what_it_holds(one.fit)},
      .fix = update_driver_or(fmt::format("use a build with machine code for the GPU ({})", rebuild_flag(one.gpu.sm)),
                              branch_for(&Toolkit::ptx_version, one.fit.ptx_version), {{one.gpu}, driver}),
      .data = {{"ptx_version", version}, {"driver_cuda_version", cuda_version(driver.cuda_version)}},
      .rule = "ptx-too-new"};
}

// This is one finding for all the GPUs, so its remedy must suit them all.
Finding needs_newer_driver(const Case& one, const Targets& targets) {
  const TargetDriver& driver = *targets.driver;
  const int version = 1000 * one.fit.binary->cuda_major;
  return {
      .summary = fmt::format("{} is built for CUDA {}, which is too new for {}", one.package.label(), version / 1000,
                             driver_label(driver)),
      .fix = update_driver_or(fmt::format("install a build for CUDA {}", cuda_version(driver.cuda_version)),
                              branch_for(&Toolkit::version, version), targets),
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
                    : one.fit.obstacle == Obstacle::kDriverTooOld ? needs_newer_driver(one, targets)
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

Finding gpu_needs_newer_driver(const TargetGpu& gpu, const TargetDriver& driver, const std::vector<Package>& packages) {
  const int for_gpu = branch_for(&Toolkit::version, first_toolkit_for(gpu.sm));
  const int for_packages = driver_needed(packages, {gpu});
  return {.category = Category::kConfig,
          .summary = fmt::format("{} is older than {}", driver_label(driver), gpu.label()),
          .fix = for_packages > for_gpu
                     ? fmt::format("{}; the GPU alone would need {} or later", update_driver(for_packages), for_gpu)
                     : update_driver(for_gpu),
          .data = {{"gpu", gpu.architecture()}, {"driver_cuda_version", cuda_version(driver.cuda_version)}},
          .rule = "driver-too-old"};
}

// The fingerprint depends on the rule, the package and the GPU, but not on where the package is installed.
std::string fingerprint_of(const Finding& finding) {
  const auto text_of = [&](std::string_view name) {
    const auto fact = std::ranges::find(finding.data, name, &Fact::name);
    return fact != finding.data.end() ? std::get<std::string>(fact->value) : "";
  };
  return fmt::format("{:016x}", hash_text(text_of("package") + '|' + text_of("gpu"), hash_text(finding.rule)));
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
    if (targets.driver && is_older_than(*targets.driver, gpu))
      all.push_back(gpu_needs_newer_driver(gpu, *targets.driver, packages));
    assess_gpu(packages, gpu, targets, all);
  }
  // An old driver is the same finding for every GPU.
  std::vector<Finding> findings;
  for (Finding& finding : all) {
    const auto is_same = [&](const Finding& other) {
      return other.summary == finding.summary && other.evidence == finding.evidence;
    };
    finding.fingerprint = fingerprint_of(finding);
    if (std::none_of(findings.begin(), findings.end(), is_same)) findings.push_back(std::move(finding));
  }
  std::stable_sort(findings.begin(), findings.end(),
                   [](const Finding& a, const Finding& b) { return a.severity < b.severity; });
  return findings;
}

}  // namespace gputrace
