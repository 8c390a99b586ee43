// What the parsers make of odd input, and properties that hold for seeded random input.
#include <gtest/gtest.h>

#include <random>

#include "analyzers/describe/words.hpp"
#include "analyzers/rules/shared/device_mask.hpp"
#include "analyzers/sources/trace_view.hpp"
#include "tests/unit/trace_builder.hpp"
#include "tools/report/terminal.hpp"
#include "tracer/inspect/device_code.hpp"
#include "tracer/inspect/python_lines.hpp"
#include "tracer/reader/limits.hpp"

namespace gputrace {
namespace {

std::vector<Device> four_gpus() {
  std::vector<Device> gpus(4);
  for (size_t i = 0; i < gpus.size(); ++i) gpus[i].uuid = fmt::format("GPU-8932f93{}-d72c-4106", i);
  return gpus;
}

struct TypedMask {
  std::string_view typed, meant, problem;
};

TEST(Masks, AreReadAsPeopleTypeThem) {
  constexpr TypedMask kMasks[] = {{"0, 1", "0,1", ""},
                                  {" 2,0,\r\n", "2,0", ""},
                                  {"01", "1", ""},
                                  {"0,-1,1", "0", ""},
                                  {"0 -1", "0", ""},
                                  {"GPU-8932f931,GPU-8932f930-d72c-4106", "GPU-8932f931,GPU-8932f930-d72c-4106", ""},
                                  {"MIG-c7384736-a75d", "MIG-c7384736-a75d", ""},
                                  {"MIG-GPU-8932f930/1/0", "MIG-GPU-8932f930/1/0", ""},
                                  {"'0,1'", "0,1", "quotes"},
                                  {"['0', '1']", "0,1", "quotes"},
                                  {"(0, 1)", "0,1", "brackets"},
                                  {"0;1", "0,1", "only commas"},
                                  {"0\n1\n2", "0,1,2", "only commas"},
                                  {"0.1", "0,1", "only commas"},
                                  {"0,,1", "0,1", "empty entry"},
                                  {"0-1,3", "0,1,3", "ranges"},
                                  {"0 - 2", "0,1,2", "ranges"},
                                  {"2-0", "2,1,0", "ranges"},
                                  {"0..2", "0,1,2", "ranges"},
                                  {"{0..2}", "0,1,2", "brackets"},
                                  {"0\u20132", "0,1,2", "typographic"},
                                  {"\u201c0\uff0c1\u201d", "0,1", "typographic"},
                                  {"\ufeff0,\u00a01", "0,1", "typographic"},
                                  {"0,1 # 2 is broken", "0,1", "comment"},
                                  {"device=1,2", "1,2", "`device=` is part"},
                                  {"cuda:1,cuda:3", "1,3", "neither"},
                                  {"ALL", "0,1,2,3", "NVIDIA_VISIBLE_DEVICES"},
                                  {"${LOCAL_RANK}", "0", "never expanded"},
                                  {"8932f932-d72c-4106", "GPU-8932f932-d72c-4106", "must start with"},
                                  {"gpu-8932F932", "GPU-8932f932", "must start with"},
                                  {"GPU-8932f931\u2026", "GPU-8932f931", "no UUID has"},
                                  {"GPU-8932f93", "GPU-8932f93", "matches 4 GPUs"},
                                  {"0,GPU-8932f931", "0,GPU-8932f931", "mixed"}};
  for (const TypedMask& mask : kMasks) {
    const MaskReading reading = read_mask(mask.typed, four_gpus());
    EXPECT_EQ(join(reading.meant, ","), mask.meant) << mask.typed;
    EXPECT_TRUE(mask.problem.empty() ? reading.problem.empty() : contains(reading.problem, mask.problem))
        << mask.typed << ": " << reading.problem;
  }
}

TEST(Masks, ThatHideAllGpusAreNoMistake) {
  for (const char* mask : {"", " \r", "-1", "\"-1\"", "''", "[]", "\u22121", "NONE", "NoDevFiles", "cpu"})
    EXPECT_TRUE(hides_all(mask)) << mask;
  for (const char* mask : {"0", "\"0\"", "0,-1", "all"}) EXPECT_FALSE(hides_all(mask)) << mask;
}

TEST(Masks, KeepTheirMeaningInAnySpelling) {
  constexpr std::string_view kSeparators[] = {",", ", ", " ,", " ", ";", "; ", "\t", "\n", "\uff0c"};
  constexpr std::pair<std::string_view, std::string_view> kEnds[] = {{"", ""},    {"\"", "\""}, {"[", "]"},
                                                                     {" ", "\r"}, {"'[", "]'"}, {"", ","}};
  std::mt19937 random(1);
  for (int round = 0; round < 1000; ++round) {
    std::vector<std::string> gpus{"0", "1", "2", "3"};
    std::shuffle(gpus.begin(), gpus.end(), random);
    gpus.resize(1 + random() % 4);
    const auto [before, after] = kEnds[random() % std::size(kEnds)];
    const std::string mask =
        fmt::format("{}{}{}", before, join(gpus, kSeparators[random() % std::size(kSeparators)]), after);
    ASSERT_EQ(read_mask(mask, four_gpus()).meant, gpus) << mask;
  }
}

// One entry of CPython's table for a run of instructions, `step` lines after the previous run.
std::string line_entry(int minor, int previous_instructions, int instructions, int step) {
  if (minor <= 10)
    return {static_cast<char>(2 * (minor == 9 ? previous_instructions : instructions)), static_cast<char>(step)};
  const bool is_short = step >= 0 && step <= 2;
  std::string entry(1, static_cast<char>(128 | (is_short ? 10 + step : 13) << 3 | (instructions - 1)));
  if (is_short) return entry + "\1\2";
  int value = step < 0 ? -2 * step + 1 : 2 * step;
  for (; value >= 64; value /= 64) entry += static_cast<char>(64 | value % 64);
  return entry + static_cast<char>(value);
}

TEST(PythonLines, DecodingUndoesEncoding) {
  std::mt19937 random(1);
  for (const int minor : {9, 10, 11, 14}) {
    std::string table;
    std::vector<int> lines;
    for (int line = 50000, previous = 0; lines.size() < 1000;) {
      const int instructions = 1 + static_cast<int>(random() % 8);
      const int step = random() % 2 == 0 ? static_cast<int>(random() % 3) : static_cast<int>(random() % 255) - 127;
      table += line_entry(minor, std::exchange(previous, instructions), instructions, step);
      lines.insert(lines.end(), instructions, line += step);
    }
    for (size_t i = 0; i < lines.size(); ++i)
      ASSERT_EQ(python_line(minor, table, 50000, static_cast<int>(2 * i)), lines[i]) << "3." << minor << " at " << i;
  }
}

TEST(PythonLines, AHugeTableDoesNotOverflow) {
  std::string table;
  for (int entry = 0; entry < 9'000'000; ++entry) table.append("\xff\1", 2);
  EXPECT_EQ(python_line(9, table, 0, INT32_MAX), INT32_MAX / 255);
}

template <class T>
void put(std::string& bytes, size_t offset, T value) {
  memcpy(&bytes[offset], &value, sizeof value);
}

TEST(DeviceCode, ACutOffFatBinaryGivesItsFirstEntries) {
  std::mt19937 random(1);
  std::string image(16, '\0');
  std::vector<size_t> header_ends;
  for (uint32_t sm = 50; sm < 70; ++sm) {
    std::string entry(64 + random() % 100, '\xee');
    put<uint16_t>(entry, 0, 2), put<uint32_t>(entry, 4, 64), put<uint64_t>(entry, 8, entry.size() - 64);
    put(entry, 28, sm), put<uint64_t>(entry, 40, 0);
    header_ends.push_back(image.size() + 48);
    image += entry;
  }
  put<uint32_t>(image, 0, 0xBA55ED50), put<uint16_t>(image, 6, 16), put<uint64_t>(image, 8, image.size() - 16);
  for (size_t size = 0; size <= image.size(); ++size) {
    const std::vector<char> start(image.data(), image.data() + size);
    const CodeList codes = list_device_code({start.data(), size});
    const size_t whole = std::upper_bound(header_ends.begin(), header_ends.end(), size) - header_ends.begin();
    ASSERT_EQ(codes.items().size(), whole) << size;
    ASSERT_TRUE(whole == 0 || codes.items().back().sm == 49 + whole);
  }
}

TEST(DeviceCode, ReadsPtxThatWasSavedOnWindows) {
  const CodeList codes = list_device_code("\ufeff//\r\n\t.version 8.0\r\n.target sm_80\r\n");
  ASSERT_EQ(codes.items().size(), 1U);
  EXPECT_EQ(codes.items()[0], (wire::Code{80, 80, wire::CodeKind::kPtx}));
}

TEST(Printable, EscapesWhatReordersOrHidesText) {
  for (const char* mark :
       {"\a", "\b", "\x7f", "\xc2\x85", "\xc2\x9d", "\x9b", "\xd8\x9c", "\xe2\x80\x8b", "\xe2\x80\x8f", "\xe2\x80\xa8",
        "\xef\xbb\xbf", "\xf3\xa0\x81\x81", "\xc0\x9b", "\xed\xa0\x80"}) {
    EXPECT_EQ(printable(mark).size(), 4 * strlen(mark)) << printable(mark);
  }
  for (const char last : {'\xaa', '\xae'}) EXPECT_EQ(printable(std::string("\xe2\x80") + last).size(), 12U);
  for (const char* text : {"donn\u00e9es", "\u8bad\u7ec3.py", "\u0645\u06cc\u200c\u0631\u0648\u0645", "\U0001f600"})
    EXPECT_EQ(printable(text), text);
}

TEST(Printable, LeavesNoControlInAnyBytes) {
  std::mt19937 random(1);
  for (int round = 0; round < 5000; ++round) {
    std::string bytes(random() % 12, '\0');
    for (char& byte : bytes) byte = static_cast<char>(random() % 4 == 0 ? 0xc2 : random());
    const std::string text = printable(bytes);
    for (size_t i = 0; i < text.size(); ++i) {
      const auto byte = static_cast<uint8_t>(text[i]);
      ASSERT_TRUE(byte >= 0x20 && byte != 0x7f && (byte != 0xc2 || static_cast<uint8_t>(text[i + 1]) >= 0xa0));
    }
    ASSERT_EQ(printable(text), text);
  }
}

TEST(Limits, AStackEndsAtACycleOrAtTheLimit) {
  TraceBuilder builder;
  const wire::Id cycle = builder.define(wire::PythonFrame{.caller = builder.next_id()});
  const wire::Id file = builder.text(std::string(100000, 'x'));
  wire::Id deep = 0;
  for (int depth = 0; depth < 10000; ++depth) deep = builder.define(wire::PythonFrame{.caller = deep, .file = file});
  const Trace trace = builder.build();
  EXPECT_EQ(TraceView(trace).process.stacks.python(cycle).size(), 1U);
  EXPECT_EQ(TraceView(trace).process.stacks.python(deep).size(), limits::kFrames);
  EXPECT_EQ(TraceView(trace).process.stacks.python(deep).front().file.size(), limits::kFrameText);
}

TEST(Limits, KeptEventsAreMergedOnceEachUpToTheLimit) {
  TraceBuilder builder;
  for (uint64_t number = limits::kKeptEvents + 10; number > 0; --number) {
    const wire::Event event{.size = sizeof event, .thread = static_cast<int32_t>(number % 2), .begin = number / 2};
    builder.define(wire::KeptEvent{}, {reinterpret_cast<const char*>(&event), sizeof event});
  }
  Trace trace = builder.build();
  trace.keep_latest(100, 100);
  EXPECT_EQ(trace.calls.size(), limits::kKeptEvents);
  EXPECT_TRUE(std::is_sorted(trace.calls.begin(), trace.calls.end(),
                             [](const Event* a, const Event* b) { return a->begin < b->begin; }));
  EXPECT_TRUE(trace.damaged);
}

}  // namespace
}  // namespace gputrace
