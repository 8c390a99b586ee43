// Input: a value of CUDA_VISIBLE_DEVICES.
#include <set>

#include "analyzers/describe/words.hpp"
#include "analyzers/rules/shared/device_mask.hpp"
#include "tests/fuzz/require.hpp"
#include "tracer/format/text.hpp"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace gputrace;
  const std::string_view mask = fuzz::text_of(data, size);
  for (const size_t count : {0, 4}) {
    std::vector<Device> physical(count);
    for (size_t i = 0; i < count; ++i) physical[i].uuid = fmt::format("GPU-8932f93{}-d72c-4106", i);
    const MaskReading reading = read_mask(mask, physical);
    const std::vector<std::string>& meant = reading.meant;
    fuzz::require(std::set(meant.begin(), meant.end()).size() == meant.size(), "no GPU is meant twice");
    fuzz::require(!reading.only_surplus || !reading.problem.empty(), "a surplus is a problem");
    fuzz::require(!hides_all(mask) || (meant.empty() && reading.problem.empty()), "hiding all GPUs is no mistake");
    const std::string fix = join(meant, ",", meant.size());
    if (meant.size() <= kMostDevices && fix.size() < 4096)
      fuzz::require(read_mask(fix, physical).meant == meant, "the suggested value means what was meant");
  }
  return 0;
}
