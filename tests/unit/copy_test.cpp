#include <gtest/gtest.h>
#include <sys/mman.h>

#include <filesystem>
#include <random>

#include "tracer/copy/mirror.hpp"
#include "tracer/inspect/mounts.hpp"
#include "tracer/reader/catalogue.hpp"
#include "tracer/writer/trace_writer.hpp"

namespace gputrace {
namespace {

constexpr uint64_t kSize = 1 << 20, kPage = 4096, kPlenty = kSize;

// Its writer is on another host, and its files are in memory.
class Copied : public testing::Test {
 protected:
  void SetUp() override {
    ASSERT_TRUE(writer_.start(kSize));
    ASSERT_EQ(writer_.move_to(original_.get(), Extent::kFull), 0);
    set_field(writer_.header().identity.boot_id, "another");
    mirror_.emplace(reinterpret_cast<char*>(&writer_.header()), kSize);
  }

  void write_events(Cursor& cursor, int count, int32_t thread = 1) {
    constexpr size_t kEvent = sizeof(wire::Event) + sizeof(wire::Block);
    for (; count > 0; --count) {
      const uint64_t number = ++written_;
      last_ = new (writer_.reserve(cursor, wire::kCallRing, kEvent))
          wire::Event{kEvent, wire::Kind::kAllocate, 0, 0, 0, 0, thread, {}, number, number};
      new (last_ + 1) wire::Block{number, number, number};
      cursor.commit(kEvent);
    }
  }

  // Returns the whole file.
  std::string update(uint64_t budget = kPlenty, bool writer_gone = false) {
    EXPECT_EQ(mirror_->update(copy_.get(), budget, writer_gone), 0);
    std::string bytes(kSize, '\0');
    EXPECT_EQ(pread(copy_.get(), bytes.data(), kSize, 0), static_cast<ssize_t>(kSize));
    return bytes;
  }

  static Trace read(const std::string& bytes) {
    const Descriptor file(memfd_create("seen", 0));
    EXPECT_EQ(write_fully(file.get(), bytes.data(), bytes.size(), 0), 0);
    const std::string path = "/proc/self/fd/" + std::to_string(file.get());
    return Source{path, parse_header(path, bytes)}.read();
  }

  static void expect_whole_and_unbroken(const Trace& trace) {
    for (size_t i = 0; i < trace.calls.size(); ++i) {
      ASSERT_EQ(trace.calls[i]->begin, trace.calls[0]->begin + i);
      ASSERT_EQ(trace.calls[i]->payload<wire::Block>().address, trace.calls[i]->begin);
    }
  }

