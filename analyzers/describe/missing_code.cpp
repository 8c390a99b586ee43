#include "analyzers/describe/missing_code.hpp"

#include <algorithm>

#include "analyzers/describe/calls.hpp"
#include "analyzers/describe/words.hpp"
#include "analyzers/knowledge/toolkits.hpp"
#include "tracer/format/text.hpp"

namespace gputrace {
namespace {

bool is_gpu_too_old(const MissingCode& missing) {
  return !missing.held.empty() && std::ranges::min(missing.held, {}, &Code::sm).sm > missing.sm;
}

bool is_gpu_too_new(const MissingCode& missing) {
  return !missing.held.empty() && std::ranges::max(missing.held, {}, &Code::sm).sm < missing.sm;
}

std::string_view build_to_install(const MissingCode& missing) {
  if (is_gpu_too_old(missing)) return "an older";
  return is_gpu_too_new(missing) ? "a newer" : "another";
}

std::string toolkits_for(int sm) {
  return last_major_for(sm) != 0 ? fmt::format("CUDA {} or older", last_major_for(sm))
                                 : fmt::format("CUDA {} or newer", cuda_version(first_toolkit_for(sm)));
}

}  // namespace

std::string_view MissingCode::reason() const {
  if (is_gpu_too_old(*this)) return ": the GPU is too old for this build";
  return is_gpu_too_new(*this) ? ": the GPU is too new for this build" : "";
}

std::string MissingCode::remedy() const {
  const std::string_view build = build_to_install(*this);
  const std::string list = fmt::format("TORCH_CUDA_ARCH_LIST=\"{}.{}\"", sm / 10, sm % 10);
  if (is_pytorch_library(library)) {
    // PyTorch dropped these GPUs before NVIDIA did.
    const std::string toolkits = last_major_for(sm) == 12 ? "CUDA 12.6 or older" : toolkits_for(sm);
    return fmt::format(
        "install {} PyTorch build that includes sm_{} ({}; torch.cuda.get_arch_list() shows what a build includes), or "
        "build PyTorch from source with {}",
        build, sm, toolkits, list);
  }
  if (is_vendor_library(library)) return fmt::format("install {} release of {} ({})", build, name, toolkits_for(sm));
  const std::string how =
      fmt::format("with {} ({}); for a PyTorch extension, set {}", rebuild_flag(sm), toolkits_for(sm), list);
  return is_installed ? fmt::format("install {} build of {}, or build it from source {}", build, name, how)
                      : fmt::format("rebuild {} {}", name, how);
}

Facts MissingCode::facts() const {
  std::vector<std::string> architectures;
  architectures.reserve(held.size());
  for (const Code& code : held) architectures.push_back(code_list({code}));
  Fact::Value direction;
  if (is_gpu_too_old(*this)) direction = Fact::Value("older");
  if (is_gpu_too_new(*this)) direction = Fact::Value("newer");
  return {{"architectures", architectures}, {"direction", direction}};
}

bool is_vendor_library(std::string_view path) {
  constexpr std::string_view kNames[] = {"libcublas",   "libcudnn",    "libcufft",    "libcufile", "libcurand",
                                         "libcusolver", "libcusparse", "libcutensor", "libcudss",  "libnccl",
                                         "libnpp",      "libnvjpeg",   "libnvinfer",  "libnvshmem"};
  return std::ranges::any_of(kNames, [&](std::string_view name) { return base_name(path).starts_with(name); });
}

bool is_pytorch_library(std::string_view path) {
  return base_name(path).starts_with("libtorch_cuda") || base_name(path).starts_with("libtorch.");
}

std::string rebuild_flag(int sm) { return fmt::format("-gencode arch=compute_{0},code=sm_{0}", sm); }

}  // namespace gputrace
