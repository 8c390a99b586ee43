#include "tracer/writer/retention.hpp"

#include <sys/mman.h>

#include "tracer/format/hash.hpp"
#include "tracer/inspect/process_status.hpp"

namespace gputrace {
namespace {

constexpr size_t kMaxFiles = 16384;
constexpr int64_t kTimeLimitNs = 500'000'000;
constexpr int64_t kPresumedDeadNs = 7 * 24 * 3600 * 1'000'000'000LL;

struct OldFile {
  NameText name;
  uint64_t run;
  uint64_t rendezvous;
  int64_t started_ns;
  int64_t last_seen_ns;
  bool failed;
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
    old = {
        {},
        hash_text(field_text(writer.run_id)),
        writer.rendezvous,
        writer.run_started_ns,
        header.clock.last_seen_ns,
        header.ending != wire::Ending::kExited || header.exit_code != 0 || (header.flags & wire::kUncaughtFailure) != 0,
        liveness == Liveness::kAlive || (liveness == Liveness::kUnknown && recent)};
    old.name << name;
    return true;
  });
  return {files, complete ? count : 0};
}

unsigned assign_ages(std::span<OldFile> files) {
  std::sort(files.begin(), files.end(), [](const OldFile& a, const OldFile& b) { return a.started_ns > b.started_ns; });
  unsigned runs = 0;
  for (size_t i = 0; i < files.size(); ++i) {
    size_t relative = i;
    while (relative > 0 && !same_job(files[relative - 1], files[i])) --relative;
    files[i].age = relative > 0 ? files[relative - 1].age : runs++;
  }
  return runs;
}

}  // namespace

void remove_old_runs(const TraceFolder& names, int folder, const wire::Identity& own, unsigned keep) {
  constexpr size_t kBytes = kMaxFiles * sizeof(OldFile);
  void* memory = mmap(nullptr, kBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (memory == MAP_FAILED) return;
  const std::span<OldFile> files = list_old_files(names, folder, own, static_cast<OldFile*>(memory));
  const unsigned runs = assign_ages(files);
  const auto any_of_age = [&](unsigned age, bool OldFile::*property) {
    return std::any_of(files.begin(), files.end(),
                       [&](const OldFile& file) { return file.age == age && file.*property; });
  };
  unsigned failures_in_a_row = 0;
  while (failures_in_a_row < runs && any_of_age(failures_in_a_row, &OldFile::failed)) ++failures_in_a_row;

  for (unsigned age = keep; age < runs; ++age) {
    if (age + 1 == failures_in_a_row || any_of_age(age, &OldFile::may_be_live)) continue;
    for (const OldFile& file : files) {
      if (file.age == age) unlinkat(folder, file.name.c_str(), 0);
    }
  }
  munmap(memory, kBytes);
}

}  // namespace gputrace
