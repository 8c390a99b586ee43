#include "tracer/reader/attempts.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <random>
#include <string>

namespace gputrace {
namespace {

constexpr int64_t kEpochSeconds = 1'000'000;

int64_t at(double seconds) { return static_cast<int64_t>((kEpochSeconds + seconds) * 1e9); }

// Ranks that one launcher starts on one host. Unless said otherwise they fail, and their end is seen.
struct Start {
  double from = 0;
  double until = 0;
  uint64_t communicator = 0;
  std::vector<int> ranks = {0, 1};
  int world_size = 2;
  uint64_t rendezvous = 1;
  int restart_count = 0;
  uint64_t host = 1;
  uint64_t parent = 1000;
  double launched = -100;
  bool succeeded = false;
  bool is_seen_to_end = true;
};

class Attempts : public testing::Test {
 protected:
  // Returns the last one.
  Life& add(const Start& start) {
    for (const int rank : start.ranks) {
      lives_.push_back({.host = start.host,
                        .id = lives_.size() + 1,
                        .parent = start.parent,
                        .launched_ns = at(start.launched),
                        .started_ns = at(start.from),
                        .last_alive_ns = at(start.until),
                        .is_seen_to_end = start.is_seen_to_end,
                        .succeeded = start.succeeded,
                        .used_gpu = true,
                        .rank = rank,
                        .world_size = rank >= 0 ? start.world_size : -1,
                        .rendezvous = rank >= 0 ? start.rendezvous : 0,
                        .restart_count = start.restart_count});
      if (start.communicator != 0) lives_.back().communicators = {start.communicator};
    }
    return lives_.back();
  }

  // Such as "0 0 1 1 0-1", in the order in which they were added. The order of the input must not matter.
  std::string numbers() const {
    std::vector<AttemptRange> backwards = assign_attempts({lives_.rbegin(), lives_.rend()});
    std::ranges::reverse(backwards);
    EXPECT_EQ(backwards, assign_attempts(lives_));
    std::string text;
    for (const AttemptRange range : backwards) {
      text += (text.empty() ? "" : " ") + std::to_string(range.first);
      if (range.last != range.first) text += '-' + std::to_string(range.last);
    }
    return text;
  }

