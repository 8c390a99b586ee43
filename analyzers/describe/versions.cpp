#include "analyzers/describe/versions.hpp"

#include "analyzers/describe/words.hpp"
#include "tracer/format/text.hpp"

namespace gputrace {

std::vector<Version> versions_of(const Job& job) {
  std::map<std::string_view, std::set<std::string>> seen;
  for (const auto& process : job.processes) {
    for (const auto& [name, version] : process->packages) seen[name].insert(version);
    for (const auto& [id, library] : process->stacks.libraries) {
      if (library.version == 0) continue;
      if (base_name(library.path).starts_with("libnccl")) seen["nccl"].insert(nccl_version(library.version));
      if (base_name(library.path).starts_with("libcudart")) seen["cuda_runtime"].insert(cuda_version(library.version));
    }
    const CudaStart* start = process->start();
    if (start == nullptr) continue;
    if (start->runtime_version != 0) seen["cuda_runtime"].insert(cuda_version(start->runtime_version));
    if (start->driver_version != 0) seen["cuda_driver"].insert(cuda_version(start->driver_version));
    if (!start->driver_release.empty()) seen["driver"].insert(start->driver_release);
  }
  std::vector<Version> versions{
      {"torch", "PyTorch"}, {"jax", "JAX"},           {"tensorflow", "TensorFlow"}, {"cupy", "CuPy"},
      {"nccl", "NCCL"},     {"cuda_runtime", "CUDA"}, {"driver", "driver"},         {"cuda_driver", "driver for CUDA"}};
  for (Version& version : versions)
    version.numbers = join({seen[version.key].begin(), seen[version.key].end()}, " and ", 4);
  return versions;
}

std::string describe(const std::vector<Version>& versions) {
  std::vector<std::string> parts;
  bool names_driver = false;
  for (const auto& [key, title, numbers] : versions) {
    if (numbers.empty() || (key == "cuda_driver" && names_driver)) continue;
    names_driver |= key == "driver";
    parts.push_back(fmt::format("{} {}", title, numbers));
  }
  return join(parts);
}

}  // namespace gputrace
