#include "analyzers/knowledge/activities.hpp"

#include <algorithm>
#include <unordered_map>

#include "tracer/format/text.hpp"

namespace gputrace {
namespace {

using enum Activity;

// Parts of "file:function". The first row that any frame matches decides.
constexpr std::pair<std::string_view, Activity> kActivities[] = {
    {"torch/serialization.py:save", kCheckpoint},
    {"torch/distributed/checkpoint/", kCheckpoint},
    {"safetensors/torch.py:save", kCheckpoint},
    {"/orbax/checkpoint/", kCheckpoint},
    {"save_checkpoint", kCheckpoint},
    {":save_pretrained", kCheckpoint},
    {"torch/distributed/distributed_c10d.py:", kRanks},
    {"torch/distributed/elastic/utils/store.py:", kRanks},
    {"torch/utils/data/", kData},
    {"/torchdata/", kData},
    {"/webdataset/", kData},
    {"-packages/datasets/", kData},
    {"-packages/streaming/", kData},
    {"/nvidia/dali/", kData},
    {"/ray/data/", kData},
    {"/tensorflow/python/data/", kData},
    {"-packages/grain/", kData},
    {"torch/_dynamo/convert_frame.py:", kCompilation},
    {"torch/_inductor/compile_fx.py:", kCompilation},
    {"/triton/compiler/", kCompilation},
    {"/triton/runtime/autotuner.py:_bench", kCompilation},
    {"jax/_src/compiler.py:", kCompilation},
    {"jax/_src/interpreters/partial_eval.py:trace_to_jaxpr", kCompilation},
    {"/cupy/cuda/compiler.py:", kCompilation},
    {"torch/cuda/memory.py:empty_cache", kAllocator},
    // JAX waits for its GPU in no call that the shim sees.
    {"jax/_src/api.py:block_until_ready", kGpu},
    {"jax/_src/array.py:_value", kGpu},
    {"jax/_src/array.py:block_until_ready", kGpu},
};

// These count only as the innermost frame.
constexpr std::string_view kRests[] = {"/selectors.py:", "/socket.py:",          "/threading.py:wait",
                                       "/queue.py:get",  "/connection.py:_recv", "/zmq/"};

struct KnownAllocator {
  std::string_view path;  // A part of the path of a library, or of a Python file.
  std::string_view name;
  Allocator::Kind kind;
  std::string_view limit = {};
};

constexpr std::string_view kLimitXla =
    "set XLA_PYTHON_CLIENT_PREALLOCATE=false, or a smaller XLA_PYTHON_CLIENT_MEM_FRACTION";
constexpr std::string_view kLimitTensorFlow =
    "set TF_FORCE_GPU_ALLOW_GROWTH=true, or hide the GPU from it with tf.config.set_visible_devices([], \"GPU\")";
constexpr std::string_view kLimitPyTorch = "call torch.cuda.empty_cache() before the other library allocates";

constexpr KnownAllocator kAllocators[] = {
    {"/libnccl", "NCCL", Allocator::Kind::kNccl, "make fewer communicators, or lower NCCL_BUFFSIZE"},
    {"/libcublas", "cuBLAS", Allocator::Kind::kDirect},
    {"/libcudnn", "cuDNN", Allocator::Kind::kDirect},
    {"/libc10_cuda", "PyTorch", Allocator::Kind::kCache, kLimitPyTorch},
    {"/libtorch", "PyTorch", Allocator::Kind::kCache, kLimitPyTorch},
    {"/xla_cuda_plugin", "JAX", Allocator::Kind::kArena, kLimitXla},
    {"/jaxlib/", "JAX", Allocator::Kind::kArena, kLimitXla},
    {"/jax/_src/", "JAX", Allocator::Kind::kArena, kLimitXla},
    {"/libtensorflow", "TensorFlow", Allocator::Kind::kArena, kLimitTensorFlow},
    {"-packages/tensorflow/", "TensorFlow", Allocator::Kind::kArena, kLimitTensorFlow},
    {"-packages/cupy", "CuPy", Allocator::Kind::kCache, "call cupy.get_default_memory_pool().free_all_blocks()"},
    {"/librmm", "RMM", Allocator::Kind::kCache, "give its pool a maximum_pool_size"},
    {"/libonnxruntime", "ONNX Runtime", Allocator::Kind::kCache, "give it a gpu_mem_limit"},
};

std::optional<Allocator> known_allocator(std::string_view path) {
  for (const KnownAllocator& known : kAllocators) {
    if (contains(path, known.path)) return Allocator{std::string(known.name), known.kind, known.limit};
  }
  return std::nullopt;
}

// These libraries only pass an allocation on, and are never its owner.
bool is_go_between(std::string_view library) {
  const std::string_view name = base_name(library);
  return name.empty() || name.starts_with("libcuda") || name.starts_with("libffi") || name.starts_with("_ctypes") ||
         name.starts_with("libgputrace") || name.starts_with("libc.so");
}

struct FrameMeaning {
  size_t row;  // The first in kActivities that it matches, or one past the last.
  bool rests;
};

// The ranks of a large job have millions of frames between them, but only a few hundred different ones.
FrameMeaning meaning_of(const Frame& frame) {
  static thread_local std::unordered_map<std::string, FrameMeaning> known;
  static thread_local std::string name;
  name.assign(frame.file).append(":").append(frame.function);
  const auto [entry, is_new] = known.try_emplace(name);
  if (is_new) {
    const auto matches = [](std::string_view part) { return contains(name, part); };
    const auto* row = std::ranges::find_if(kActivities, matches, [](const auto& one) { return one.first; });
    entry->second = {static_cast<size_t>(row - std::begin(kActivities)), std::ranges::any_of(kRests, matches)};
  }
  return entry->second;
}

}  // namespace

std::optional<Activity> activity_of(std::span<const Frame> frames) {
  size_t row = std::size(kActivities);
  for (const Frame& frame : frames) row = std::min(row, meaning_of(frame).row);
  if (row < std::size(kActivities)) return kActivities[row].second;
  if (!frames.empty() && meaning_of(frames.front()).rests) return kResting;
  return std::nullopt;
}

bool takes_next_item(std::string_view line) {
  line = slice(line, line.find_first_not_of(" \t"));
  return line.starts_with("for ") || line.starts_with("next(") || contains(line, " next(");
}

bool mentions_data(std::string_view line) {
  constexpr std::string_view kWords[] = {"batch", "loader", "load_", "dataset", "fetch", "augment", "decode"};
  return std::ranges::any_of(kWords, [&](std::string_view word) { return contains(line, word); });
}

Allocator allocator_of(const Stacks& stacks, Site site) {
  std::string_view first_library;
  for (const NativeFrame& frame : stacks.native(site.native)) {
    const std::string_view path = frame.library != nullptr ? std::string_view(frame.library->path) : "";
    if (base_name(path).starts_with("python") || base_name(path).starts_with("libpython")) break;
    if (auto known = known_allocator(path)) return *known;
    if (first_library.empty() && !is_go_between(path)) first_library = base_name(path);
  }
  if (!first_library.empty()) return {std::string(first_library)};
  const std::vector<Frame> frames = stacks.python(site.python);
  const std::string_view file = frames.empty() ? std::string_view() : frames.front().file;
  if (auto known = known_allocator(file)) return *known;
  constexpr std::string_view kPackages = "-packages/";
  if (!contains(file, kPackages)) return {"the program"};
  const std::string_view package = slice(file, file.rfind(kPackages) + kPackages.size());
  return {std::string(slice(package, 0, package.find_first_of("/.")))};
}

}  // namespace gputrace
