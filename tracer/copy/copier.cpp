#include "tracer/copy/copier.hpp"

#include <sys/file.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>

#include <cerrno>
#include <csignal>

#include "tracer/copy/mirror.hpp"
#include "tracer/copy/spool.hpp"
#include "tracer/copy/spool_folders.hpp"
#include "tracer/inspect/process_status.hpp"
#include "tracer/writer/room.hpp"

namespace gputrace {
namespace {

constexpr int64_t kSecond = 1'000'000'000;
constexpr int64_t kPeriodNs = 2 * kSecond;
constexpr int64_t kGlanceNs = kSecond / 10;
// Bytes copied for each ring in each period. Thousands of ranks may share one server, and a busy rank would fill its
// ring buffer every period.
constexpr uint64_t kBudget = 512 << 10;
constexpr size_t kMostUndelivered = 32;

void pause_for(int64_t ns) {
  const timespec time{ns / kSecond, ns % kSecond};
  nanosleep(&time, nullptr);
}

class Delivery {
 public:
  Delivery(int folder, const char* name) : spool_(openat(folder, name, O_RDWR | O_CLOEXEC | O_NOFOLLOW)) {}
  Delivery(const Delivery&) = delete;
  Delivery& operator=(const Delivery&) = delete;
  ~Delivery() {
    if (trace_ != nullptr) munmap(trace_, size_);
  }

  // False if this is not a complete spool file, or another copier has claimed it.
  bool claim() {
    wire::Header found{};
    wire::SpoolNote found_note{};
    if (!read_header(spool_.get(), found) || !read_spool_note(spool_.get(), found_note)) return false;
    size_ = lseek(spool_.get(), 0, SEEK_END);
    if (!TraceWriter::is_laid_out(found, size_)) return false;
    // An OFD lock is independent of the writer's flock.
    struct flock whole = {.l_type = F_WRLCK};
    if (fcntl(spool_.get(), F_OFD_SETLK, &whole) != 0) return false;
    void* mapping = mmap(nullptr, size_, PROT_READ | PROT_WRITE, MAP_SHARED, spool_.get(), 0);
    if (mapping == MAP_FAILED) return false;
    trace_ = static_cast<char*>(mapping);
    mirror_.emplace(trace_, size_);
    return true;
  }

  bool writer_is_gone() const { return flock(spool_.get(), LOCK_SH | LOCK_NB) == 0; }

  void follow_writer() {
    for (int64_t due = 0; !writer_is_gone();) {
      if (load_acquire(note().exit_asked) != 0 && note().exit_answered == 0) {
        catch_up(false);
        set_and_wake(note().exit_answered);
      } else if (const int64_t now = clock_ns(CLOCK_MONOTONIC); now >= due) {
        due = now + kPeriodNs;
        update(kBudget, false);
      }
      if (note().exit_answered == 0)
        wait_while_zero(note().exit_asked, kGlanceNs);
      else
        pause_for(kGlanceNs / 5);
    }
  }

  // Returns whether the spool file can be removed.
  bool finish() {
    if (!catch_up(true)) return false;
    if (copy_) fchmod(copy_->get(), note().file_mode);
    return true;
  }

  // The writer's parent will look for this file when it learns of the death, and may not look anywhere else.
  void wait_for_parent() const {
    constexpr int kMostSeconds = 600;
    if (header().ending == wire::Ending::kExited) return;
    for (int waited = 0; waited < kMostSeconds; ++waited) {
      const auto status = process_status(header().identity.pid);
      const bool unreaped = status && status->start == header().identity.process_start && status->state == 'Z';
      pause_for(kSecond);
      if (!unreaped && waited > 0) return;
    }
  }

 private:
  wire::Header& header() const { return *reinterpret_cast<wire::Header*>(trace_); }
  wire::SpoolNote& note() const { return *reinterpret_cast<wire::SpoolNote*>(trace_ + wire::kSpoolNoteOffset); }

  // Copies with a growing budget, so that the ending and the last calls arrive first: a scheduler may be about to kill
  // the copier.
  bool catch_up(bool writer_gone) {
    for (uint64_t budget = kBudget / 8;; budget *= 8) {
      if (!update(budget, writer_gone)) return false;
      if (unwanted_ || mirror_->caught_up()) return true;
    }
  }

  // Makes room at the destination, before the copy is created and again before it grows. Returns an errno.
  int find_room() {
    const uint64_t size = load_acquire(header().file_size);
    if (size == admitted_size_) return 0;
    const TraceFolder names(field_text(note().destination));
    const Descriptor folder(names.open_folder(note().published == 0));
    if (!folder) return 0;
    const wire::Identity identity = header().identity;
    constexpr int64_t kAbandonedSeconds = 3600;
    if (admitted_size_ == 0) remove_unfinished_files(names, folder.get(), identity, kAbandonedSeconds);
    const Room room = make_room(names, folder.get(), identity, size, note().limit_bytes);
    if (room.removed_traces) std::atomic_ref(header().flags).fetch_or(wire::kRemovedOthers);
    if (room.bytes < size) return room.is_bound_by_limit ? EDQUOT : ENOSPC;
    admitted_size_ = size;
    return 0;
  }

