#include "shim/recording/description.hpp"

#include "shim/cpython/interpreter.hpp"
#include "shim/recording/definitions.hpp"
#include "shim/recording/session.hpp"
#include "tracer/format/hash.hpp"
#include "tracer/inspect/recorded_context.hpp"
#include "tracer/inspect/small_file.hpp"
#include "tracer/writer/run_identity.hpp"

namespace gputrace::shim {
namespace {

using Hashes = uint64_t[std::size(kRecordedVariables)];
PER_TRACE(Hashes, recorded_values);

}  // namespace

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

void note_environment() {
  wire::Header& header = session.writer.header();
  identify_rank(header.identity);
  if (python.version != 0 && python.layout == nullptr) session.writer.set_flag(wire::kUnknownPython);
  for (size_t i = 0; i < std::size(kRecordedVariables); ++i) {
    const char* value = variable(kRecordedVariables[i]);
    const uint64_t hash = value != nullptr ? hash_text(value) : 0;
    if (value == nullptr || std::atomic_ref(recorded_values[i]).exchange(hash) == hash) continue;
    FixedText<1024> entry;
    session.writer.define(wire::Variable{}, (entry << kRecordedVariables[i] << '=' << value).view());
  }
}

}  // namespace gputrace::shim
