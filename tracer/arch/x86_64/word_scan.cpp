#include "tracer/arch/word_scan.hpp"

#include <immintrin.h>

namespace gputrace {

namespace {

[[gnu::target("avx2")]] uint64_t words_in_range_avx2(const char* words, size_t count, uint64_t lowest,
                                                     uint64_t extent) {
  // AVX2 only compares signed numbers, so both sides are shifted by half the range.
  constexpr uint64_t kSign = 1ULL << 63;
  const __m256i shift = _mm256_set1_epi64x(static_cast<int64_t>(lowest ^ kSign));
  const __m256i limit = _mm256_set1_epi64x(static_cast<int64_t>(extent ^ kSign));
  const auto* vectors = reinterpret_cast<const __m256i*>(words);
  uint64_t hits = 0;
  size_t index = 0;
  for (; index + 16 <= count; index += 16, vectors += 4) {
    __m256i inside[4];
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i)
      inside[i] = _mm256_cmpgt_epi64(limit, _mm256_sub_epi64(_mm256_loadu_si256(vectors + i), shift));
    const __m256i any = _mm256_or_si256(_mm256_or_si256(inside[0], inside[1]), _mm256_or_si256(inside[2], inside[3]));
    if (_mm256_testz_si256(any, any) != 0) continue;
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i)
      hits |= static_cast<uint64_t>(_mm256_movemask_pd(_mm256_castsi256_pd(inside[i]))) << (index + 4 * i);
  }
  return index == count ? hits
                        : hits | words_in_range_portable(words + index * 8, count - index, lowest, extent) << index;
}

}  // namespace

uint64_t words_in_range(const char* words, size_t count, uint64_t lowest, uint64_t extent) {
  if (count >= kFewWords && __builtin_cpu_supports("avx2")) return words_in_range_avx2(words, count, lowest, extent);
  return words_in_range_portable(words, count, lowest, extent);
}

}  // namespace gputrace
