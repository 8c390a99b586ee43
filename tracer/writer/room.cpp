#include "tracer/writer/room.hpp"

#include <sys/file.h>
#include <sys/mman.h>
#include <sys/statfs.h>

#include <cerrno>
#include <utility>

#include "tracer/inspect/process_status.hpp"

namespace gputrace {
namespace {

constexpr size_t kMostFiles = 16384;
constexpr int64_t kSearchTimeLimitNs = 500'000'000;
constexpr uint64_t kLeftFree = 256 << 20;
constexpr uint64_t kBriefTrace = 1 << 20;
// Short-lived helper processes can come by the thousand. The traces of those that succeeded may take this much room,
// and the others as much again.
constexpr uint64_t kBriefTotal = 16 << 20;
constexpr const char* kLockName = ".gputrace-lock";

struct RunFile {
  NameText name;
  uint64_t nonce;
  uint64_t bytes;  // Zero once it has been removed.
  int64_t started_ns;
  bool has_ended;
  bool ended_well;
  bool is_brief;
};

uint64_t spare_space(int folder) {
  struct statfs space {};
  // A file system without a limit reports no blocks.
  if (fstatfs(folder, &space) != 0 || space.f_blocks == 0) return UINT64_MAX / 2;
  const uint64_t left_free = std::min<uint64_t>(kLeftFree, space.f_blocks * space.f_bsize / 4);
  return std::max<uint64_t>(space.f_bavail * space.f_bsize, left_free) - left_free;
}

// Calls visit(name) for as many entries as time allows: the folder may be a data set's.
template <class Visit>
void for_each_entry_in_time(int folder, Visit visit) {
  const int64_t deadline = clock_ns(CLOCK_MONOTONIC) + kSearchTimeLimitNs;
  for_each_entry(folder, [&](const char* name) {
    visit(name);
    return clock_ns(CLOCK_MONOTONIC_COARSE) < deadline;
  });
}

std::optional<RunFile> as_file_of_run(int folder, const char* name, const wire::Identity& own) {
  const Descriptor file(open_trace_at(folder, name));
  wire::Header header;
  struct stat status {};
  if (!file || !read_header(file.get(), header) || !status_at(file.get(), "", status)) return std::nullopt;
  const wire::Identity& writer = header.identity;
  if (writer.nonce == own.nonce || field_text(writer.run_id) != field_text(own.run_id) ||
      field_text(writer.host) != field_text(own.host))
    return std::nullopt;
  const bool has_ended =
      header.ending != wire::Ending::kNone || writer_liveness(file.get(), header, own) == Liveness::kEnded;
  const uint64_t bytes = has_ended ? std::max<uint64_t>(status.st_blocks * 512, wire::kHeaderSize) : status.st_size;
  RunFile found{{},
                writer.nonce,
                bytes,
                header.clock.origin_ns,
                has_ended,
                wire::ended_well(header),
                bytes < kBriefTrace && writer.first_communicator == 0};
  found.name << name;
  return found;
}

class RunFiles {
 public:
  RunFiles(int folder, std::span<RunFile> files) : folder_(folder), files_(files) {
    std::ranges::sort(files_, {}, &RunFile::started_ns);
  }

  template <class Select>
  uint64_t total(Select select) const {
    uint64_t bytes = 0;
    for (const RunFile& file : files_) bytes += select(file) ? file.bytes : 0;
    return bytes;
  }

  // Removes selected files of ended processes, the oldest first but for the first `spared` bytes of them, until
  // `excess` bytes are free. Returns how many it freed.
  template <class Select>
  uint64_t remove(Select select, uint64_t excess, uint64_t spared = 0) {
    uint64_t freed = 0, seen = 0;
    for (RunFile& file : files_) {
      if (freed >= excess) break;
      if (!file.has_ended || file.bytes == 0 || !select(file)) continue;
      const bool is_spared = seen < spared;
      seen += file.bytes;
      if (is_spared) continue;
      remove_trace(folder_, file.name.c_str(), file.nonce);
      freed += std::exchange(file.bytes, 0);
    }
    return freed;
  }

