// Groups. Every call is part of one, and nothing happens until the outermost ends.
#include <utility>

#include "nccl/communicator.h"

namespace sim {
namespace {

struct Setup {
  Communicator comm;
  std::function<ncclResult_t()> job;
};

struct Batch {
  Communicator comm;
  std::vector<Operation> operations;
};

struct Group {
  std::vector<Setup> setups;
  std::vector<Batch> batches;
  ncclResult_t error = ncclSuccess;

  std::vector<Communicator> communicators() const {
    std::vector<Communicator> all;
    all.reserve(setups.size() + batches.size());
    for (const Setup& setup : setups) all.push_back(setup.comm);
    for (const Batch& batch : batches) all.push_back(batch.comm);
    return all;
  }
};

thread_local int depth = 0;
thread_local Group* open_group = nullptr;  // A pointer, so that it still works while the thread's destructors run.

// Side by side, because they may be ranks that wait for one another.
ncclResult_t run_setups(const std::vector<Setup>& setups) {
  if (setups.size() == 1) return setups[0].job();
  std::atomic<ncclResult_t> result = ncclSuccess;
  std::vector<std::thread> threads;
  threads.reserve(setups.size());
  for (const Setup& setup : setups) {
    threads.emplace_back([&] {
      if (const ncclResult_t error = setup.job()) result = error;
    });
  }
  for (std::thread& thread : threads) thread.join();
  return result;
}

ncclResult_t run(const Group& group) {
  TRY(run_setups(group.setups));
  for (const Batch& batch : group.batches) offer_connections(*batch.comm, batch.operations);
  for (const Batch& batch : group.batches) TRY(wait_for_connections(*batch.comm, batch.operations));
  for (const Batch& batch : group.batches) TRY(launch(batch.comm, batch.operations));
  return ncclSuccess;
}

ncclResult_t run_in_background(const std::shared_ptr<const Group>& group) {
  for (const Communicator& comm : group->communicators()) ++comm->background_jobs;
  std::thread([group] {
    const ncclResult_t result = run(*group);
    for (const Communicator& comm : group->communicators()) {
      if (result != ncclSuccess) comm->async_error = result;
      --comm->background_jobs;
    }
  }).detach();
  return ncclInProgress;
}

}  // namespace

void begin_group() {
  if (depth++ == 0) open_group = new Group;
}

ncclResult_t end_group(bool discard) {
  REQUIRE(depth > 0, InvalidUsage, "ncclGroupEnd: not in a group call.");
  if (--depth > 0) return ncclSuccess;
  const std::shared_ptr<const Group> group(std::exchange(open_group, nullptr));
  if (group->error != ncclSuccess || discard) return group->error;
  const bool blocking = std::ranges::all_of(group->communicators(), [](const auto& comm) { return comm->blocking; });
  return blocking ? run(*group) : run_in_background(group);
}

ncclResult_t fail_group(ncclResult_t error) {
  if (open_group && open_group->error == ncclSuccess) open_group->error = error;
  return error;
}

ncclResult_t submit_setup(Communicator comm, std::function<ncclResult_t()> job) {
  begin_group();
  open_group->setups.push_back({std::move(comm), std::move(job)});
  return end_group();
}

ncclResult_t submit_operation(ncclComm_t comm, const Operation& operation) {
  begin_group();
  auto& batches = open_group->batches;
  auto batch = std::ranges::find(batches, comm, [](const Batch& known) { return known.comm.get(); });
  if (batch == batches.end()) batch = batches.insert(batch, {comm->shared_from_this()});
  batch->operations.push_back(operation);
  return end_group();
}

extern "C" {

ncclResult_t ncclGroupStart() {
  begin_group();
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() { return end_group(); }

ncclResult_t ncclGroupSimulateEnd(ncclSimInfo_t* estimate) {
  if (estimate) estimate->estimatedTime = 10;
  return end_group(true);
}

}  // extern "C"
}  // namespace sim
