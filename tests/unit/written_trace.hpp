// A fixture with a real trace file of the smallest size.
#pragma once

#include <gtest/gtest.h>

#include <filesystem>

#include "tracer/reader/catalogue.hpp"
#include "tracer/writer/run_identity.hpp"
#include "tracer/writer/trace_folder.hpp"

namespace gputrace {

class Written : public testing::Test {
 protected:
  void SetUp() override {
    std::string pattern = testing::TempDir() + "gputrace-XXXXXX";
    folder_ = mkdtemp(pattern.data());
    ASSERT_TRUE(writer_.start(TraceWriter::kSmallestSize));
    identify_process(writer_.header().identity);
    ASSERT_EQ(TraceFolder(folder_.string(), writer_.header().identity).create(writer_, Extent::kFull, {}), 0);
  }
  void TearDown() override { std::filesystem::remove_all(folder_); }

  // Every field of the payload repeats the number, so a torn event shows.
  void write_event(Cursor& cursor, int32_t thread, uint64_t number) {
    constexpr size_t kSize = sizeof(wire::Event) + sizeof(wire::Block);
    char* place = writer_.reserve(cursor, wire::kCallRing, kSize);
    ASSERT_NE(place, nullptr);
    auto* event = new (place) wire::Event{kSize, wire::Kind::kAllocate, 0, 0, 0, 0, thread, {}, number, number};
    new (event + 1) wire::Block{number, number, number};
    cursor.commit(kSize);
  }

  Source source() const { return find_traces({folder_}).runs.at(0).sources.at(0); }
  Trace read() const { return source().read(); }

  std::filesystem::path folder_;
  TraceWriter writer_;
};

}  // namespace gputrace
