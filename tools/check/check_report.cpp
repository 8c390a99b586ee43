#include "tools/check/check_report.hpp"

#include <algorithm>

#include "tools/report/json.hpp"
#include "tools/report/terminal.hpp"
#include "tools/report/text.hpp"

namespace gputrace {
namespace {

constexpr const char* kSupportWords[] = {"native", "JIT only", "partly", "none"};
constexpr const char* kSupportValues[] = {"native", "jit", "partly", "none"};

template <class Built>
size_t support_of(const Built& code, const TargetGpu& gpu, const Targets& targets) {
  return static_cast<size_t>(fit_of(code, gpu.sm, targets.driver).support);
}

int cuda_major_of(const Package& package) {
  int major = 0;
  for (const Binary& binary : package.binaries) major = std::max(major, binary.cuda_major);
  return major;
}

std::string heading(const CheckReport& report) {
  std::vector<std::string> gpus;
  for (const TargetGpu& gpu : report.targets.gpus) gpus.push_back(gpu.label());
  return printable(fmt::format("check of {} for {}{}", report.subject, gpus.empty() ? "any GPU" : join(gpus),
                               report.targets.driver ? ", with " + driver_label(*report.targets.driver) : ""));
}

// If only the driver is too old, say so: "none" would send the user looking for another build of the package.
const char* cell_of(const Fit& fit) {
  const bool lacks_only_driver = fit.support == Support::kNone && fit.obstacle != Obstacle::kNoCode;
  return lacks_only_driver ? "driver too old" : kSupportWords[static_cast<size_t>(fit.support)];
}

std::string table(const CheckReport& report) {
  if (report.found.packages.empty() || report.targets.gpus.empty()) return "";
  std::vector<std::vector<std::string>> rows{{"package", "needs"}};
  for (const TargetGpu& gpu : report.targets.gpus) rows[0].push_back(gpu.label());
  for (const Package& package : report.found.packages) {
    const int major = cuda_major_of(package);
    rows.push_back({package.label(), major != 0 ? fmt::format("CUDA {}", major) : "?"});
    for (const TargetGpu& gpu : report.targets.gpus)
      rows.back().emplace_back(cell_of(fit_of(package, gpu.sm, report.targets.driver)));
  }
  return table_text(rows, "  ") + '\n';
}

std::string totals(const CheckReport& report) {
  if (report.has_problems()) return problem_counts(report);
  if (report.is_inconclusive()) return "inconclusive: see the gap above";
  const int branch = report.targets.driver ? 0 : driver_needed(report.found.packages, report.targets.gpus);
  return fmt::format("no problems found in {}{}", counted(report.found.packages.size(), "package"),
                     branch != 0 ? fmt::format(", given driver {} or later", branch) : "");
}

template <class Built>
Json support_json(const Built& code, const Targets& targets) {
  Json support = Json::object();
  for (const TargetGpu& gpu : targets.gpus)
    support[gpu.architecture()] = kSupportValues[support_of(code, gpu, targets)];
  return support;
}

Json binary_json(const Binary& binary, const Targets& targets) {
  std::map<std::string, int> modules_with;
  for (const DeviceModule& module : binary.modules) {
    for (const Code& code : module.codes) {
      ++modules_with[fmt::format("{}_{}{}",
                                 code.kind == CodeKind::kCubin ? "sm"
                                 : code.kind == CodeKind::kPtx ? "compute"
                                                               : "lto",
                                 code.sm, std::string_view(&code.suffix, code.suffix != '\0' ? 1 : 0))];
    }
  }
  return {{"path", binary.path},
          {"modules", binary.modules.size()},
          {"architectures", modules_with},
          {"support", support_json(binary, targets)}};
}

Json package_json(const Package& package, const Targets& targets) {
  Json libraries = Json::array();
  for (const Binary& binary : package.binaries) libraries.push_back(binary_json(binary, targets));
  const int major = cuda_major_of(package);
  return {{"name", package.name},
          {"version", package.version.empty() ? Json() : Json(package.version)},
          {"cuda_major", major != 0 ? Json(major) : Json()},
          {"support", support_json(package, targets)},
          {"libraries", libraries}};
}

}  // namespace

std::string check_text(const CheckReport& report, bool colour) {
  return heading(report) + "\n\n" + table(report) + findings_text(report, {colour}) +
         closing_text(report, totals(report), colour);
}

std::string check_brief(const CheckReport& report) {
  return fmt::format("{}\n{}{}\n", heading(report), brief_text(report, nullptr), totals(report));
}

std::string check_json(const CheckReport& report) {
  Json gpus = Json::array(), packages = Json::array(), driver;
  for (const TargetGpu& gpu : report.targets.gpus) {
    gpus.push_back({{"name", gpu.name.empty() ? Json() : Json(gpu.name)},
                    {"architecture", gpu.architecture()},
                    {"compute_capability", fmt::format("{}.{}", gpu.sm / 10, gpu.sm % 10)}});
  }
  if (const auto& given = report.targets.driver) {
    driver = {{"release", given->release.empty() ? Json() : Json(given->release)},
              {"cuda_version", cuda_version(given->cuda_version)}};
  }
  for (const Package& package : report.found.packages) packages.push_back(package_json(package, report.targets));
  const int branch = driver_needed(report.found.packages, report.targets.gpus);
  const Json subject{{"paths", report.paths},
                     {"gpus", gpus},
                     {"driver", driver},
                     {"driver_needed", branch != 0 ? Json(branch) : Json()},
                     {"packages", packages}};
  return json_text(document_json(report, subject), 1);
}

}  // namespace gputrace
