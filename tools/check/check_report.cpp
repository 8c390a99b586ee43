#include "tools/check/check_report.hpp"

#include <algorithm>

#include "tools/report/json.hpp"
#include "tools/report/report.hpp"
#include "tools/report/terminal.hpp"
#include "tracer/format/hash.hpp"

namespace gputrace {
namespace {

constexpr const char* kSupportWords[] = {"native", "JIT only", "partly", "none"};
constexpr const char* kSupportValues[] = {"native", "jit", "partly", "none"};

template <class Code>
size_t support_of(const Code& code, const TargetGpu& gpu, const Targets& targets) {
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

std::string table(const CheckReport& report) {
  if (report.found.packages.empty() || report.targets.gpus.empty()) return "";
  std::vector<std::vector<std::string>> rows{{"package", "needs"}};
  for (const TargetGpu& gpu : report.targets.gpus) rows[0].push_back(gpu.label());
  for (const Package& package : report.found.packages) {
    const int major = cuda_major_of(package);
    rows.push_back({package.label(), major != 0 ? fmt::format("CUDA {}", major) : "?"});
    for (const TargetGpu& gpu : report.targets.gpus)
      rows.back().emplace_back(kSupportWords[support_of(package, gpu, report.targets)]);
  }
  return table_text(rows, "  ") + '\n';
}

std::string title(const Finding& finding, bool colour) {
  constexpr Ink kInks[] = {Ink::kRed, Ink::kYellow, Ink::kCyan};
  return fmt::format("{}: {}\n",
                     painted(fmt::format("{}[{}]", severity_name(finding.severity), finding.rule),
                             kInks[static_cast<int>(finding.severity)], colour),
                     painted(printable(finding.summary), Ink::kBold, colour && finding.severity != Severity::kNote));
}

std::string totals(const CheckReport& report) {
  if (report.has_problems())
    return fmt::format("{}, {}", counted(report.count(Severity::kError), "error"),
                       counted(report.count(Severity::kWarning), "warning"));
  if (report.is_inconclusive()) return "inconclusive: see the gap above";
  const int branch = report.targets.driver ? 0 : driver_needed(report.found.packages, report.targets.gpus);
  return fmt::format("no problems found in {}{}", counted(report.found.packages.size(), "package"),
                     branch != 0 ? fmt::format(", given driver {} or later", branch) : "");
}

const Finding* first_problem(const CheckReport& report) {
  if (!report.has_problems()) return nullptr;
  return &*std::find_if(report.findings.begin(), report.findings.end(),
                        [](const Finding& finding) { return !finding.suppressed; });
}

template <class Code>
Json support_json(const Code& code, const Targets& targets) {
  Json support = Json::object();
  for (const TargetGpu& gpu : targets.gpus)
    support[gpu.architecture()] = kSupportValues[support_of(code, gpu, targets)];
  return support;
}

Json binary_json(const Binary& binary, const Targets& targets) {
  std::map<std::string, int> modules_with;
  for (const DeviceModule& module : binary.modules) {
    for (const wire::Code& code : module.codes) {
      ++modules_with[fmt::format("{}_{}{}",
                                 code.kind == wire::CodeKind::kCubin ? "sm"
                                 : code.kind == wire::CodeKind::kPtx ? "compute"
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

// With the fields of a report's finding, so that one reader serves both.
Json finding_json(const Finding& finding) {
  const Json data = to_json(finding.data);
  const std::string key = fmt::format("{}|{}", data.value("package", ""), data.value("gpu", ""));
  return {{"rule", finding.rule},
          {"severity", severity_name(finding.severity)},
          {"confidence", finding.confidence == Confidence::kProven ? "proven" : "probable"},
          {"category", "config"},
          {"summary", finding.summary},
          {"evidence", finding.evidence},
          {"fix", finding.fix},
          {"data", data},
          {"fingerprint", fmt::format("{:016x}", hash_text(key, hash_text(finding.rule)))},
          {"suppressed", finding.suppressed},
          {"culprit_ranks", Json::array()},
          {"culprits", Json::array()},
          {"location", Json()},
          {"stack", Json::array()}};
}

}  // namespace

size_t CheckReport::count(Severity severity) const {
  return std::count_if(findings.begin(), findings.end(),
                       [&](const Finding& finding) { return finding.severity == severity && !finding.suppressed; });
}

std::string check_text(const CheckReport& report, bool colour) {
  std::string text = heading(report) + "\n\n" + table(report);
  for (const Finding& finding : report.findings) {
    if (finding.suppressed) continue;
    text += title(finding, colour);
    if (finding.severity == Severity::kNote) continue;
    for (const std::string& line : finding.evidence) text += fmt::format("  {}\n", printable(line));
    text += fmt::format("\n  {} {}\n\n", painted("fix:", Ink::kGreen, colour), printable(finding.fix));
  }
  for (const Gap& gap : report.gaps)
    text +=
        fmt::format("{}: {}\n", painted(fmt::format("gap[{}]", gap.kind), Ink::kBlue, colour), printable(gap.message));
  const Finding* first = first_problem(report);
  return text + totals(report) +
         (first != nullptr ? fmt::format("; `gputrace explain {}` says more\n", first->rule) : "\n");
}

std::string check_brief(const CheckReport& report) {
  std::string text = heading(report) + '\n';
  if (const Finding* first = first_problem(report)) {
    text += title(*first, false);
    if (!first->evidence.empty()) text += printable(first->evidence.front()) + '\n';
    text += fmt::format("fix: {}\n", printable(first->fix));
  } else if (!report.gaps.empty()) {
    text += fmt::format("gap: {}\n", printable(report.gaps.front().message));
  }
  return text + totals(report) + '\n';
}

std::string check_json(const CheckReport& report) {
  Json gpus = Json::array(), packages = Json::array(), findings = Json::array(), gaps = Json::array(), driver;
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
  for (const Finding& finding : report.findings) findings.push_back(finding_json(finding));
  for (const Gap& gap : report.gaps)
    gaps.push_back({{"kind", gap.kind}, {"ranks", gap.ranks}, {"message", gap.message}});
  const int branch = driver_needed(report.found.packages, report.targets.gpus);
  return json_text({{"schema", 1},
                    {"tool_version", GPUTRACE_VERSION},
                    {"verdict", report.has_problems()      ? "findings"
                                : report.is_inconclusive() ? "inconclusive"
                                                           : "clean"},
                    {"paths", report.paths},
                    {"gpus", gpus},
                    {"driver", driver},
                    {"driver_needed", branch != 0 ? Json(branch) : Json()},
                    {"packages", packages},
                    {"findings", findings},
                    {"gaps", gaps}},
                   1);
}

}  // namespace gputrace
