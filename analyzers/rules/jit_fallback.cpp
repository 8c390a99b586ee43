#include "analyzers/rules/rule.hpp"

namespace gputrace::rules::jit_fallback {
namespace {

Findings check(const Analysis& analysis) {
  Findings found;
  for (const auto& process : analysis.job.processes) {
    std::set<std::pair<uint32_t, int>> modules_seen;
    std::set<std::string> reported;
    for (const auto& [id, kernel] : process->kernels) {
      const Device* device = process->device(kernel.device);
      if (device == nullptr || !modules_seen.emplace(kernel.module, device->sm).second) continue;
      const auto module = process->modules.find(kernel.module);
      if (module == process->modules.end()) continue;
      const Module& code = module->second;
      const Code* used = code.best_for(device->sm);
      // Bare PTX comes from a program that compiles at run time by design.
      if (!code.is_fat_binary || used == nullptr || used->kind != CodeKind::kPtx || !reported.insert(code.owner).second)
        continue;
      found.push_back(
          {.severity = Severity::kNote,
           .category = Category::kConfig,
           .summary =
               fmt::format("{} has no machine code for sm_{}, so the driver compiles its PTX for compute_{} at start",
                           code.owner_name(), device->sm, used->sm),
           .fix = fmt::format("build with -gencode arch=compute_{0},code=sm_{0} for a faster start", device->sm),
           .data = {{"library", code.owner},
                    {"gpu", fmt::format("sm_{}", device->sm)},
                    {"ptx", fmt::format("compute_{}", used->sm)}},
           .culprits = {{process.get(), kernel.device}},
           .merge_key = code.owner});
    }
  }
  return found;
}

}  // namespace

extern const Rule kRule{.name = "jit-fallback",
                        .meaning =
                            "A library runs on this GPU only because the driver compiles its PTX when it is "
                            "loaded. That works, but can add minutes to a start and may give slower code.",
                        .example = "An extension built with -arch=sm_75 on an A100.",
                        .fix = "Build machine code for the GPU.",
                        .data = "library, gpu, ptx",
                        .depth = Depth::kObservation,
                        .check = check};

}  // namespace gputrace::rules::jit_fallback
