// Four ranks train for a few steps. In one of them, rank 1 has one metric more than the others.
#include <nccl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "support.cuh"

constexpr int kRanks = 4;

void train(int rank, ncclUniqueId id) {
  float* gradients = floats_on(rank);
  float* metrics = floats_on(rank);
  ncclComm_t comm;
  CHECK(ncclCommInitRank(&comm, kRanks, id, rank));
  for (int step = 0; step < 6; ++step) {
    scale<<<1, 256>>>(gradients, gradients, 256);
    CHECK(ncclAllReduce(gradients, gradients, 256, ncclFloat, ncclSum, comm, nullptr));
    const int metric_count = rank == 1 && step == 3 ? 11 : 10;
    CHECK(ncclAllReduce(metrics, metrics, metric_count, ncclFloat, ncclSum, comm, nullptr));
    CHECK(cudaStreamSynchronize(nullptr));
  }
  CHECK(ncclCommDestroy(comm));
}

int main() {
  int ids[2];
  if (pipe(ids) != 0) return 1;
  for (int rank = 0; rank < kRanks; ++rank) {
    if (fork() != 0) continue;
    ncclUniqueId id;
    if (rank == 0) CHECK(ncclGetUniqueId(&id));
    for (int other = 1; rank == 0 && other < kRanks; ++other) CHECK(write(ids[1], &id, sizeof id) != sizeof id);
    if (rank != 0) CHECK(read(ids[0], &id, sizeof id) != sizeof id);
    train(rank, id);
    return 0;
  }
  while (wait(nullptr) > 0) {
  }
}
