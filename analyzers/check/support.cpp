#include "analyzers/check/support.hpp"

#include <algorithm>

#include "analyzers/describe/missing_code.hpp"
#include "analyzers/knowledge/toolkits.hpp"
#include "analyzers/model/devices.hpp"
#include "tracer/format/text.hpp"

namespace gputrace {
namespace {

using Modules = std::vector<const DeviceModule*>;

// Up to one in this many of a library's modules may be meant only for other GPUs.
constexpr size_t kFew = 50;

bool is_named(const Binary& binary, std::initializer_list<std::string_view> prefixes) {
  return std::any_of(prefixes.begin(), prefixes.end(),
                     [&](std::string_view prefix) { return base_name(binary.path).starts_with(prefix); });
}

// Whether the module is built only for targets such as sm_90a. nvcc adds plain PTX to those by itself, so PTX is
// ignored.
bool is_specific(const DeviceModule* module) {
  const auto suffixed = [](const Code& code) { return code.suffix != '\0'; };
  const auto general = [](const Code& code) { return code.suffix == '\0' && code.kind == CodeKind::kCubin; };
  return std::any_of(module->codes.begin(), module->codes.end(), suffixed) &&
         std::none_of(module->codes.begin(), module->codes.end(), general);
}

bool is_specific_library(const Binary& binary) {
  return std::all_of(binary.modules.begin(), binary.modules.end(),
                     [](const DeviceModule& module) { return !module.has_kernels || is_specific(&module); });
}

bool can_compile(const std::optional<TargetDriver>& driver, int ptx_version) {
  if (!driver) return true;
  const auto needed = first_toolkit_with(&Toolkit::ptx_version, ptx_version);
  return needed ? needed->version <= driver->cuda_version : std::end(kToolkits)[-1].version < driver->cuda_version;
}

// Leaves out modules that the library keeps for other GPUs, and so never loads on this one.
void drop_special_purpose(Modules& modules, size_t total) {
  if (2 * modules.size() <= total) std::erase_if(modules, is_specific);
  if (kFew * modules.size() <= total) modules.clear();
}

}  // namespace

bool is_optional_library(const Binary& binary) {
  return is_named(binary, {"libtorch_cuda_linalg", "libtorch_nvshmem", "libcusparseLt", "libnvshmem", "libcufile"});
}

size_t modules_with_kernels(const Binary& binary) {
  return std::count_if(binary.modules.begin(), binary.modules.end(),
                       [](const DeviceModule& module) { return module.has_kernels; });
}

Fit fit_of(const Binary& binary, int sm, const std::optional<TargetDriver>& driver) {
  Modules native, compiled, too_new, lacking;
  int ptx_version = 0;
  for (const DeviceModule& module : binary.modules) {
    if (!module.has_kernels) continue;
    Module code{.codes = module.codes};
    code.codes.insert(code.codes.end(), module.linkable.begin(), module.linkable.end());
    const Code* best = code.best_for(sm);
    if (best == nullptr || best->kind == CodeKind::kCubin) {
      (best == nullptr ? lacking : native).push_back(&module);
    } else {
      (can_compile(driver, best->ptx_version) ? compiled : too_new).push_back(&module);
      ptx_version = std::max<int>(ptx_version, best->ptx_version);
    }
  }
  const size_t total = modules_with_kernels(binary), running = native.size() + compiled.size();
  const auto failure = [&](Support support) {
    return too_new.empty() ? Fit{support, Obstacle::kNoCode, &binary, lacking}
                           : Fit{support, Obstacle::kPtxTooNew, &binary, too_new, ptx_version};
  };
  // A missing architecture comes first, since no driver mends that.
  if (lacking.size() == total) return failure(Support::kNone);
  if (driver && binary.cuda_major > driver->cuda_version / 1000)
    return {Support::kNone, Obstacle::kDriverTooOld, &binary};
  if (running == 0) return failure(Support::kNone);
  if (is_vendor_library(binary.path))
    return native.empty() ? Fit{Support::kJit, Obstacle::kNothing, &binary, compiled, ptx_version}
                          : Fit{.binary = &binary};
  if (kFew * running <= total) return failure(Support::kNone);
  for (Modules* modules : {&lacking, &too_new}) drop_special_purpose(*modules, total);
  if (!lacking.empty() || !too_new.empty()) return failure(Support::kPartly);
  if (!native.empty()) drop_special_purpose(compiled, total);
  if (!compiled.empty()) return {Support::kJit, Obstacle::kNothing, &binary, compiled, ptx_version};
  return {.binary = &binary};
}

Fit fit_of(const Package& package, int sm, const std::optional<TargetDriver>& driver) {
  std::vector<Fit> fits, extras;
  for (const Binary& binary : package.binaries)
    (is_optional_library(binary) || is_specific_library(binary) ? extras : fits).push_back(fit_of(binary, sm, driver));
  const auto is_better = [](const Fit& a, const Fit& b) {
    // Among binaries with the same verdict, the largest represents the package.
    return std::pair(a.support, a.binary->modules.size()) < std::pair(b.support, b.binary->modules.size());
  };
  // If each binary is for one kind of GPU, they are alternatives, and the best one counts.
  if (fits.empty()) return *std::min_element(extras.begin(), extras.end(), is_better);
  Fit worst = *std::max_element(fits.begin(), fits.end(), is_better);
  size_t total = 0, running = 0;
  for (const Fit& fit : fits) {
    total += modules_with_kernels(*fit.binary);
    if (fit.support != Support::kNone) running += modules_with_kernels(*fit.binary);
  }
  if (worst.support == Support::kNone && kFew * running > total) worst.support = Support::kPartly;
  return worst;
}

}  // namespace gputrace
