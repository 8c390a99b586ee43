#include "analyzers/knowledge/installed_code.hpp"

#include <algorithm>

#include "tracer/format/text.hpp"

namespace gputrace {
namespace {

using Texts = std::initializer_list<std::string_view>;

bool starts_with_any(std::string_view text, Texts prefixes) {
  return std::ranges::any_of(prefixes, [&](std::string_view prefix) { return text.starts_with(prefix); });
}

bool contains_any(std::string_view text, Texts parts) {
  return std::ranges::any_of(parts, [&](std::string_view part) { return contains(text, part); });
}

// Inductor names a file by 52 digits of a hash, the first replaced by "c", wherever its cache has been put.
bool is_generated(std::string_view path) {
  constexpr size_t kHashLength = 52;
  const std::string_view name = base_name(path);
  const bool is_hash = name.starts_with('c') && name.find('.') == kHashLength &&
                       name.find_first_not_of("abcdefghijklmnopqrstuvwxyz234567") == kHashLength;
  return is_hash || contains_any(path, {"/torchinductor_", "/.triton/", "tmpxft_", ".cudafe1."});
}

// Frameworks are recognised by their subfolders, since `pip --target` and checkouts put them outside site-packages.
bool is_framework_package(std::string_view path) {
  return contains_any(path, {"/torch/nn/", "/torch/autograd/", "/torch/cuda/", "/torch/distributed/", "/torch/optim/",
                             "/torch/utils/", "/torch/amp/", "/torch/fx/", "/torch/multiprocessing/", "/torch/lib/",
                             "/torch/_", "/torch/functional.py", "/torch/serialization.py", "/jax/_src/",
                             "/triton/runtime/", "/triton/compiler/", "/triton/backends/", "/_pytest/", "/pluggy/"});
}

// What pip puts in an environment's bin folder only starts a package.
bool is_entry_script(std::string_view path) {
  return path.ends_with("/bin/pytest") || path.ends_with("/bin/py.test") || path.ends_with("/bin/torchrun");
}

}  // namespace

bool is_installed(std::string_view path) {
  if (path.starts_with('<')) return !starts_with_any(path, {"<ipython-input-", "<stdin>", "<python-input-"});
  return starts_with_any(path, {"/usr/lib", "/usr/include/", "/lib/", "/lib64/", "/usr/local/cuda", "/usr/local/lib/",
                                "/usr/local/include/"}) ||
         contains_any(path,
                      {"/site-packages/", "/dist-packages/", "/lib/python3", "/lib64/python3", "/include/c++/"}) ||
         is_generated(path) || is_framework_package(path) || is_entry_script(path);
}

bool is_framework(std::string_view path) {
  if (!is_installed(path)) return false;
  const bool is_standard_library = contains(path, "/lib/python3") && !contains(path, "-packages/");
  return contains_any(path, {"/torch/", "/cupy/", "/jax/", "/triton/", "/IPython/", "/ipykernel/"}) ||
         is_framework_package(path) || is_entry_script(path) || is_generated(path) || is_standard_library ||
         (path.starts_with('<') && path != "<string>");
}

bool is_system_library(std::string_view path) {
  return starts_with_any(base_name(path), {"libcuda", "libnccl", "libcublas", "libcudnn", "libcufft", "libcurand",
                                           "libcusolver", "libcusparse", "libnv", "libstdc++.", "libc++.", "libgcc_s.",
                                           "libgomp", "libc.so", "libpthread.", "libffi.", "libtorch", "libc10"});
}

}  // namespace gputrace
