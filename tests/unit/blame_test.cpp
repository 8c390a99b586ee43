#include <gtest/gtest.h>

#include "analyzers/knowledge/installed_code.hpp"
#include "analyzers/knowledge/knowledge.hpp"
#include "tests/unit/built_job.hpp"

namespace gputrace {
namespace {

// All but `absent` call a collective at that second, and wait for it.
BuiltJob waiting_for(int absent, int size, double second) {
  BuiltJob job(size);
  for (int rank = 0; rank < size; ++rank) {
    if (rank == absent) continue;
    job.call(rank, second);
    job.synchronise(rank, second);
  }
  return job;
}

TEST(Waits, AShortOneIsNothing) { EXPECT_EQ(waiting_for(1, 3, 197).verdict(), "nothing; running"); }

TEST(Waits, ALongOneIsAWarningWhileItIsOpen) {
  EXPECT_EQ(waiting_for(1, 3, 110).verdict(), "missing-rank warning probable: 1 over 0, 2; running");
}

TEST(Waits, AStopFromOutsideProvesNoHang) {
  BuiltJob job = waiting_for(1, 3, 110);
  job.launcher_stops_the_rest(190);
  EXPECT_EQ(job.verdict(), "missing-rank warning probable: 1 over 0, 2; interrupted");
}

TEST(Waits, ATimeoutDoes) {
  BuiltJob job = waiting_for(1, 3, 110);
  job.abort(0, 170, BuiltJob::kWatchdog);
  job.launcher_stops_the_rest(171);
  EXPECT_EQ(job.verdict(), "missing-rank error proven: 1 over 0, 2; hung");
}

TEST(Waits, ARankWithoutATraceIsNotAccused) {
  BuiltJob job = waiting_for(1, 3, 110);
  job.lose(1);
  EXPECT_EQ(job.verdict(), "missing-rank warning probable: nobody over 0, 2; running");
}

TEST(Waits, AWaitOfUnknownLengthIsNeverClean) {
  BuiltJob job = waiting_for(1, 2, 110);
  for (const int rank : {0, 1}) job.rank(rank).state = State::kKilled;
  EXPECT_EQ(job.verdict(), "inconclusive; unknown");
}

TEST(Waits, NorIsOneThatWasKilledAMomentAgo) {
  BuiltJob job = waiting_for(1, 2, 199);
  for (const int rank : {0, 1}) job.rank(rank).state = State::kKilled;
  EXPECT_EQ(job.verdict(), "inconclusive; unknown");
}

TEST(Waits, AKernelHoldsUpItsRankAndThoseWhoWaitForThat) {
  BuiltJob job = waiting_for(1, 3, 110);
  job.launch(1, 109, "solve");
  job.synchronise(1, 109);
  EXPECT_EQ(job.verdict(), "stalled-kernel warning probable: 1 over 0, 2; running");
}

TEST(Waits, AKernelThatTrapsAfterWaitingForAPeerIsAVictim) {
  BuiltJob job(2);
  job.launch(0, 110, "_ZN7deep_ep9intranode15notify_dispatchEv");
  Wait& wait = job.synchronise(0, 110);
  wait.failed = true;
  wait.is_open = false;
  wait.seen_ns = BuiltJob::at(180);
  job.rank(0).calls.push_back({.kind = CallKind::kSynchronize,
                               .result = cuda_result::kLaunchFailure,
                               .begin_ns = wait.since_ns,
                               .end_ns = wait.seen_ns});
  job.exit(0, 180.5, 1);
  job.launcher_stops_the_rest(181);
  EXPECT_EQ(job.verdict(), "missing-rank error probable: 1 over 0; hung");
}

TEST(Waits, SendsMakeACycleOnlyIfTheyMayNotFitInNcclsBuffers) {
  const auto both_send_first = [](uint64_t bytes) {
    BuiltJob job(2);
    for (const int rank : {0, 1}) {
      job.call(rank, 110, OperationKind::kSend, bytes, 1 - rank);
      job.call(rank, 111, OperationKind::kReceive, bytes, 1 - rank);
      job.synchronise(rank, 111);
    }
    return job.verdict();
  };
  EXPECT_EQ(both_send_first(512 << 10), "stalled-collective warning probable: nobody over 0-1; running");
  EXPECT_EQ(both_send_first(8 << 20), "deadlock warning probable: nobody over 0-1; running");
  EXPECT_EQ(both_send_first(256 << 20), "deadlock error proven: nobody over 0-1; hung");
}

TEST(Endings, AnAbortWithWorkInFlightIsTheRanksOwn) {
  BuiltJob job = waiting_for(1, 2, 110);
  job.call(1, 110);
  job.abort(1, 150, job.rank(1).pid);
  job.launcher_stops_the_rest(151);
  EXPECT_EQ(job.verdict(), "dead-rank error proven: 1 over 0; failed");
}

TEST(Endings, ABrokenConnectionFollowsThePeersDeath) {
  for (const bool peer_died : {true, false}) {
    BuiltJob job = waiting_for(-1, 3, 110);
    if (peer_died) job.die(2, 111, SIGKILL);
    job.rank(0).calls.push_back({.kind = CallKind::kCommunicatorError,
                                 .api = Api::kNccl,
                                 .result = nccl_result::kSystemError,
                                 .begin_ns = BuiltJob::at(112)});
    job.exit(0, 113, 1);
    job.launcher_stops_the_rest(114);
    EXPECT_EQ(job.verdict(), peer_died ? "dead-rank error proven: 2 over 0-1; failed"
                                       : "network-error error proven: 0 over 1-2; failed");
  }
}

TEST(Endings, OnlyATimeoutBetweenRanksMakesAVictim) {
  for (const bool is_gloos : {true, false}) {
    BuiltJob job(2);
    job.raise(0, 150, "RuntimeError",
              is_gloos ? "[gloo/transport/tcp/unbound_buffer.cc:78] Timed out waiting 30000ms"
                       : "DataLoader timed out after 30 seconds");
    job.launcher_stops_the_rest(151);
    EXPECT_EQ(job.verdict(),
              is_gloos ? "missing-rank error probable: 1 over 0; hung" : "dead-rank error proven: 0 over 1; failed");
  }
}

TEST(Disagreements, OneOnASharedLineStandsEvenIfARankHadAlreadyAborted) {
  BuiltJob job(3);
  for (const int rank : {0, 1, 2}) {
    job.call(rank, 110 + rank, OperationKind::kAllReduce, rank == 2 ? 11 : 10);
    job.abort(rank, 110.5 + rank, job.rank(rank).pid);
  }
  EXPECT_TRUE(job.verdict().starts_with("collective-mismatch error proven: 2 over"));
}

TEST(Disagreements, ATieIsDecidedByEarlierStepsOrNotAtAll) {
  for (const int earlier_steps : {0, 3}) {
    BuiltJob job(2);
    for (const int rank : {0, 1}) {
      double second = 110;
      for (int step = 0; step <= earlier_steps; ++step) {
        for (const uint64_t count : {10, 20, 30}) {
          const bool is_skipped = rank == 0 && step == earlier_steps && count == 20;
          if (!is_skipped) job.call(rank, ++second, OperationKind::kAllReduce, count);
        }
      }
      job.synchronise(rank, second);
    }
    EXPECT_EQ(job.verdict(), earlier_steps == 0 ? "collective-mismatch error proven: nobody over 0-1; hung"
                                                : "collective-mismatch error probable: 0 over 1; hung");
  }
}

TEST(Endings, TheMinorityIsAccusedWhenSomeRanksFinishAndOthersGoOn) {
  BuiltJob one_leaves = waiting_for(1, 3, 110);
  one_leaves.exit(1, 109, 0);
  EXPECT_EQ(one_leaves.verdict(), "dead-rank error proven: 1 over 0, 2; hung");

  BuiltJob one_goes_on(3);
  one_goes_on.call(1, 110);
  one_goes_on.synchronise(1, 110);
  for (const int rank : {0, 2}) one_goes_on.exit(rank, 109, 0);
  EXPECT_EQ(one_goes_on.verdict(), "dead-rank error probable: 1 over nobody; hung");
}

TEST(Endings, ATimeoutDoesNotHideAnEarlierKill) {
  BuiltJob job = waiting_for(1, 3, 110);
  job.die(1, 109, SIGKILL);
  job.launcher().child_events.push_back({ChildEvent::Kind::kEndedForHang, 100, SIGTERM, BuiltJob::at(170)});
  job.launcher_stops_the_rest(170);
  EXPECT_EQ(job.verdict(), "dead-rank error proven: 1 over 0, 2; hung");
}

TEST(Endings, RayDismissesItsActorsWithStatusOne) {
  for (const bool is_ray : {true, false}) {
    BuiltJob job(2);
    for (const int rank : {0, 1}) {
      job.rank(rank).program = is_ray ? "/env/ray/_private/workers/default_worker.py" : "train.py";
      job.exit(rank, 150, 1);
    }
    EXPECT_EQ(job.verdict(),
              is_ray ? "nothing; succeeded" : "unexplained-failure error proven: 0-1 over nobody; failed");
  }
}

TEST(Endings, TheFirstFailureIsFoundAcrossSkewedClocks) {
  BuiltJob job(3);
  job.raise(0, 152, "KeyError", "later");
  // This host's clock is a minute ahead.
  job.rank(1).host = "other";
  job.rank(1).members.front().created_ns += 60 * kSecond;
  job.raise(1, 210, "ValueError", "first");
  job.launcher_stops_the_rest(153);
  EXPECT_EQ(job.verdict(), "dead-rank error proven: 1 over 2; failed");
}

TEST(DuplicateGpu, MigInstancesOfOneGpuAreOneGpuToAnOlderNccl) {
  for (const int version : {22809, 23000}) {
    BuiltJob job(2);
    for (const int rank : {0, 1}) {
      Process& process = job.rank(rank);
      process.devices = {
          {.ordinal = 0, .partition = true, .uuid = fmt::format("MIG-{}", rank), .pci_bus_id = "0000:17:00.0"}};
      process.stacks.libraries[1] = {"/lib/libnccl.so.2", "", version};
      process.members.front().device = 0;
      process.members.front().error = nccl_result::kInvalidUsage;
      job.exit(rank, 102, 1);
    }
    EXPECT_EQ(job.verdict().starts_with("duplicate-gpu error proven: 0-1"), version < 23000);
  }
}

TEST(Knowledge, AMeaningSurvivesRedaction) {
  const std::string message = "[/secret/gloo/transport/tcp/pair.cc:534] Connection closed by peer [10.1.2.3]:4567";
  Process process;
  process.exceptions = {{.type = "RuntimeError", .message = redacted_message(message)}};
  EXPECT_FALSE(contains(process.exceptions[0].message, "secret") || contains(process.exceptions[0].message, "10.1"));
  Knowledge().apply(process);
  EXPECT_TRUE(process.exceptions[0].means(Meaning::kConnectionLost) &&
              process.exceptions[0].means(Meaning::kFromGlooOrStore));
  EXPECT_EQ(process.exceptions[0].message, "");
}

TEST(Knowledge, CodeIsKnownAsInstalledWhereverItLies) {
  for (const char* path :
       {"/scratch/deps/torch/nn/modules/linear.py", "/scratch/deps/_pytest/python.py", "/env/bin/pytest",
        "/scratch/cache/ab/cabcdefghijklmnopqrstuvwxyz234567abcdefghijklmnopqrs.py"})
    EXPECT_TRUE(is_installed(path)) << path;
  for (const char* path : {"/home/me/torch/train.py", "/home/me/bin/train", "/home/me/tests/test_model.py"})
    EXPECT_FALSE(is_installed(path)) << path;
  EXPECT_TRUE(is_system_library("/opt/conda/envs/a/lib/libstdc++.so.6"));
}

}  // namespace
}  // namespace gputrace