  const Descriptor original_{memfd_create("original", 0)}, copy_{memfd_create("copy", 0)};
  TraceWriter writer_;
  std::optional<Mirror> mirror_;
  Cursor cursor_{};
  wire::Event* last_ = nullptr;
  uint64_t written_ = 0;
};

TEST_F(Copied, OnlyWhatChangedIsWritten) {
  writer_.define(wire::Text{}, std::string(20000, 'x'));
  write_events(cursor_, 3000);
  update();
  const std::string blank(kSize, '\0');
  ASSERT_EQ(write_fully(copy_.get(), blank.data(), kSize, 0), 0);
  last_->result = 7;
  const std::string bytes = update();
  size_t pages = 0;
  for (uint64_t offset = 0; offset < kSize; offset += kPage)
    pages += bytes.compare(offset, kPage, blank, 0, kPage) != 0;
  EXPECT_EQ(pages, 2U);
}

TEST_F(Copied, AResultThatCameLaterArrives) {
  write_events(cursor_, 1);
  last_->result = wire::kNotReturned;
  EXPECT_FALSE(read(update()).calls.back()->returned());
  last_->result = 0;
  EXPECT_TRUE(read(update()).calls.back()->returned());
}

TEST_F(Copied, ASmallBudgetGoesToTheNewestAndTheRestFollows) {
  write_events(cursor_, 3000);
  for (size_t before = 0; before < 3000;) {
    const Trace trace = read(update(4 * kPage));
    expect_whole_and_unbroken(trace);
    ASSERT_GT(trace.calls.size(), before);
    ASSERT_LE(trace.calls.size(), before + 4 * kPage / last_->size);
    before = trace.calls.size();
    EXPECT_EQ(trace.calls.back()->begin, 3000U);
    EXPECT_EQ(trace.header.rings[wire::kCallRing].overwritten_records, 3000 - before);
    EXPECT_EQ(trace.complete_since, before < 3000 ? trace.calls.front()->begin : 0);
    EXPECT_EQ(mirror_->caught_up(), before == 3000);
  }
}

TEST_F(Copied, AnIdleThreadsLastCallArrivesWhateverTheBudget) {
  Cursor idle{};
  write_events(idle, 1, 2);
  write_events(cursor_, 50000);
  EXPECT_EQ(read(update(kPage)).calls.front()->thread, 2);
}

// The header is written last, so a reader can meet the old one with any mix of what follows, to the byte.
TEST_F(Copied, AnyPartOfAnUpdateLeavesATraceWithoutTearsOrHoles) {
  std::mt19937 random(1);
  std::string before = update();
  size_t seen = 0;
  for (int round = 0; round < 60; ++round) {
    write_events(cursor_, random() % (round % 10 == 0 ? 20000 : 1500));
    const std::string after = update(round % 3 == 0 ? 8 * kPage : kPlenty);
    std::string mixed = before;
    for (uint64_t offset = kPage; offset < kSize; offset += kPage) {
      const size_t arrived = random() % 8 == 0 ? random() % kPage : random() % 2 * kPage;
      mixed.replace(offset, arrived, after, offset, arrived);
    }
    const Trace trace = read(mixed);
    EXPECT_FALSE(trace.damaged);
    expect_whole_and_unbroken(trace);
    seen += trace.calls.size();
    EXPECT_EQ(read(after).calls.back()->begin, written_);
    before = after;
  }
  EXPECT_GT(seen, 10000U);
}

TEST_F(Copied, DamageToAFinishedCopyShows) {
  write_events(cursor_, 10);
  std::string bytes = update(kPlenty, true);
  EXPECT_FALSE(read(bytes).damaged);
  ++bytes[writer_.header().rings[wire::kCallRing].region.offset + 100];
  EXPECT_TRUE(read(bytes).damaged);
}

TEST_F(Copied, AFailedUpdateIsMadeUpFor) {
  write_events(cursor_, 10);
  update();
  write_events(cursor_, 1000);
  EXPECT_EQ(mirror_->update(-1, kPlenty, false), EBADF);
  EXPECT_EQ(read(update()).calls.size(), 1010U);
}

TEST_F(Copied, TheWriterCountsAsAliveOnlyWhileTheCopyIsRenewed) {
  std::string bytes = update();
  wire::CopyHeader copy{};
  memcpy(&copy, bytes.data(), sizeof copy);
  EXPECT_EQ(read(bytes).liveness, Liveness::kAlive);
  EXPECT_EQ(read(bytes).read_ns, copy.copied_ns);
  copy.copied_ns -= 60'000'000'000;
  copy.checksum = wire::checksum_of(copy);
  memcpy(bytes.data(), &copy, sizeof copy);
  EXPECT_EQ(read(bytes).liveness, Liveness::kUnknown);
  EXPECT_EQ(read(update(kPlenty, true)).liveness, Liveness::kEnded);
}

std::string mount(const std::string& point, const std::string& type) {
  return "36 35 98:0 / " + point + " rw,noatime shared:1 master:2 - " + type + " server:/export rw\n";
}

TEST(Mounts, WhateverIsNotKnownToBeLocalIsRemote) {
  for (const char* type : {"nfs", "nfs4", "lustre", "gpfs", "cifs", "smb3", "ceph", "beegfs", "wekafs", "9p", "fuse",
                           "fuse.gcsfuse", "virtiofs", "autofs", "ext"}) {
    const std::string table = mount("/", "ext4") + mount("/my\\040data", type);
    const Mounts mounts(table);
    EXPECT_FALSE(mounts.is_local("/my data")) << type;
    EXPECT_FALSE(mounts.is_local("/absent/..//./my data/run/trace.bin")) << type;
    EXPECT_TRUE(mounts.is_local("/my data2/trace.bin")) << type;
  }
}

TEST(Mounts, ThePathMayNotEvenPassThroughARemoteOne) {
  const std::string table = mount("/a", "nfs") + mount("/a/b", "tmpfs") + mount("/c", "autofs") + mount("/c", "xfs");
  const Mounts mounts(table);
  EXPECT_FALSE(mounts.is_local("/a/b/trace.bin"));
  EXPECT_FALSE(mounts.is_local("/a/../trace.bin"));
  EXPECT_TRUE(mounts.is_local("/c/trace.bin"));
}

TEST(Mounts, ADisklessNodeStillHasLocalPlaces) {
  const std::string table = mount("/dev/shm", "tmpfs") + mount("/", "nfs");
  EXPECT_TRUE(Mounts(table).is_local("/dev/shm/folder"));
  EXPECT_FALSE(Mounts(table).is_local("/tmp/folder"));
}

TEST(Mounts, LinksAreFollowed) {
  std::string pattern = testing::TempDir() + "gputrace-XXXXXX";
  const std::filesystem::path folder = std::filesystem::canonical(mkdtemp(pattern.data()));
  std::filesystem::create_symlink("/net/me", folder / "far");
  std::filesystem::create_symlink("far/run", folder / "near");
  std::filesystem::create_symlink("loop", folder / "loop");
  const std::string table = mount("/net", "nfs");
  EXPECT_FALSE(Mounts(table).is_local((folder / "near/trace.bin").string()));
  EXPECT_TRUE(Mounts(table).is_local((folder / "loop/trace.bin").string()));
  std::filesystem::remove_all(folder);
}

}  // namespace
}  // namespace gputrace
