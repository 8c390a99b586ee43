// Input: a Query, then a code object's line table.
#include <cstring>

#include "tests/fuzz/require.hpp"
#include "tracer/inspect/python_lines.hpp"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace gputrace;
  struct Query {
    int32_t first_line;
    int32_t offset;
  } query{};
  if (size < sizeof query) return 0;
  memcpy(&query, data, sizeof query);
  const std::string_view table = fuzz::text_of(data, size).substr(sizeof query);
  for (const int minor : {9, 10, 11}) {
    const unsigned line = python_line(minor, table, query.first_line, query.offset);
    const unsigned step = python_line(minor, table, 0, query.offset);
    fuzz::require(line - step == static_cast<unsigned>(query.first_line), "lines count from the first line");
    fuzz::require(query.offset >= 0 || step == 0, "code that has not started is at its first line");
  }
  return 0;
}