  bool update(uint64_t budget, bool writer_gone) {
    int error = unwanted_ ? 0 : find_room();
    if (error == 0 && !unwanted_)
      error = copy_ ? mirror_->update(copy_->get(), budget, writer_gone) : open_copy(budget, writer_gone);
    // The server has forgotten the file, which may yet exist.
    if (error == ESTALE || error == ENOTCONN || error == EBADF) copy_.reset();
    store_release(note().error, error);
    return error == 0;
  }

  int open_copy(uint64_t budget, bool writer_gone) {
    const wire::Identity identity = header().identity;
    const TraceFolder names(field_text(note().destination));
    const Descriptor folder(names.open_folder(note().published == 0));
    if (!folder && (errno != ENOENT || note().published == 0)) return errno;
    mirror_->start_over();
    if (const NameText name = folder ? names.locate(folder.get(), identity) : NameText(); !name.empty()) {
      const int file = openat(folder.get(), name.c_str(), O_WRONLY | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK);
      if (file < 0) return errno;
      // Copy everything at once, or the existing copy would for a while show less than it does now.
      return mirror_->update(copy_.emplace(file).get(), size_, writer_gone);
    }
    // A failing server can also make a file look absent. So the copy counts as removed only if a new file can be
    // created in its folder.
    const NameText hidden = names.unfinished_name(identity);
    unlinkat(folder.get(), hidden.c_str(), 0);
    const int file = folder ? openat(folder.get(), hidden.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600) : -1;
    if (folder && file < 0) return errno;
    copy_.emplace(file);
    unwanted_ = note().published != 0;
    int error = 0;
    if (!unwanted_) {
      fchmod(file, note().file_mode | 0200);
      error = mirror_->update(file, budget, writer_gone);
      if (error == 0) error = names.publish(folder.get(), identity, note().earlier_runs_kept, TraceFolder::kLate);
    }
    if (error == 0 && !unwanted_) {
      note().published = 1;
    } else {
      copy_.reset();
      unlinkat(folder.get(), hidden.c_str(), 0);
    }
    return error;
  }

  Descriptor spool_;
  char* trace_ = nullptr;
  uint64_t size_ = 0;
  uint64_t admitted_size_ = 0;
  std::optional<Mirror> mirror_;
  std::optional<Descriptor> copy_;
  bool unwanted_ = false;  // Somebody has removed the copy.
};

// Delivers or removes the spool files of earlier copiers, which may have been killed with their job or found their
// folder read-only.
void clear_leftovers(int folder, std::string_view own_name) {
  struct Leftover {
    NameText name;
    int64_t changed;
  } kept[kMostUndelivered + 1];
  size_t count = 0;
  for_each_entry(folder, [&](const char* name) {
    struct stat status {};
    if (name == own_name || !std::string_view(name).starts_with("trace.") || !status_at(folder, name, status))
      return true;
    const int64_t age_ns = clock_ns(CLOCK_REALTIME) - status.st_mtime * kSecond;
    Delivery delivery(folder, name);
    if (wire::Header header; !read_header_at(folder, name, header)) {
      // A file without a header is still being created, or its writer was killed while creating it.
      if (age_ns > 3600 * kSecond && delivery.writer_is_gone()) unlinkat(folder, name, 0);
    } else if (delivery.writer_is_gone() && delivery.claim()) {
      if (delivery.finish()) return unlinkat(folder, name, 0), true;
      kept[count] = {{}, status.st_mtime};
      kept[count++].name << name;
      std::sort(kept, kept + count, [](const Leftover& a, const Leftover& b) { return a.changed > b.changed; });
      if (count > kMostUndelivered) unlinkat(folder, kept[--count].name.c_str(), 0);
    }
    return true;
  });
}

// Closes all inherited descriptors. Whoever reads the job's output waits until every copy of the pipe is closed, and a
// GPU stays busy while its device file is open.
void let_go_of_the_job() {
  prctl(PR_SET_NAME, "gputrace-copy");
  static_cast<void>(chdir("/") == 0);
  close(STDIN_FILENO);
  close(STDOUT_FILENO);
  close(STDERR_FILENO);
  const Descriptor list(open("/proc/self/fd", O_RDONLY | O_DIRECTORY));
  for_each_entry(list.get(), [&](const char* name) {
    if (const int number = parse_integer(name).value_or(list.get()); number != list.get()) close(number);
    return true;
  });
}

}  // namespace

void run_copier(const char* spool_file) {
  let_go_of_the_job();
  const std::string_view name = base_name(spool_file);
  PathText path;
  path << slice(spool_file, 0, strlen(spool_file) - name.size() - 1);
  const Descriptor folder(open_spool_folder(path.c_str()));
  // Leftovers get a process of their own, since they may be bound for a file system that stalls while ours does not.
  std::signal(SIGCHLD, SIG_IGN);
  if (fork() == 0) return clear_leftovers(folder.get(), name);

  Delivery delivery(folder.get(), name.data());
  if (!delivery.claim()) return;
  delivery.follow_writer();
  const bool delivered = delivery.finish();
  delivery.wait_for_parent();
  if (delivered) unlinkat(folder.get(), name.data(), 0);
}

}  // namespace gputrace
