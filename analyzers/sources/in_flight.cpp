#include "analyzers/sources/in_flight.hpp"

#include <algorithm>
#include <set>

namespace gputrace {
namespace {

constexpr size_t kMostKernels = 64;
constexpr size_t kMostLaunchesSearched = 4096;

class InFlight {
 public:
  InFlight(const Trace& trace, const StreamOrder& order, Process& process)
      : trace_(trace), order_(order), process_(process), on_stream_(order.streams().size()) {}

  void add_batches(const std::vector<Queued>& queue, size_t most) {
    std::map<std::pair<uint64_t, size_t>, std::vector<const Queued*>> by_start;
    for (const Queued& queued : queue) {
      const bool is_pending =
          queued.issued_by != nullptr && !queued.released && !order_.finished.covers(queued.stream, queued.ticks());
      if (is_pending) by_start[{queued.ticks(), queued.stream}].push_back(&queued);
    }
    // With very many, the two ends of the queue say most: where it may be stuck, and what the host is waiting for.
    size_t position = 0;
    for (const auto& [start, operations] : by_start) {
      const bool is_near_an_end = position < most / 2 || by_start.size() - position <= most / 2;
      if (is_near_an_end) add_batch(operations);
      ++position;
    }
  }

  void add_wait(OpenWait open) {
    Wait& wait = open.wait;
    wait.batches = last_batches(open.horizon);
    wait.kernels = unfinished_kernels(open.horizon);
    for (size_t stream = 0; stream < on_stream_.size(); ++stream) {
      if (on_stream_[stream].empty()) continue;
      const Entry& last = on_stream_[stream].back();
      if (open.issuing != nullptr) add_issued(*open.issuing, stream, wait);
      if (may_wait_for(open, stream) && !open.horizon.covers(stream, last.ticks) &&
          process_.batches[last.index].enqueued)
        wait.maybe_batches.push_back(last.index);
    }
    if (wait.kind == WaitKind::kGpu) add_batches_of_lost_order(open.horizon, wait);
    if (open.order_is_unknown && wait.kernels.empty())
      wait.kernels = unfinished_kernels(order_.whole_device(wait.device, UINT64_MAX));
    // A kernel is not to blame for the time that it stood in the queue.
    if (wait.kind == WaitKind::kGpu && wait.batches.empty() && wait.maybe_batches.empty() && !wait.kernels.empty()) {
      wait.since_ns = std::max(wait.since_ns, open.held_up_until_ns);
      wait.seen_ns = std::max(wait.seen_ns, wait.since_ns);
    }
    // A poll of work that is not known, or is NCCL's own, says nothing.
    const bool is_about_nothing = wait.kind == WaitKind::kGpu && wait.grip != Grip::kBlocked && wait.batches.empty() &&
                                  wait.maybe_batches.empty() && wait.kernels.empty();
    if (!is_about_nothing) process_.waits.push_back(std::move(wait));
  }

 private:
  struct Entry {
    uint64_t ticks;
    size_t index;
  };

  void add_batch(const std::vector<const Queued*>& operations) {
    const Queued& first = *operations.front();
    Horizon start = *first.after;
    start.reach(first.stream, first.ticks());
    Batch batch{.enqueued = first.enqueued, .behind = last_batches(start), .kernel_ahead = last_kernel(start)};
    batch.has_lost_order = first.ticks() < trace_.complete_since;
    for (const Queued* queued : operations)
      batch.items.push_back({queued->member->id, operation_of(trace_, *queued->event)});
    on_stream_[first.stream].push_back({first.ticks(), process_.batches.size()});
    process_.batches.push_back(std::move(batch));
  }

  void add_issued(const Event& call, size_t stream, Wait& wait) const {
    const auto found = std::ranges::lower_bound(on_stream_[stream], call.begin, {}, &Entry::ticks);
    if (found != on_stream_[stream].end() && found->ticks == call.begin) wait.batches.push_back(found->index);
  }

