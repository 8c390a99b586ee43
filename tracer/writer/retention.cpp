#include "tracer/writer/retention.hpp"

#include <sys/mman.h>

#include <climits>

#include "tracer/format/hash.hpp"
#include "tracer/inspect/process_status.hpp"

namespace gputrace {
namespace {

constexpr size_t kMaxFiles = 16384;
constexpr int64_t kTimeLimitNs = 500'000'000;
constexpr int64_t kPresumedDeadNs = 7 * 24 * 3600 * 1'000'000'000LL;

struct OldFile {
  NameText name;
  uint64_t nonce;
  uint64_t run;
  uint64_t rendezvous;
  int64_t started_ns;
  int64_t last_seen_ns;
  uint64_t job_array;
  bool failed;
  bool worked;
  bool may_be_live;
  unsigned age;  // How many runs are newer.
};

// Nodes of one job may have run ids of their own, but they share a rendezvous and run at the same time.
bool same_job(const OldFile& one, const OldFile& other) {
  return one.run == other.run || (one.rendezvous != 0 && one.rendezvous == other.rendezvous &&
                                  one.started_ns <= other.last_seen_ns && other.started_ns <= one.last_seen_ns);
}

// Empty if the folder is too large to judge in time.
std::span<OldFile> list_old_files(const TraceFolder& names, int folder, const wire::Identity& own, OldFile* files) {
  const int64_t now = clock_ns(CLOCK_REALTIME);
  const std::string_view stem = slice(names.main_name().view(), 0, names.main_name().view().rfind('.'));
  size_t count = 0;
  bool complete = true;
  for_each_entry(folder, [&](const char* name) {
    complete = count < kMaxFiles && clock_ns(CLOCK_REALTIME) - now < kTimeLimitNs;
    if (!complete || !std::string_view(name).starts_with(stem) || !names.may_be_trace(name)) return complete;
    const Descriptor file(open_trace_at(folder, name));
    wire::Header header;
    if (!file || !read_header(file.get(), header)) return true;
    const wire::Identity& writer = header.identity;
    if (field_text(writer.run_id) == field_text(own.run_id)) return true;
    if (names.sibling_name(writer).view() != name && names.retired_name(writer).view() != name) return true;

    const Liveness liveness = writer_liveness(file.get(), header, own);
    const bool recent = now - header.clock.last_seen_ns < kPresumedDeadNs;
    OldFile& old = files[count++];
    old = {{},
           writer.nonce,
           hash_text(field_text(writer.run_id)),
           writer.rendezvous,
           writer.run_started_ns,
           header.clock.last_seen_ns,
           header.job_array,
           !wire::ended_well(header),
           wire::did_gpu_work(header),
           liveness == Liveness::kAlive || (liveness == Liveness::kUnknown && recent)};
    old.name << name;
    return true;
  });
  return {files, complete ? count : 0};
}

void assign_ages(std::span<OldFile> files) {
  std::sort(files.begin(), files.end(), [](const OldFile& a, const OldFile& b) { return a.started_ns > b.started_ns; });
  unsigned runs = 0;
  for (size_t i = 0; i < files.size(); ++i) {
    size_t relative = i;
    while (relative > 0 && !same_job(files[relative - 1], files[i])) --relative;
    files[i].age = relative > 0 ? files[relative - 1].age : runs++;
  }
}

// The files must be in the order of their ages.
template <class Visit>
void for_each_run(std::span<const OldFile> files, Visit visit) {
  while (!files.empty()) {
    const auto next = std::ranges::find_if(files, [&](const OldFile& file) { return file.age != files.front().age; });
    visit({files.begin(), next});
    files = {next, files.end()};
  }
}

// A probe only asked whether there is a GPU.
enum Outcome { kProbe, kHealthy, kFailed, kOutcomes };

Outcome outcome_of(std::span<const OldFile> run) {
  if (std::ranges::any_of(run, &OldFile::failed)) return kFailed;
  return std::ranges::any_of(run, &OldFile::worked) ? kHealthy : kProbe;
}

// Its age. Later failures in a row may only follow from it.
unsigned first_failure_of_crash_loop(std::span<const OldFile> files) {
  unsigned first = UINT_MAX;
  bool loop_has_ended = false;
  for_each_run(files, [&](std::span<const OldFile> run) {
    if (std::ranges::any_of(run, &OldFile::may_be_live)) return;
    loop_has_ended |= outcome_of(run) == kHealthy;
    if (!loop_has_ended && outcome_of(run) == kFailed) first = run.front().age;
  });
  return first;
}

// Takes the runs newest first, and counts those of each outcome separately. The failed tasks of a job array count as
// one.
class Tally {
 public:
  explicit Tally(unsigned keep) : keep_(keep) {}

  bool keeps(std::span<const OldFile> run) {
    const Outcome outcome = outcome_of(run);
    const uint64_t array = outcome == kFailed ? std::ranges::max(run, {}, &OldFile::job_array).job_array : 0;
    if (array != 0 && std::ranges::count(arrays_, array) != 0) return true;
    if (counts_[outcome] >= keep_) return false;
    if (array != 0) arrays_[counts_[outcome] % std::size(arrays_)] = array;
    ++counts_[outcome];
    return true;
  }

 private:
  unsigned keep_;
  unsigned counts_[kOutcomes]{};
  uint64_t arrays_[64]{};
};

}  // namespace

void remove_old_runs(const TraceFolder& names, int folder, const wire::Identity& own, unsigned keep) {
  constexpr size_t kBytes = kMaxFiles * sizeof(OldFile);
  void* memory = mmap(nullptr, kBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (memory == MAP_FAILED) return;
  const std::span<OldFile> files = list_old_files(names, folder, own, static_cast<OldFile*>(memory));
  assign_ages(files);
  std::sort(files.begin(), files.end(), [](const OldFile& a, const OldFile& b) { return a.age < b.age; });
  const unsigned first_of_loop = first_failure_of_crash_loop(files);
  Tally tally(keep);
  for_each_run(files, [&](std::span<const OldFile> run) {
    const bool is_live = std::ranges::any_of(run, &OldFile::may_be_live);
    if (is_live || tally.keeps(run) || run.front().age == first_of_loop) return;
    for (const OldFile& file : run) remove_trace(folder, file.name.c_str(), file.nonce);
  });
  munmap(memory, kBytes);
}

}  // namespace gputrace