 private:
  int folder_;
  std::span<RunFile> files_;
};

uint64_t beyond(uint64_t amount, uint64_t bound) { return std::max(amount, bound) - bound; }

Room make_room_among(RunFiles files, uint64_t spare, uint64_t wanted, uint64_t limit) {
  const auto is_any = [](const RunFile&) { return true; };
  const auto ended_well = [](const RunFile& file) { return file.ended_well; };
  const auto is_good_helper = [](const RunFile& file) { return file.is_brief && file.ended_well; };
  const auto is_bad_helper = [](const RunFile& file) { return file.is_brief && file.has_ended && !file.ended_well; };
  uint64_t freed = files.remove(is_good_helper, beyond(files.total(is_good_helper), kBriefTotal));
  // The first failures may be the cause of the later ones.
  freed += files.remove(is_bad_helper, beyond(files.total(is_bad_helper), kBriefTotal), kBriefTotal / 2);

  const auto room = [&] { return std::min(beyond(limit, files.total(is_any)), spare + freed); };
  freed += files.remove(is_good_helper, beyond(wanted, room()));
  freed += files.remove(ended_well, beyond(wanted, room()));
  freed += files.remove(is_any, beyond(wanted, room()), limit / 4);
  return {room(), room() < spare + freed, freed != 0};
}

}  // namespace

Room make_room(const TraceFolder& names, int folder, const wire::Identity& own, uint64_t wanted, uint64_t limit) {
  constexpr size_t kBytes = kMostFiles * sizeof(RunFile);
  void* memory = mmap(nullptr, kBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (memory == MAP_FAILED) return {std::min(limit, spare_space(folder)), false, false};
  auto* files = static_cast<RunFile*>(memory);
  size_t count = 0;
  for_each_entry_in_time(folder, [&](const char* name) {
    if (count == kMostFiles || !names.may_be_trace_from(name, own)) return;
    if (const std::optional<RunFile> file = as_file_of_run(folder, name, own)) files[count++] = *file;
  });
  const Room room = make_room_among({folder, {files, count}}, spare_space(folder), wanted, limit);
  munmap(memory, kBytes);
  return room;
}

void remove_unfinished_files(const TraceFolder& names, int folder, const wire::Identity& own, int64_t age_seconds) {
  const int64_t latest = clock_ns(CLOCK_REALTIME) / 1'000'000'000 - age_seconds;
  for_each_entry_in_time(folder, [&](const char* name) {
    struct stat status {};
    if (!names.is_unfinished_name(name, own) || !status_at(folder, name, status) || !S_ISREG(status.st_mode) ||
        status.st_mtime > latest)
      return;
    const Descriptor file(openat(folder, name, O_RDONLY | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK));
    if (file && flock(file.get(), LOCK_SH | LOCK_NB) == 0) unlinkat(folder, name, 0);
  });
}

FolderTurn::FolderTurn(int folder) : folder_(folder) {
  const timespec nap{0, 500'000};
  for (const int64_t deadline = clock_ns(CLOCK_MONOTONIC) + 2'000'000'000; clock_ns(CLOCK_MONOTONIC) < deadline;) {
    const int file =
        lock_.emplace(openat(folder, kLockName, O_RDONLY | O_CREAT | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK, 0644)).get();
    const bool is_locked = file >= 0 && flock(file, LOCK_EX | LOCK_NB) == 0;
    if (!is_locked && errno != EWOULDBLOCK) break;
    // The previous holder removes the lock file when it is done.
    if (struct stat status{}; is_locked && status_at(file, "", status) && status.st_nlink != 0) return;
    nanosleep(&nap, nullptr);
  }
  lock_.reset();
}

FolderTurn::~FolderTurn() {
  if (lock_) unlinkat(folder_, kLockName, 0);
}

}  // namespace gputrace
