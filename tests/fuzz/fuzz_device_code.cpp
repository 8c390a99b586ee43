// Input: a fat binary, a cubin or PTX text.
#include "tracer/inspect/device_code.hpp"

#include <algorithm>

#include "tests/fuzz/require.hpp"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace gputrace;
  const std::string_view image = fuzz::text_of(data, size);
  const CodeList list = list_device_code(image);
  const auto codes = list.items();
  fuzz::require(is_fat_binary(image) || codes.size() <= 1, "only a fat binary holds several codes");
  for (const wire::Code& code : codes) {
    fuzz::require(std::count(codes.begin(), codes.end(), code) == 1, "each code is listed once");
    fuzz::require(suits(code, code.sm), "code suits the GPU that it was built for");
  }
  if (!is_fat_binary(image)) return 0;
  const CodeList half = list_device_code(image.substr(0, size / 2));
  fuzz::require(
      half.items().size() <= codes.size() && std::equal(half.items().begin(), half.items().end(), codes.begin()),
      "a cut-off fat binary gives its first codes");
  return 0;
}
