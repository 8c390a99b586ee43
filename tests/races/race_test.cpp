// Code that threads share, for ThreadSanitizer to watch.
#include <gtest/gtest.h>

#include <filesystem>
#include <thread>

#include "analyzers/sources/trace.hpp"
#include "shim/base/containers.hpp"
#include "shim/base/lock.hpp"
#include "tests/unit/written_trace.hpp"
#include "tools/report/selection.hpp"
#include "tracer/reader/pack.hpp"

namespace gputrace {

constinit thread_local shim::ThreadState shim::this_thread{};

namespace {

std::vector<std::string> read_each(const std::vector<Source>& sources, const std::function<void(size_t, Trace)>& use) {
  return read_in_parallel("reading", std::vector<std::string>(sources.size()),
                          [&](size_t index) { use(index, sources[index].read()); });
}

constexpr int kThreads = 4;

template <class Work>
void on_each_thread(Work work) {
  std::atomic<int> ready = 0;
  std::vector<std::jthread> threads(kThreads);
  for (int thread = 0; thread < kThreads; ++thread) {
    threads[thread] = std::jthread([&, thread] {
      for (++ready; ready < kThreads;) std::this_thread::yield();
      work(thread);
    });
  }
}

TEST(WordMap, LosesNoIncrement) {
  static shim::WordMap<uint32_t, 1024> counts;
  on_each_thread([](int) {
    for (uint64_t step = 0; step < 20000; ++step) counts.increment(1 + step % 500);
  });
  for (uint64_t key = 1; key <= 500; ++key) ASSERT_EQ(counts.find(key), 40U * kThreads);
}

TEST(WordMap, PublishesWhatAValuePointsTo) {
  static shim::WordMap<uint64_t*, 1024> map;
  static shim::Arena<1 << 20> arena;
  on_each_thread([](int thread) {
    for (uint64_t step = 0; step < 20000; ++step) {
      const uint64_t key = 1 + step % 300;
      if (thread == 0 && step % 5000 == 0) map.clear_values();
      if (const uint64_t* known = map.find(key)) {
        ASSERT_EQ(*known, key);
      } else if (auto* made = arena.make<uint64_t>()) {
        *made = key;
        ASSERT_TRUE(map.set(key, made));
      }
    }
  });
}

TEST(Cache, NeverGivesAnotherKeysValue) {
  static shim::Cache<64> cache;
  on_each_thread([](int thread) {
    for (uint32_t step = 0; step < 20000; ++step) {
      const uint32_t value = 1 + (step + thread) % 200;
      const uint64_t hash = value * 0x9e3779b97f4a7c15ULL;
      const uint32_t found = cache.find(hash);
      ASSERT_TRUE(found == 0 || found == value);
      cache.set(hash, value);
    }
  });
}

TEST(Lock, HasOneHolderAtATime) {
  static shim::Lock lock;
  int guarded = 0;
  std::atomic<int> held = 0;
  on_each_thread([&](int) {
    for (int step = 0; step < 2000; ++step) {
      if (const shim::Holding holding(lock); holding) ++guarded, held.fetch_add(1, shim::kRelaxed);
    }
  });
  EXPECT_EQ(guarded, held);
  EXPECT_GT(guarded, 0);
}

class SharedTrace : public Written {
 protected:
  void write_events(int32_t thread, uint64_t count) {
    Cursor cursor{};
    for (uint64_t number = 1; number <= count; ++number) write_event(cursor, thread, number);
    writer_.release(cursor, wire::kCallRing);
  }
};

TEST_F(SharedTrace, WritersLapEachOtherAndTheReaders) {
  const std::vector<Source> sources(4, source());
  const std::jthread readers([&](const std::stop_token& stop) {
    do {
      read_each(sources, [](size_t, const Trace& trace) {
        EXPECT_FALSE(trace.damaged);
        for (const Event* event : trace.calls) ASSERT_EQ(event->payload<wire::Block>().stream, event->begin);
      });
    } while (!stop.stop_requested());
  });
  on_each_thread([&](int thread) { write_events(thread, 20000); });
  const Trace trace = source().read();
  EXPECT_EQ(trace.calls.size() + trace.header.rings[wire::kCallRing].overwritten_records, 20000U * kThreads);
}

TEST_F(SharedTrace, DefinitionsNeverOverlap) {
  std::vector<std::pair<wire::Id, std::string>> made[kThreads];
  on_each_thread([&](int thread) {
    for (size_t number = 0;; ++number) {
      const std::string text(1 + number % 20, static_cast<char>('a' + thread));
      const wire::Id id = writer_.define(wire::Text{}, text);
      if (id == 0) return;
      made[thread].emplace_back(id, text);
    }
  });
  const Trace trace = source().read();
  EXPECT_EQ(trace.header.dropped[wire::kDropDefinition], uint64_t{kThreads});
  for (const auto& own : made) {
    for (const auto& [id, text] : own) ASSERT_EQ(trace.text(id), text);
  }
}

TEST_F(SharedTrace, ThePoolReadsEachSourceOnceAndReportsInOrder) {
  write_events(1, 100);
  std::vector<Source> sources(64, source());
  for (const int index : {5, 40, 41}) sources[index].path = folder_ / ("absent" + std::to_string(index));
  std::vector<size_t> calls(sources.size());
  const std::vector<std::string> problems = read_each(sources, [&](size_t index, Trace trace) {
    trace.keep_latest(50, 50);
    pack_entry(trace);
    calls[index] += import_trace(std::move(trace), {50, 50, 50})->calls.size();
  });
  EXPECT_EQ(std::count(calls.begin(), calls.end(), 50), 61);
  ASSERT_EQ(problems.size(), 3U);
  EXPECT_TRUE(contains(problems[0], "absent5") && contains(problems[2], "absent41"));
  EXPECT_THROW(read_each(sources, [](size_t, const Trace&) { throw std::length_error("any"); }), std::length_error);
}

}  // namespace
}  // namespace gputrace