  std::vector<Life> lives_;
};

TEST_F(Attempts, RestartCountsKeepTheirNumbers) {
  add({.from = 0, .until = 5, .communicator = 1, .restart_count = 2});
  add({.from = 6, .until = 9, .communicator = 2, .restart_count = 3});
  add({.from = 20, .until = 29, .communicator = 3, .restart_count = 7});
  EXPECT_EQ(numbers(), "2 2 3 3 7 7");
}

TEST_F(Attempts, ARankThatIsTakenAgainBeginsOneWhateverTheVariablesSay) {
  add({.from = 0, .until = 5, .communicator = 1, .restart_count = 1});
  add({.from = 6, .until = 9, .communicator = 2});
  add({.from = 10, .until = 19, .communicator = 3, .ranks = {0, 1, 2}, .world_size = 3, .rendezvous = 2});
  EXPECT_EQ(numbers(), "1 1 2 2 3 3 3");
}

TEST_F(Attempts, NodesMayDisagreeOnTheCount) {
  for (const uint64_t communicator : {0, 1}) {
    lives_.clear();
    add({.from = 0, .until = 5, .communicator = 7});
    add({.from = 6.1, .until = 9, .communicator = communicator, .ranks = {0}, .restart_count = 3});
    add({.from = 6, .until = 9, .communicator = communicator, .ranks = {1}, .host = 2, .parent = 2000});
    EXPECT_EQ(numbers(), "0 0 3 3");
  }
}

TEST_F(Attempts, ClocksMayBeSkewedByMoreThanAnAttemptLasts) {
  for (const double skew : {-7.0, 7.0}) {
    for (const uint64_t communicates : {0, 1}) {
      lives_.clear();
      for (const uint64_t turn : {1, 2, 3}) {
        const double from = 2.0 * static_cast<double>(turn);
        add({.from = from, .until = from + 1, .communicator = communicates * turn, .ranks = {0}});
        add({.from = from + skew,
             .until = from + skew + 1,
             .communicator = communicates * turn,
             .ranks = {1},
             .host = 2,
             .parent = 2000});
      }
      EXPECT_EQ(numbers(), "0 0 1 1 2 2");
    }
  }
}

TEST_F(Attempts, ARequeueMayLandOnHostsWhoseClocksAreBehind) {
  add({.from = 0, .until = 600, .communicator = 1});
  add({.from = 595, .until = 900, .communicator = 2, .rendezvous = 2, .host = 2, .parent = 2000, .launched = 594});
  EXPECT_EQ(numbers(), "0 0 1 1");
}

TEST_F(Attempts, WorldsThatRunTogetherAreOne) {
  add({.from = 0, .until = 2, .communicator = 1});
  add({.from = 1, .until = 3, .communicator = 2, .rendezvous = 2, .parent = 2000});
  add({.from = 0.5, .until = 3, .communicator = 3, .rendezvous = 3, .host = 2, .parent = 3000});
  EXPECT_EQ(numbers(), "0 0 0 0 0 0");
}

TEST_F(Attempts, AWorldThatLostARankIsNotRestartedByAnotherWorld) {
  add({.from = 0, .until = 90, .communicator = 1}).last_alive_ns = at(5);
  add({.from = 10, .until = 90, .communicator = 2, .rendezvous = 2, .parent = 2000});
  EXPECT_EQ(numbers(), "0 0 0 0");
}

TEST_F(Attempts, AServerLivesThroughItsTrainersRestart) {
  add({.from = 0, .until = 90, .communicator = 1, .rendezvous = 2, .parent = 2000});
  add({.from = 1, .until = 5, .communicator = 2});
  add({.from = 6, .until = 80, .communicator = 3});
  EXPECT_EQ(numbers(), "0-1 0-1 0 0 1 1");
}

TEST_F(Attempts, ALeftOverRankStaysInItsOwn) {
  add({.from = 0, .until = 5, .communicator = 1}).last_alive_ns = at(500);
  add({.from = 6, .until = 80, .communicator = 2});
  EXPECT_EQ(numbers(), "0 0 1 1");
}

TEST_F(Attempts, AReplacementJoinsTheSurvivors) {
  add({.from = 0, .until = 5, .communicator = 1, .ranks = {1}});
  add({.from = 0, .until = 90, .communicator = 1, .ranks = {0}});
  add({.from = 6, .until = 90, .ranks = {1}});
  EXPECT_EQ(numbers(), "0 0 0");
  lives_[1].communicators.push_back(2);
  lives_[2].communicators.push_back(2);
  EXPECT_EQ(numbers(), "0 0 0");
}

TEST_F(Attempts, HelpersComeAndGo) {
  const uint64_t rank_1 = add({.from = 0, .until = 50, .communicator = 1}).id;
  for (const uint64_t parent : {rank_1, uint64_t{555}}) {
    add({.from = 1, .until = 2, .ranks = {1}, .parent = parent});
    add({.from = 3, .until = 4, .ranks = {1}, .parent = parent});
  }
  add({.from = 51, .until = 80, .communicator = 2});
  EXPECT_EQ(numbers(), "0 0 0 0 0 0 1 1");
}

TEST_F(Attempts, AnOrphanedHelperStaysWithItsParent) {
  const uint64_t rank_1 = add({.from = 0, .until = 5, .communicator = 1}).id;
  add({.from = 1, .until = 99, .ranks = {1}, .parent = rank_1});
  add({.from = 6, .until = 80, .communicator = 2});
  EXPECT_EQ(numbers(), "0 0 0 1 1");
}

TEST_F(Attempts, AProbeAndACleanUpInTheRanksScriptAreNoRestarts) {
  add({.from = 0, .until = 1, .succeeded = true});
  add({.from = 2, .until = 5, .communicator = 1});
  add({.from = 6, .until = 7, .succeeded = true});
  EXPECT_EQ(numbers(), "0 0 0 0 0 0");
}

TEST_F(Attempts, ARankThatFailsBeforeItsCommunicatorIsOfTheNewStart) {
  add({.from = 0, .until = 5, .communicator = 1});
  add({.from = 5.9, .until = 7, .ranks = {2}, .world_size = 3});
  add({.from = 6, .until = 9, .communicator = 2, .world_size = 3});
  EXPECT_EQ(numbers(), "0 0 1 1 1");
}

TEST_F(Attempts, WithoutRankVariables) {
  add({.from = 0, .until = 5, .communicator = 1, .ranks = {-1, -1}});
  add({.from = 5.9, .until = 7, .ranks = {-1}, .parent = 2000});
  add({.from = 6, .until = 9, .communicator = 2, .ranks = {-1, -1}, .parent = 2000});
  EXPECT_EQ(numbers(), "0 0 1 1 1");
}

TEST_F(Attempts, PlainCommandsRestartOnlyWhenLaunchedAnew) {
  add({.from = 0, .until = 1, .ranks = {-1}});
  add({.from = 2, .until = 3, .ranks = {-1}});
  add({.from = 4, .until = 5, .ranks = {-1}, .launched = 4});
  EXPECT_EQ(numbers(), "0 0 1");
}

TEST_F(Attempts, ALauncherBelongsToAllThatItStarted) {
  const Life launcher = add({.from = 0, .until = 0.5, .ranks = {0}, .rendezvous = 0, .is_seen_to_end = false});
  add({.from = 1, .until = 5, .communicator = 1, .parent = launcher.id});
  add({.from = 6, .until = 9, .communicator = 2, .restart_count = 1, .parent = launcher.id});
  const Life next = add({.from = 20, .until = 30, .ranks = {0}, .rendezvous = 0, .launched = 20});
  add({.from = 21, .until = 29, .communicator = 3, .parent = next.id, .launched = 20});
  EXPECT_EQ(numbers(), "0-1 0 0 1 1 2 2 2");
}

TEST_F(Attempts, ALauncherMaySeemYoungerThanItsFirstChild) {
  const Life launcher = add({.from = 1.01, .until = 9, .ranks = {-1}});
  lives_.back().used_gpu = false;
  add({.from = 1, .until = 1.005, .ranks = {-1}, .parent = launcher.id});
  add({.from = 6, .until = 8, .ranks = {-1}, .restart_count = 1, .parent = launcher.id});
  EXPECT_EQ(numbers(), "0-1 0 1");
}

TEST_F(Attempts, ALauncherBehindAnUntracedWrapperMakesNoAttemptOfItsOwn) {
  add({.from = 0, .until = 10, .ranks = {0}, .rendezvous = 0, .parent = 1999}).used_gpu = false;
  add({.from = 1, .until = 5, .communicator = 1, .restart_count = 3});
  add({.from = 6, .until = 9, .communicator = 2, .restart_count = 4});
  EXPECT_EQ(numbers(), "3-4 3 3 4 4");
}

TEST_F(Attempts, ARestartedContainerUsesTheSamePids) {
  const Life launcher = add({.from = 0, .until = 6, .ranks = {-1}, .launched = 0});
  add({.from = 1, .until = 5, .communicator = 1, .parent = launcher.id, .launched = 0});
  add({.from = 21, .until = 29, .communicator = 2, .parent = launcher.id, .launched = 20});
  EXPECT_EQ(numbers(), "0 0 0 1 1");
}

// Each host has its own clock and agent, ranks die before their communicator, and no variable counts the restarts.
TEST_F(Attempts, RandomCrashLoopsAreNumberedInOrder) {
  for (unsigned seed = 0; seed < 300; ++seed) {
    std::mt19937 random(seed);
    const auto between = [&](double low, double high) { return std::uniform_real_distribution(low, high)(random); };
    const int hosts = 1 + static_cast<int>(random() % 4);
    std::vector<double> skews(hosts);
    std::ranges::generate(skews, [&] { return between(-4, 4); });
    std::vector<AttemptRange> expected;
    lives_.clear();
    double now = 0;
    for (int attempt = 0; attempt < 4; ++attempt) {
      const double length = between(2, 40);
      for (int rank = 0; rank < 2 * hosts; ++rank) {
        const double from = now + skews[rank / 2] + between(0, 0.3);
        const bool dies_early = rank % 2 == 1 && random() % 4 == 0;
        add({.from = from,
             .until = from + (dies_early ? 1 : length),
             .communicator = dies_early ? 0U : attempt + 1U,
             .ranks = {rank},
             .world_size = 2 * hosts,
             .host = static_cast<uint64_t>(rank / 2),
             .parent = 1000U + rank / 2});
        expected.push_back({attempt, attempt});
      }
      now += length + between(0.5, 20);
    }
    ASSERT_EQ(assign_attempts(lives_), expected) << "seed " << seed << ": " << numbers();
  }
}

}  // namespace
}  // namespace gputrace
