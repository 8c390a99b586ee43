#include "tools/check/frameworks.hpp"

#include <algorithm>

#include "tracer/inspect/small_file.hpp"

namespace gputrace {
namespace {

namespace fs = std::filesystem;

bool holds(const FileTree& tree, const fs::path& folder, std::string_view prefix) {
  const std::vector<std::string> names = tree.names_in(folder);
  return std::any_of(names.begin(), names.end(), [&](const std::string& name) { return name.starts_with(prefix); });
}

std::optional<CpuOnlyBuild> pytorch_in(const fs::path& libraries, const FileTree& tree) {
  if (holds(tree, libraries, "libtorch_cuda")) return std::nullopt;
  const fs::path package = libraries.parent_path();
  return CpuOnlyBuild{Framework::kPyTorch, package.filename() == "torch" ? package : libraries,
                      holds(tree, libraries, "libtorch_hip")   ? "AMD"
                      : holds(tree, libraries, "libtorch_xpu") ? "Intel"
                                                               : ""};
}

// torch/version.py has a line such as: cuda: Optional[str] = None
bool says_no_cuda(std::string_view text) {
  while (!text.empty()) {
    const std::string_view line = take_until(text, '\n');
    if (line.starts_with("cuda:") || line.starts_with("cuda ")) return line.ends_with("= None");
  }
  return false;
}

std::optional<CpuOnlyBuild> jax_in(const fs::path& jaxlib, const FileTree& tree) {
  const fs::path packages = jaxlib.parent_path();
  // Before the plugins, the CUDA build had its kernels in jaxlib itself.
  if (holds(tree, packages, "jax_cuda") || holds(tree, packages / "jax_plugins", "xla_") ||
      holds(tree, jaxlib / "cuda", "_solver") || holds(tree, packages, "libtpu"))
    return std::nullopt;
  // A jaxlib without jax beside it, as in its own wheel, is never meant to hold CUDA code.
  if (!holds(tree, packages / "jax", "__init__.py")) return std::nullopt;
  return CpuOnlyBuild{Framework::kJax, jaxlib};
}

std::optional<CpuOnlyBuild> tensorflow_in(const fs::path& package, const FileTree& tree) {
  if (!contains(tree.text_of(package / "python/platform/build_info.py"), "'is_cuda_build', False")) return std::nullopt;
  return CpuOnlyBuild{Framework::kTensorFlow, package};
}

bool is_path(std::string_view file, std::string_view tail) {
  return file.ends_with(tail) && (file.size() == tail.size() || file[file.size() - tail.size() - 1] == '/');
}

bool marks_jax(std::string_view file) {
  return is_path(file, "jaxlib/_jax.so") || is_path(file, "jaxlib/xla_extension.so");
}

bool marks_tensorflow(std::string_view file) { return is_path(file, "tensorflow/libtensorflow_framework.so.2"); }

}  // namespace

const FileTree& disk() {
  static const FileTree tree{[](const fs::path& folder) {
                               std::vector<std::string> names;
                               std::error_code error;
                               for (fs::directory_iterator entry(folder.empty() ? "." : folder, error), end;
                                    !error && entry != end; entry.increment(error))
                                 names.push_back(entry->path().filename());
                               return names;
                             },
                             [](const fs::path& file) {
                               char buffer[8192];
                               return std::string(read_small_file(file.c_str(), buffer));
                             }};
  return tree;
}

bool marks_framework(std::string_view file) {
  return is_path(file, "libtorch_cpu.so") || is_path(file, "torch/version.py") || marks_jax(file) ||
         marks_tensorflow(file);
}

std::optional<CpuOnlyBuild> cpu_only_build_of(const fs::path& file, const FileTree& tree) {
  const fs::path folder = file.parent_path();
  if (marks_jax(file.native())) return jax_in(folder, tree);
  if (marks_tensorflow(file.native())) return tensorflow_in(folder, tree);
  if (file.filename() == "libtorch_cpu.so") return pytorch_in(folder, tree);
  return says_no_cuda(tree.text_of(file)) ? pytorch_in(folder / "lib", tree) : std::nullopt;
}

}  // namespace gputrace
