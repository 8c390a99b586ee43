#include "shim/process/description.hpp"

#include "shim/cuda/kernels.hpp"
#include "shim/python/interpreter.hpp"
#include "tracer/format/hash.hpp"
#include "tracer/inspect/recorded_context.hpp"
#include "tracer/writer/run_identity.hpp"

namespace gputrace::shim {
namespace {

struct Described {
  std::atomic<uint64_t> loads;
  uint64_t variables[std::size(kRecordedVariables)];
};
PER_TRACE(Described, described);

}  // namespace

uint32_t library_version(const LoadedObject& object) {
  const std::string_view name = base_name(object.path);
  // CUDA 11's runtime would start CUDA in order to answer.
  if (name.starts_with("libcudart") && contains(name, ".so.11")) return 11000;
  const char* query = name.starts_with("libcudart") ? "cudaRuntimeGetVersion" : "ncclGetVersion";
  if (!name.starts_with("libcudart") && !name.starts_with("libnccl.") && !name.starts_with("libnccl-")) return 0;
  void* function = symbol_beside(reinterpret_cast<void*>(object.start), query);
  int version = 0;
  if (object.holds(word(function))) reinterpret_cast<int (*)(int*)>(function)(&version);
  return version;
}

void describe_command(std::string_view directory) {
  char buffer[2048];
  const std::string_view executable(buffer, std::max<ssize_t>(readlink("/proc/self/exe", buffer, sizeof buffer), 0));
  wire::Command command{{}, text_id(executable), 0, text_id(directory), python.version};
  if (base_name(executable).starts_with("python")) {
    const std::string_view script = script_in(read_small_file("/proc/self/cmdline", buffer));
    // A process that rewrote its title has no separate arguments left.
    if (!script.empty() && script.end() != buffer + sizeof buffer) command.script = text_id(script);
  }
  session.writer.define(command);
}

void describe_libraries() {
  if (const uint64_t loads = load_count(); described.loads.exchange(loads) == loads) return;
  for (size_t index = 0; const auto object = object_number(index); ++index) {
    const std::string_view name = base_name(object->path);
    const uint32_t fat_binaries = fat_binaries_in(*object);
    if (fat_binaries == 0 && !name.starts_with("libcu") && !name.starts_with("libnccl")) continue;
    const uint32_t version = library_version(*object);
    const Note note;
    if (auto* library = note ? session.writer.find<wire::Library>(library_id(*object)) : nullptr) {
      library->fat_binaries = fat_binaries;
      library->version = version;
    }
  }
}

void note_environment() {
  wire::Header& header = session.writer.header();
  identify_rank(header.identity);
  if (python.version != 0 && python.layout == nullptr) session.writer.set_flag(wire::kUnknownPython);
  for (size_t i = 0; i < std::size(kRecordedVariables); ++i) {
    const char* value = variable(kRecordedVariables[i]);
    const uint64_t hash = value != nullptr ? hash_text(value) : 0;
    if (value == nullptr || std::atomic_ref(described.variables[i]).exchange(hash) == hash) continue;
    FixedText<1024> entry;
    session.writer.define(wire::Variable{}, (entry << kRecordedVariables[i] << '=' << value).view());
  }
}

}  // namespace gputrace::shim
