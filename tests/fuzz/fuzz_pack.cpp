// Input: a pack. Its entries have checksums, so what lies inside them is left to fuzz_trace.
#include "tests/fuzz/reports.hpp"
#include "tests/fuzz/require.hpp"
#include "tracer/reader/pack.hpp"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace gputrace;
  const std::string_view bytes = fuzz::text_of(data, size);
  if (!bytes.starts_with(kPackMagic)) return 0;
  const std::string path = fuzz::as_file(bytes);
  Selection selection;
  try {
    selection = select({{path}});
  } catch (const InputError& error) {
    fuzz::require(contains(error.what(), path), "an error names the file");
    return 0;
  }
  fuzz::require(!selection.sources.empty(), "a run has a process");
  for (const Source& source : selection.all_sources)
    fuzz::require(source.pack_offset + source.pack_size <= size, "an entry lies inside its pack");
  fuzz::check_reports(std::move(selection));
  return 0;
}
