#include "tools/report/reading.hpp"

#include <set>

#include "analyzers/sources/trace.hpp"
#include "tools/watch/call_activity.hpp"

namespace gputrace {
namespace {

constexpr Tail kShortestTail{192, 96};

Tail first_tail(Effort effort, size_t processes) {
  constexpr size_t kMostReadWhole = 32, kCallsOfJob = 4'000'000;
  if (effort == Effort::kGlance) return kShortestTail;
  if (effort == Effort::kWhole || processes <= kMostReadWhole) return {};
  const size_t calls = std::max(kCallsOfJob / processes, kShortestTail.calls);
  return {calls, calls / 2};
}

class JobReader {
 public:
  JobReader(const std::vector<Source>& sources, Effort effort, SightingCache* cache)
      : sources_(sources), effort_(effort), cache_(cache), processes_(sources.size()), is_shortened_(sources.size()) {}

  Reading read() {
    std::vector<std::string> paths;
    std::ranges::transform(sources_, std::back_inserter(paths), &Source::path);
    const Tail tail = first_tail(effort_, sources_.size());
    std::vector<std::string> problems =
        read_in_parallel("reading trace", paths, [&](size_t index) { read_one(index, tail); });
    // While a job runs, a disagreement is seen as it happens, and its report can look further back.
    const std::set<uint64_t> parted = cache_ == nullptr ? communicators_that_parted_earlier() : std::set<uint64_t>();
    if (!parted.empty()) {
      read_in_parallel("reading trace again", paths, [&](size_t index) {
        const auto has_parted = [&](const Member& member) { return parted.contains(member.identity); };
        if (is_shortened_[index] != 0 && processes_[index] &&
            std::ranges::any_of(processes_[index]->members, has_parted))
          read_one(index,
                   sources_[index].pack_offset != 0 ? Tail{} : Tail{std::max<size_t>(tail.calls, 8192), Tail::kAll});
      });
    }
    std::erase(processes_, nullptr);
    return {std::move(processes_), std::move(problems)};
  }

 private:
  void read_one(size_t index, Tail tail) {
    const Source& source = sources_[index];
    for (;; tail = {tail.calls * 4, tail.collectives == Tail::kAll ? Tail::kAll : tail.collectives * 4}) {
      Trace trace = source.read(tail);
      is_shortened_[index] = trace.has(wire::kIsShortened) ? 1 : 0;
      // A pack's short form was made long enough when it was packed.
      const bool has_more = is_shortened_[index] != 0 && source.pack_offset == 0 && !outlasts_gpu_queue(trace) &&
                            tail.calls < wire::kLargestFile / sizeof(Event);
      add_sighting(trace, source.path, cache_);
      processes_[index] = import_trace(std::move(trace), budget_);
      if (!has_more || !processes_[index]->provenance.wants_earlier_calls) return;
    }
  }

  // Those whose members disagree already at the oldest collective that was read of each, so that the first difference
  // lies further back.
  std::set<uint64_t> communicators_that_parted_earlier() const {
    std::map<uint64_t, Members> by_identity;
    for (const auto& process : processes_) {
      if (!process) continue;
      for (const Member& member : process->members) {
        if (!member.collectives.empty()) by_identity[member.identity].push_back(&member);
      }
    }
    std::set<uint64_t> parted;
    for (const auto& [identity, members] : by_identity) {
      uint64_t common = 0, least = UINT64_MAX;
      for (const Member* member : members) {
        common = std::max(common, start_of_unbroken_end(*member));
        least = std::min(least, member->collectives.back().sequence);
      }
      std::set<uint32_t> digests;
      for (const Member* member : members) {
        if (const auto digest = member->digest_at(common)) digests.insert(*digest);
      }
      // A member that is far behind the others cannot be compared with them at all.
      if (common > 1 && (digests.size() > 1 || least < common)) parted.insert(identity);
    }
    return parted;
  }

  // Older collectives may be there too, as each thread's last ones are.
  static uint64_t start_of_unbroken_end(const Member& member) {
    auto first = member.collectives.end() - 1;
    while (first != member.collectives.begin() && first[-1].sequence + 1 == first->sequence) --first;
    return first->sequence;
  }

  const std::vector<Source>& sources_;
  Effort effort_;
  SightingCache* cache_;
  ImportBudget budget_ = ImportBudget::for_one_of(std::max<size_t>(sources_.size(), 1));
  std::vector<std::unique_ptr<Process>> processes_;
  std::vector<uint8_t> is_shortened_;  // Not bool, since several threads write.
};

}  // namespace

bool outlasts_gpu_queue(const Trace& trace) {
  constexpr ptrdiff_t kMostUnfinished = 8192;
  return std::ranges::count_if(trace.calls, [](const Event* call) { return shows_activity(*call); }) >= kMostUnfinished;
}

Reading read_processes(const std::vector<Source>& sources, Effort effort, SightingCache* cache) {
  return JobReader(sources, effort, cache).read();
}

}  // namespace gputrace
