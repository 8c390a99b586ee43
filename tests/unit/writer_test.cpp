#include <gtest/gtest.h>

#include <filesystem>
#include <fstream>
#include <random>
#include <thread>

#include "analyzers/sources/trace_view.hpp"
#include "tests/unit/written_trace.hpp"
#include "tools/report/report.hpp"
#include "tracer/format/agreement.hpp"
#include "tracer/reader/event_filter.hpp"
#include "tracer/reader/pack.hpp"

namespace gputrace {
namespace {

TEST_F(Written, WrappingKeepsTheNewestAndCountsTheRest) {
  Cursor cursor{};
  for (uint64_t number = 1; number <= 10000; ++number) write_event(cursor, 1, number);
  const Trace trace = read();
  EXPECT_EQ(trace.calls.back()->begin, 10000U);
  EXPECT_EQ(trace.calls.size() + trace.header.rings[wire::kCallRing].overwritten_records, 10000U);
  EXPECT_EQ(trace.calls.front()->begin, 10001 - trace.calls.size());
}

TEST_F(Written, AFloodDoesNotEvictAnIdleThreadsLastCall) {
  Cursor idle{}, busy{};
  write_event(idle, 1, 1);
  for (uint64_t number = 2; number <= 10000; ++number) write_event(busy, 2, number);
  EXPECT_EQ(read().calls.front()->thread, 1);
}

TEST_F(Written, ATailHasTheNewestCallsAndEachThreadsLastAndCountsTheRest) {
  Cursor idle{}, busy{};
  write_event(idle, 1, 1);
  for (uint64_t number = 2; number <= 10000; ++number) write_event(busy, 2, number);
  const Trace tail = source().read({100, 100});
  EXPECT_TRUE(tail.has(wire::kIsShortened));
  EXPECT_LT(tail.calls.size(), read().calls.size() / 2);
  EXPECT_EQ(tail.calls.front()->thread, 1);
  EXPECT_EQ(tail.calls.back()->begin, 10000U);
  EXPECT_EQ(tail.calls[1]->begin, 10002 - tail.calls.size());
  EXPECT_EQ(tail.calls.size() + tail.header.rings[wire::kCallRing].overwritten_records, 10000U);
}

TEST_F(Written, TheFilterOfAPackIsUndoneExactly) {
  Cursor cursor{};
  std::mt19937_64 random(1);
  for (int count = 0; count < 500; ++count) write_event(cursor, 1, random() >> random() % 64);
  const std::string original = read().serialise();
  std::string bytes = original;
  filter_events(bytes);
  EXPECT_NE(bytes, original);
  ASSERT_TRUE(restore_events(bytes));
  EXPECT_EQ(bytes, original);
}

TEST_F(Written, AFloodDoesNotEvictAThreadThatSleepsWithAnEmptyChunk) {
  Cursor asleep{}, busy{};
  uint64_t written = 0;
  do {
    write_event(asleep, 1, ++written);
    writer_.reserve(asleep, wire::kCallRing, sizeof(wire::Event) + sizeof(wire::Block));
  } while (asleep.chunk->used != 0);
  for (uint64_t number = 1; number <= 10000; ++number) write_event(busy, 2, written + number);
  const Trace trace = read();
  EXPECT_EQ(std::ranges::count(trace.calls, 1, &Event::thread), written);
}

TEST_F(Written, AReaderThatIsLappedSeesNoTornEvent) {
  const auto write = [&](const std::stop_token& stop, int32_t thread) {
    Cursor cursor{};
    for (uint64_t number = 1; !stop.stop_requested(); ++number) {
      write_event(cursor, thread, number);
      if (number % 256 == 0) std::this_thread::sleep_for(std::chrono::microseconds(20));
    }
  };
  const std::jthread one(write, 1), other(write, 2);
  for (size_t seen = 0; seen < 20000;) {
    const Trace trace = read();
    ASSERT_FALSE(trace.damaged);
    seen += trace.calls.size();
    for (const Event* event : trace.calls) {
      const wire::Block& block = event->payload<wire::Block>();
      ASSERT_TRUE(event->end == event->begin && block.address == event->begin && block.stream == event->begin);
    }
  }
}

TEST_F(Written, StacksCannotCrowdOutOtherDefinitions) {
  while (writer_.try_define(wire::NativeFrame{}) != 0) {
  }
  EXPECT_NE(writer_.define(wire::Communicator{}), 0U);
  EXPECT_EQ(read().all<wire::Communicator>().size(), 1U);
}

TEST_F(Written, AThreadThatOutsleptALapHasNoHoleInItsHistory) {
  constexpr uint64_t kInChunk = (4096 - sizeof(wire::Chunk)) / (sizeof(wire::Event) + sizeof(wire::Block));
  // Whenever the slow thread wakes, its chunk lies somewhere else among the busy one's.
  for (uint64_t pause = 1; pause < 80; ++pause) {
    Cursor slow{}, busy{};
    const auto thread = static_cast<int32_t>(2 * pause);
    uint64_t written = 0;
    for (int turn = 0; turn < 8; ++turn) {
      for (uint64_t count = 0; count < kInChunk * (1 + turn % 3); ++count) write_event(slow, thread, ++written);
      for (uint64_t count = 1; count <= kInChunk * pause / 2; ++count) write_event(busy, thread + 1, count);
      const Trace trace = read();
      std::vector<uint64_t> kept;
      for (const Event* event : trace.calls) {
        if (event->thread == thread) kept.push_back(event->begin);
      }
      ASSERT_EQ(kept.back(), written);
      ASSERT_EQ(kept.size(), written - kept.front() + 1) << "with a pause of " << pause << ", in turn " << turn;
    }
    writer_.release(slow, wire::kCallRing);
    writer_.release(busy, wire::kCallRing);
  }
}

// One record type as two releases know it.
struct FirstForm : wire::Typed<wire::Type::kUntracedCall> {
  uint64_t old_field;
};
struct GrownForm : wire::Typed<wire::Type::kUntracedCall, sizeof(FirstForm)> {
  uint64_t old_field;
  uint64_t new_field;
};

TEST_F(Written, ARecordCanGrowAndBothReleasesReadBothForms) {
  writer_.define(FirstForm{{}, 1}, "first tail");
  writer_.define(GrownForm{{}, 2, 3}, "second tail");
  const Trace trace = read();
  const auto as_first = trace.all<FirstForm>();
  const auto as_grown = trace.all<GrownForm>();
  ASSERT_EQ(as_first.size(), 2U);
  ASSERT_EQ(as_grown.size(), 2U);
  EXPECT_EQ(as_first[1].old_field, 2U);
  EXPECT_EQ(as_first[1].tail, "second tail");
  EXPECT_EQ(as_grown[0].old_field, 1U);
  EXPECT_EQ(as_grown[0].new_field, 0U);
  EXPECT_EQ(as_grown[0].tail, "first tail");
  EXPECT_EQ(as_grown[1].new_field, 3U);
}

TEST_F(Written, APackKeepsTheStacksInUseAndNoOthers) {
  const wire::Id outer = writer_.define(wire::NativeFrame{{}, 0, 0, 1});
  const wire::Id unused = writer_.define(wire::NativeFrame{{}, outer, 0, 2});
  writer_.define(wire::Communicator{.site = {writer_.define(wire::NativeFrame{{}, outer, 0, 3}), 0}});
  Trace trace = read();
  std::ofstream(folder_ / "trace.pack") << pack_start(1) << pack_entry(trace);
  const Trace packed = find_traces({folder_ / "trace.pack"}).runs.at(0).sources.at(0).read();
  EXPECT_EQ(TraceView(packed).process.stacks.native(packed.all<wire::Communicator>().at(0).site.native).back().address,
            1U);
  EXPECT_TRUE(TraceView(packed).process.stacks.native(unused).empty());
}

TEST_F(Written, RandomDamageGivesAReportOrAnError) {
  Cursor cursor{};
  for (uint64_t number = 1; number <= 50; ++number) write_event(cursor, 1, number);
  writer_.define(wire::Communicator{.identity = 1, .size = 2});
  writer_.define(wire::Initialisation{.mask = writer_.define(wire::Text{}, "0-3")});
  writer_.define(wire::Device{});
  const std::string sound = read().serialise();
  std::mt19937 random(1);
  int readable = 0;
  for (int round = 0; round < 2000; ++round) {
    std::string bytes = sound.substr(0, round % 4 == 0 ? random() % sound.size() : sound.size());
    for (int flips = 0; flips < 20 && !bytes.empty(); ++flips)
      bytes[random() % bytes.size()] = static_cast<char>(random());
    std::filesystem::remove(folder_ / "trace.bin");
    std::ofstream(folder_ / "trace.bin") << bytes;
    try {
      const Report report({.choice = {{folder_}}});
      readable += render_text(report, false).empty() || render_json(report).empty() ? 0 : 1;
    } catch (const InputError& error) {
      EXPECT_TRUE(contains(error.what(), folder_.string())) << error.what();
    }
  }
  EXPECT_GT(readable, 1000);
}

TEST(Digest, EveryCheckpointHoldsTheDigestOfItsSequence) {
  wire::Communicator communicator{};
  std::vector<uint64_t> digests{0};
  for (uint64_t count = 1; count <= 1000; ++count) {
    wire::Collective call{.count = count};
    wire::advance(communicator, call);
    digests.push_back(call.digest);
  }
  for (size_t index = 0; wire::checkpoint_sequence(index) <= 1000; ++index) {
    EXPECT_EQ(communicator.checkpoints[index], digests[wire::checkpoint_sequence(index)]) << index;
  }
}

}  // namespace
}  // namespace gputrace
