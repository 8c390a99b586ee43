// Input: what `gputrace check` reads: a library, an object, a static library, a fat binary or a wheel.
#include "tests/fuzz/require.hpp"
#include "tools/check/binary.hpp"
#include "tools/check/wheel.hpp"
#include "tracer/reader/trace.hpp"

namespace gputrace::fuzz {
namespace {

void check_binary(const std::string& path, Bytes& bytes) {
  const std::optional<Binary> binary = read_binary(path, bytes);
  if (!binary) return;
  for (const DeviceModule& module : binary->modules) require(!module.codes.empty(), "each module holds code");
}

}  // namespace
}  // namespace gputrace::fuzz

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace gputrace;
  MemoryBytes bytes(fuzz::text_of(data, size));
  try {
    if (!is_zip(bytes)) return fuzz::check_binary("input", bytes), 0;
    const Wheel wheel(bytes);
    for (const auto& [name, entry] : wheel.entries()) fuzz::check_binary(name, *wheel.open(entry));
  } catch (const InputError&) {
    return 0;
  }
  return 0;
}
