// Input: up to four Flight Recorder dumps, as pickles or JSON.
#include "tests/fuzz/reports.hpp"
#include "tests/fuzz/require.hpp"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace gputrace;
  if (size != 0) fuzz::check_untraced(fuzz::text_of(data, size), &Selection::dumps);
  return 0;
}