  // Collectives stay in a trace for longer than the events that made other streams wait for them.
  void add_batches_of_lost_order(const Horizon& horizon, Wait& wait) const {
    for (size_t stream = 0; stream < on_stream_.size(); ++stream) {
      const auto later = std::ranges::lower_bound(on_stream_[stream], trace_.complete_since, {}, &Entry::ticks);
      if (order_.streams()[stream].device() != wait.device || later == on_stream_[stream].begin()) continue;
      const Entry& last = later[-1];
      if (!horizon.covers(stream, last.ticks) && process_.batches[last.index].enqueued &&
          std::ranges::count(wait.maybe_batches, last.index) == 0)
        wait.maybe_batches.push_back(last.index);
    }
  }

  bool may_wait_for(const OpenWait& open, size_t index) const {
    const StreamOrder::Stream& stream = order_.streams()[index];
    if (stream.device() != open.wait.device) return false;
    return open.order_is_unknown || (open.through_legacy && !stream.blocking.has_value());
  }

  std::vector<size_t> last_batches(const Horizon& horizon) const {
    std::vector<size_t> batches;
    for (size_t stream = 0; stream < on_stream_.size(); ++stream) {
      const auto later = std::ranges::lower_bound(on_stream_[stream], horizon.at(stream), {}, &Entry::ticks);
      if (later != on_stream_[stream].begin()) batches.push_back(later[-1].index);
    }
    return batches;
  }

  std::span<const Event* const> unfinished_launches(size_t stream, const Horizon& horizon) const {
    const std::vector<const Event*>& launches = order_.streams()[stream].launches;
    const auto end = std::ranges::lower_bound(launches, horizon.at(stream), {}, &Event::begin);
    return {std::ranges::lower_bound(launches.begin(), end, order_.finished.at(stream), {}, &Event::begin), end};
  }

  Work work_of(const Event& launch) const {
    return {launch.kind == wire::Kind::kLaunch ? launch.payload<wire::Launch>().kernel : 0, site_of(launch.site),
            trace_.time_ns(launch.begin),
            launch.kind == wire::Kind::kGraphLaunch ? launch.payload<wire::Handles>().detail : 0};
  }

  std::optional<Work> last_kernel(const Horizon& horizon) const {
    const Event* last = nullptr;
    for (size_t stream = 0; stream < on_stream_.size(); ++stream) {
      const auto launches = unfinished_launches(stream, horizon);
      if (!launches.empty() && (last == nullptr || launches.back()->begin > last->begin)) last = launches.back();
    }
    return last != nullptr ? std::optional(work_of(*last)) : std::nullopt;
  }

  std::vector<Work> unfinished_kernels(const Horizon& horizon) const {
    std::vector<Work> works;
    std::set<uint32_t> seen;
    for (size_t stream = 0; stream < on_stream_.size(); ++stream) {
      const auto launches = unfinished_launches(stream, horizon);
      for (const Event* launch : launches.last(std::min(launches.size(), kMostLaunchesSearched))) {
        const Work work = work_of(*launch);
        if (works.size() < kMostKernels && seen.insert(work.kernel).second) works.push_back(work);
      }
    }
    std::ranges::sort(works, {}, &Work::launched_ns);
    return works;
  }

  const Trace& trace_;
  const StreamOrder& order_;
  Process& process_;
  std::vector<std::vector<Entry>> on_stream_;
};

}  // namespace

void add_work_in_flight(const Trace& trace, const StreamOrder& order, const std::vector<Queued>& queue,
                        std::vector<OpenWait> waits, size_t most_batches, Process& process) {
  InFlight in_flight(trace, order, process);
  // Others may be waiting for operations that are queued here, even if this process waits for nothing.
  in_flight.add_batches(queue, most_batches);
  for (OpenWait& wait : waits) in_flight.add_wait(std::move(wait));
}

}  // namespace gputrace
