#include <gtest/gtest.h>

#include <random>

#include "analyzers/describe/calls.hpp"
#include "tools/report/terminal.hpp"
#include "tracer/arch/word_scan.hpp"
#include "tracer/inspect/device_code.hpp"

namespace gputrace {
namespace {

using wire::CodeKind;

TEST(DeviceCode, FollowsTheCompatibilityRules) {
  EXPECT_TRUE(suits({86, 0, CodeKind::kCubin}, 89));
  EXPECT_FALSE(suits({86, 0, CodeKind::kCubin}, 80));
  EXPECT_FALSE(suits({86, 0, CodeKind::kCubin}, 90));
  EXPECT_TRUE(suits({75, 90, CodeKind::kPtx}, 120));
  EXPECT_FALSE(suits({90, 90, CodeKind::kPtx, 'a'}, 100));
  EXPECT_TRUE(suits({100, 90, CodeKind::kPtx, 'f'}, 103));
  EXPECT_FALSE(suits({100, 90, CodeKind::kPtx, 'f'}, 120));
}

TEST(DeviceCode, ReadsPtx) {
  const CodeList codes = list_device_code("// 12.9\n.version 8.8\n.target sm_90a, debug\n");
  ASSERT_EQ(codes.items().size(), 1U);
  EXPECT_EQ(codes.items()[0], (wire::Code{90, 88, CodeKind::kPtx, 'a'}));
}

TEST(Words, FoldsRanges) {
  EXPECT_EQ(ranges({3, 0, 2, 3}), "0, 2-3");
  EXPECT_EQ(ranges({0, 2, 4, 6, 8, 10, 12, 14, 16, 17}), "0, 2, 4, 6, 8, 10, 12, 14 and 2 more");
}

TEST(Words, ShortensKernelNames) {
  EXPECT_EQ(short_kernel_name(
                "_ZN2at6native29vectorized_elementwise_kernelILi4ENS0_11FillFunctorIfEESt5arrayIPcLm1EEEEviT0_T1_"),
            "vectorized_elementwise_kernel<FillFunctor>");
  EXPECT_EQ(short_kernel_name("triton_poi_fused_0"), "triton_poi_fused_0");
  EXPECT_EQ(parameter_types("_Z1kPfSt4pairIiiEPFviiE"),
            (std::vector<std::string>{"float*", "std::pair<int, int>", "void (*)(int, int)"}));
}

TEST(Words, TextFromATraceStaysText) {
  EXPECT_EQ(printable("\033[2J\xff\xc2\x9b caf\xc3\xa9"), "\\x1b[2J\\xff\\xc2\\x9b caf\xc3\xa9");
}

TEST(WordScan, TheVectorPathAgreesWithThePortableOne) {
  std::mt19937_64 random(1);
  constexpr uint64_t kLowest = 0x7f0000000000, kExtent = 1000;
  for (int round = 0; round < 2000; ++round) {
    uint64_t words[64];
    for (uint64_t& word : words)
      word = random() % 16 == 0 ? kLowest - 2 + random() % 4 + random() % 2 * kExtent : random();
    const auto* bytes = reinterpret_cast<const char*>(words);
    const size_t count = random() % 65;
    ASSERT_EQ(words_in_range(bytes, count, kLowest, kExtent), words_in_range_portable(bytes, count, kLowest, kExtent));
  }
}

}  // namespace
}  // namespace gputrace
