#include "tracer/copy/spool.hpp"

#include <linux/futex.h>
#include <sys/file.h>
#include <sys/statfs.h>

#include <cerrno>
#include <climits>

#include "tracer/copy/copier_start.hpp"
#include "tracer/copy/spool_folders.hpp"

namespace gputrace {
namespace {

constexpr int64_t kExitPatienceNs = 1'000'000'000;

wire::SpoolNote& note_in(const TraceWriter& writer) {
  return *reinterpret_cast<wire::SpoolNote*>(reinterpret_cast<char*>(&writer.header()) + wire::kSpoolNoteOffset);
}

// A folder given in GPUTRACE_SPOOL is used without checking that it is local.
bool may_use(const Mounts& mounts, const PathText& folder) {
  return variable_text("GPUTRACE_SPOOL").starts_with('/') || mounts.is_local(folder.view());
}

// The job did not ask for a file here, and may need the space: a container's /dev/shm has 64 MB.
bool has_room_to_spare(int folder, uint64_t size) {
  constexpr uint64_t kLeftFree = 256 << 20;
  struct statfs space {};
  // A file system without a limit reports no blocks.
  return fstatfs(folder, &space) != 0 || space.f_blocks == 0 || space.f_bavail * space.f_bsize >= size + kLeftFree;
}

int create_in(const PathText& path, const char* name, TraceWriter& writer, Extent extent) {
  if (mkdir(path.c_str(), 0700) != 0 && errno != EEXIST) return errno;
  const Descriptor folder(open_spool_folder(path.c_str()));
  if (!folder) return EACCES;
  if (!has_room_to_spare(folder.get(), writer.length_of(extent))) return ENOSPC;
  const Descriptor file(openat(folder.get(), name, O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0600));
  if (!file) return errno;
  // The copier must be able to open the file, whatever the job's umask. The lock tells it when the writer is gone.
  fchmod(file.get(), 0600);
  const int error = flock(file.get(), LOCK_EX | LOCK_NB) == 0 ? writer.move_to(file.get(), extent, true) : errno;
  if (error == 0)
    writer.set_flag(wire::kLockedWhileLive);
  else
    unlinkat(folder.get(), name, 0);
  return error;
}

template <class Matches>
bool any_spool_file(const Mounts& mounts, Matches matches) {
  bool found = false;
  for_each_spool_folder([&](const PathText& path) {
    const Descriptor folder(may_use(mounts, path) ? open_spool_folder(path.c_str()) : -1);
    if (!folder) return true;
    for_each_entry(folder.get(), [&](const char* name) {
      found = matches(folder.get(), name);
      return !found;
    });
    return !found;
  });
  return found;
}

}  // namespace

void wait_while_zero(uint32_t& word, int64_t timeout_ns) {
  const timespec timeout{timeout_ns / 1'000'000'000, timeout_ns % 1'000'000'000};
  syscall(SYS_futex, &word, FUTEX_WAIT, 0, &timeout);
}

void set_and_wake(uint32_t& word) {
  store_release(word, 1);
  syscall(SYS_futex, &word, FUTEX_WAKE, INT_MAX);
}

int Spool::create(TraceWriter& writer, Extent extent, const Settings& settings, std::string_view destination,
                  const Mounts& mounts) {
  if (!path_.empty()) {
    const Descriptor file(open(path_.c_str(), O_RDWR | O_CLOEXEC | O_NOFOLLOW));
    if (!file) return errno;
    return has_room_to_spare(file.get(), writer.length_of(extent)) ? writer.grow(file.get(), extent) : ENOSPC;
  }
  wire::SpoolNote& note = note_in(writer);
  note = {.magic = wire::kSpoolMagic, .file_mode = settings.file_mode, .earlier_runs_kept = settings.earlier_runs_kept};
  note.limit_bytes = settings.limit_bytes;
  set_field(note.destination, destination);
  const wire::Identity& identity = writer.header().identity;
  NameText name;
  (name << "trace." << identity.pid << '.').append_digits(identity.nonce, 16, 16) << ".bin";

  int error = ENOENT;
  for_each_spool_folder([&](const PathText& folder) {
    if (!may_use(mounts, folder)) return true;
    error = create_in(folder, name.c_str(), writer, extent);
    if (error == 0) path_ << folder.view() << '/' << name.view();
    return error != 0;
  });
  return error;
}

int Spool::start_copier(std::string_view shim) {
  const int error = has_copier_ ? 0 : start_copier_process(shim, path_.c_str());
  has_copier_ = error == 0;
  return error;
}

int Spool::wait_for_copier(const TraceWriter& writer) const {
  wire::SpoolNote& note = note_in(writer);
  // An abort may follow an exit, and must not wait again.
  if (!has_copier_ || load_acquire(note.exit_asked) != 0) return 0;
  set_and_wake(note.exit_asked);
  const int64_t deadline = clock_ns(CLOCK_MONOTONIC) + kExitPatienceNs;
  for (int64_t left = kExitPatienceNs; left > 0; left = deadline - clock_ns(CLOCK_MONOTONIC)) {
    wait_while_zero(note.exit_answered, left);
    if (load_acquire(note.exit_answered) != 0) break;
  }
  return load_acquire(note.error);
}

bool spool_holds_child(const Mounts& mounts, const wire::Identity& parent, int pid) {
  NameText start;
  start << "trace." << pid << '.';
  return any_spool_file(mounts, [&](int folder, const char* name) {
    return std::string_view(name).starts_with(start.view()) && is_trace_of_child(folder, name, parent, pid);
  });
}

bool spool_holds_run(const Mounts& mounts, const wire::Identity& own) {
  return any_spool_file(mounts, [&](int folder, const char* name) {
    wire::Header header;
    return read_header_at(folder, name, header) && field_text(header.identity.run_id) == field_text(own.run_id) &&
           header.ending == wire::Ending::kNone;
  });
}

}  // namespace gputrace
