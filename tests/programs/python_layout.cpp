// Loaded into a Python, prints the layout that gputrace takes it to have, for comparison with python_offsets.c.
#include "tracer/inspect/python_layout.hpp"

#include <cstdio>
#include <cstring>

extern "C" void print_layout(int minor, const uint64_t* runtime) {
  const auto layout = gputrace::python_layout(
      minor, std::span<const uint64_t, gputrace::kPublishedWords>(runtime, gputrace::kPublishedWords));
  if (!layout) return;
  uint16_t offsets[(sizeof *layout - sizeof layout->minor) / sizeof(uint16_t)];
  memcpy(offsets, reinterpret_cast<const char*>(&*layout) + sizeof layout->minor, sizeof offsets);
  for (const uint16_t offset : offsets) printf("%d ", offset);
}
