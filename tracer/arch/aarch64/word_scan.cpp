#include "tracer/arch/word_scan.hpp"

namespace gputrace {

uint64_t words_in_range(const char* words, size_t count, uint64_t lowest, uint64_t extent) {
  return words_in_range_portable(words, count, lowest, extent);
}

}  // namespace gputrace
