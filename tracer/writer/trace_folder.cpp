#include "tracer/writer/trace_folder.hpp"

#include <sys/file.h>
#include <sys/stat.h>

#include <cerrno>
#include <climits>
#include <cstdio>

#include "tracer/inspect/process_status.hpp"

#include "tracer/inspect/side_file_names.hpp"
#include "tracer/writer/retention.hpp"
#include "tracer/writer/room.hpp"

namespace gputrace {
namespace {

// The rule of the kernel's protected_symlinks. That setting may be off, and covers only sticky folders.
bool may_be_planted(int folder, const struct stat& link) {
  struct stat parent {};
  return link.st_uid != geteuid() && link.st_uid != 0 && status_at(folder, "", parent) &&
         (parent.st_mode & S_IWOTH) != 0 && link.st_uid != parent.st_uid;
}

int step_into(int folder, const char* name, bool make_if_missing) {
  constexpr int kFlags = O_PATH | O_DIRECTORY | O_CLOEXEC;
  struct stat status {};
  if (!status_at(folder, name, status) && make_if_missing && mkdirat(folder, name, 0777) != 0 && errno != EEXIST)
    return -1;
  if (!S_ISLNK(status.st_mode)) return openat(folder, name, kFlags | O_NOFOLLOW);
  if (!may_be_planted(folder, status)) return openat(folder, name, kFlags);
  errno = ELOOP;
  return -1;
}

// Step by step, so that no planted link is followed.
int open_path(std::string_view path, bool make_if_missing) {
  int folder = open(path.starts_with('/') ? "/" : ".", O_PATH | O_DIRECTORY | O_CLOEXEC);
  while (folder >= 0 && !path.empty()) {
    FixedText<NAME_MAX + 2> name;
    if ((name << take_until(path, '/')).empty()) continue;
    const Descriptor parent(folder);
    folder = step_into(parent.get(), name.c_str(), make_if_missing);
  }
  const Descriptor last(folder);
  return last ? openat(folder, ".", O_RDONLY | O_DIRECTORY | O_CLOEXEC) : -1;
}

template <size_t N>
void append_name_part(FixedText<N>& name, std::string_view part) {
  for (const char letter : part) name << (letter == '/' ? '_' : letter);
}

bool rename_unless_taken(int folder, const char* from, const char* to) {
  if (syscall(SYS_renameat2, folder, from, folder, to, RENAME_NOREPLACE) == 0) return true;
  if (errno == EEXIST || errno == ENOENT) return false;
  // Network file systems lack that call; some lack hard links as well.
  if (linkat(folder, from, folder, to, 0) == 0) return unlinkat(folder, from, 0) == 0;
  return errno != EEXIST && faccessat(folder, to, F_OK, 0) != 0 && renameat(folder, from, folder, to) == 0;
}

bool is_empty_file(int folder, const char* name) {
  struct stat status {};
  return status_at(folder, name, status) && S_ISREG(status.st_mode) && status.st_size == 0;
}

// An empty file, as mktemp makes, may be replaced. Another process may just have put its trace there, so check again
// before removing it.
void remove_if_empty(int folder, const char* name, const char* spare_name) {
  if (!is_empty_file(folder, name) || !rename_unless_taken(folder, name, spare_name)) return;
  if (is_empty_file(folder, spare_name))
    unlinkat(folder, spare_name, 0);
  else
    rename_unless_taken(folder, spare_name, name);
}

bool same_run(const wire::Identity& one, const wire::Identity& other) {
  return field_text(one.run_id) == field_text(other.run_id);
}

// No trace takes more than half of the room, so that later ones are shorter rather than missing.
int fit_into_room(const TraceFolder& names, int folder, TraceWriter& writer, Extent extent, const Settings& settings) {
  const uint64_t wanted = writer.length_of(extent);
  const Room room = make_room(names, folder, writer.header().identity, 2 * wanted, settings.limit_bytes);
  if (room.removed_traces) writer.set_flag(wire::kRemovedOthers);
  if (room.bytes >= 2 * wanted) return 0;
  if (extent != Extent::kFull || room.bytes < TraceWriter::kSmallestSize)
    return room.is_bound_by_limit ? EDQUOT : ENOSPC;
  writer.shrink(room.bytes / 2);
  if (writer.length_of(extent) < wanted) writer.set_flag(wire::kShrunk);
  return 0;
}

}  // namespace

int open_trace_at(int folder, const char* name) {
  constexpr off_t kSizeUnit = 64 << 10;
  struct stat status {};
  const bool plausible = status_at(folder, name, status) && S_ISREG(status.st_mode) && status.st_size != 0 &&
                         status.st_size % kSizeUnit == 0;
  return plausible ? openat(folder, name, O_RDONLY | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK) : -1;
}

bool read_header_at(int folder, const char* name, wire::Header& header) {
  const Descriptor file(open_trace_at(folder, name));
  return file && read_header(file.get(), header);
}

void remove_trace(int folder, const char* name, uint64_t nonce) {
  for (const std::string_view kind : {kSightingFile, kSamplesFile}) {
    unlinkat(folder, side_file_name(kind, nonce).c_str(), 0);
    unlinkat(folder, unfinished_side_file_name(kind, nonce).c_str(), 0);
  }
  unlinkat(folder, name, 0);
}

bool is_trace_of_child(int folder, const char* name, const wire::Identity& parent, int pid) {
  wire::Header header;
  return read_header_at(folder, name, header) && header.identity.pid == pid &&
         header.identity.pid_namespace == parent.pid_namespace &&
         header.identity.process_start >= parent.process_start &&
         field_text(header.identity.boot_id) == field_text(parent.boot_id);
}

PathText expand_placeholders(std::string_view pattern, const wire::Identity& identity) {
  PathText path;
  for (size_t i = 0; i < pattern.size(); ++i) {
    const char key = pattern[i] == '%' && i + 1 < pattern.size() ? pattern[++i] : '\0';
    if (key == 'h')
      append_name_part(path, identity.host);
    else if (key == 'j')
      append_name_part(path, identity.run_id);
    else if (key == 'p')
      path << identity.pid;
    else if (key == 'r')
      path << std::max(identity.rank, 0);
    else if (key == '\0' || key == '%')
      path << pattern[i];
    else
      path << '%' << key;
  }
  return path;
}

TraceFolder::TraceFolder(std::string_view pattern, const wire::Identity& identity)
    : TraceFolder(expand_placeholders(pattern, identity).view()) {
  named_by_rank_ = contains(pattern, "%r");
  names_vary_ = named_by_rank_ || contains(pattern, "%p");
}

TraceFolder::TraceFolder(std::string_view path) {
  if (path.ends_with('/') || Descriptor(open_path(path, false))) {
    folder_ << path;
    main_name_ << "trace.bin";
  } else {
    main_name_ << base_name(path);
    folder_ << slice(path, 0, path.size() - base_name(path).size());
  }
  if (!folder_.view().ends_with('/')) folder_ << '/';
}

NameText TraceFolder::name_with(std::string_view insertion) const {
  const std::string_view main = main_name_.view();
  const size_t dot = main.rfind('.');
  NameText name;
  name << slice(main, 0, std::min<size_t>(dot, 140)) << '.';
  append_name_part(name, insertion);
  name << slice(main, dot, 16);
  return name;
}

NameText TraceFolder::sibling_name(const wire::Identity& identity) const {
  NameText part;
  return name_with((part << field_text(identity.host) << '.' << identity.pid).view());
}

NameText TraceFolder::retired_name(const wire::Identity& identity) const {
  NameText part;
  part << field_text(identity.host) << '.' << identity.pid << '.';
  return name_with(part.append_digits(identity.nonce & 0xffffff, 16, 6).view());
}

NameText TraceFolder::unfinished_name(const wire::Identity& identity) const {
  NameText name;
  return name << '.' << retired_name(identity).view();
}

bool TraceFolder::may_be_trace(std::string_view name) const {
  const std::string_view main = main_name_.view();
  const size_t dot = main.rfind('.');
  const std::string_view stem = slice(main, 0, std::min<size_t>(dot, 140));
  return name == main || (name.ends_with(slice(main, dot, 16)) &&
                          (names_vary_ || (name.starts_with(stem) && slice(name, stem.size()).starts_with('.'))));
}

bool TraceFolder::may_be_trace_from(std::string_view name, const wire::Identity& identity) const {
  if (name.starts_with('.') && !main_name_.view().starts_with('.')) return false;
  return may_be_trace(name) && (names_vary_ || name == main_name_.view() || contains(name, field_text(identity.host)));
}

// Like unfinished_name(), with any pid and nonce.
bool TraceFolder::is_unfinished_name(std::string_view name, const wire::Identity& identity) const {
  NameText host;
  host << '.' << field_text(identity.host) << '.';
  const size_t start = name.rfind(host.view());
  if (!name.starts_with('.') || start == std::string_view::npos || !may_be_trace(slice(name, 1))) return false;
  std::string_view rest = slice(name, start + host.size());
  const bool has_pid = parse_integer(take_until(rest, '.')).has_value();
  const std::string_view nonce = take_until(rest, '.');
  return has_pid && nonce.size() == 6 && parse_integer(nonce, 16).has_value();
}

NameText TraceFolder::locate(int folder, const wire::Identity& identity) const {
  for (const NameText& name : {sibling_name(identity), main_name_, retired_name(identity)}) {
    wire::Header header;
    if (read_header_at(folder, name.c_str(), header) && header.identity.nonce == identity.nonce) return name;
  }
  return {};
}

// Processes that compete for the main name all rename its old file to the same new name. So only one succeeds, and no
// file is replaced.
bool TraceFolder::take_main_name(int folder, const char* current, const wire::Identity& identity,
                                 Arrival arrival) const {
  remove_if_empty(folder, main_name_.c_str(), retired_name(identity).c_str());
  if (wire::Header holder; read_header_at(folder, main_name_.c_str(), holder)) {
    if (same_run(holder.identity, identity) && holder.identity.attempt >= identity.attempt &&
        holder.clock.last_seen_ns >= identity.run_started_ns) {
      return false;
    }
    if (arrival == kLate && !same_run(holder.identity, identity) &&
        holder.identity.run_started_ns > identity.run_started_ns) {
      return false;
    }
    // A parent looks for its child's trace under trace.HOST.PID.bin, so the name with a nonce is used only if an
    // earlier process has taken that.
    NameText aside = sibling_name(holder.identity);
    if (wire::Header other;
        read_header_at(folder, aside.c_str(), other) && other.identity.nonce != holder.identity.nonce)
      aside = retired_name(holder.identity);
    if (!rename_unless_taken(folder, main_name_.c_str(), aside.c_str())) return false;
  }
  return rename_unless_taken(folder, current, main_name_.c_str());
}

int TraceFolder::open_folder(bool make_if_missing) const {
  if (!folder_.full() && !main_name_.full()) return open_path(folder_.view(), make_if_missing);
  errno = ENAMETOOLONG;
  return -1;
}

int TraceFolder::create(TraceWriter& writer, Extent extent, const Settings& settings) const {
  const Descriptor folder(open_folder(true));
  if (!folder) return errno;
  const wire::Identity& identity = writer.header().identity;
  const FolderTurn turn(folder.get());
  if (turn && writer.extent() == Extent::kNoFile) remove_unfinished_files(*this, folder.get(), identity, 0);
  if (const int error = fit_into_room(*this, folder.get(), writer, extent, settings); error != 0) return error;

  const NameText unfinished = unfinished_name(identity);
  const Descriptor file(openat(folder.get(), unfinished.c_str(), O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0600));
  if (!file) return errno;
  // The mapping keeps the lock after the descriptor is closed, until the process ends.
  const bool is_locked = flock(file.get(), LOCK_EX | LOCK_NB) == 0;
  const NameText small_file = writer.extent() == Extent::kSmall ? locate(folder.get(), identity) : NameText();
  if (const int error = writer.move_to(file.get(), extent); error != 0) {
    unlinkat(folder.get(), unfinished.c_str(), 0);
    return error;
  }
  if (is_locked) writer.set_flag(wire::kLockedWhileLive);
  fchmod(file.get(), settings.file_mode & ~0222);

  // While this process holds the folder's lock nobody else renames files, so the name is still that of its small trace.
  if (!small_file.empty() && turn && renameat(folder.get(), unfinished.c_str(), folder.get(), small_file.c_str()) == 0)
    return 0;
  if (!small_file.empty()) unlinkat(folder.get(), small_file.c_str(), 0);
  return publish(folder.get(), identity, settings.earlier_runs_kept, kPrompt);
}

int TraceFolder::publish(int folder, const wire::Identity& identity, unsigned earlier_runs_kept,
                         Arrival arrival) const {
  const NameText unfinished = unfinished_name(identity);
  if (take_main_name(folder, unfinished.c_str(), identity, arrival)) {
    remove_old_runs(*this, folder, identity, earlier_runs_kept);
    return 0;
  }
  if (rename_unless_taken(folder, unfinished.c_str(), sibling_name(identity).c_str()) ||
      rename_unless_taken(folder, unfinished.c_str(), retired_name(identity).c_str())) {
    return 0;
  }
  return errno;
}

void TraceFolder::finish(const wire::Identity& identity, mode_t mode) const {
  const Descriptor folder(open_folder(false));
  const Descriptor file(open_trace_at(folder.get(), locate(folder.get(), identity).c_str()));
  if (file) fchmod(file.get(), mode);
}

bool TraceFolder::holds_run(const wire::Identity& identity) const {
  const Descriptor folder(open_folder(false));
  wire::Header holder;
  // An id may be given to one run after another.
  return read_header_at(folder.get(), main_name_.c_str(), holder) && same_run(holder.identity, identity) &&
         (holder.clock.last_seen_ns >= identity.run_started_ns || holder.ending == wire::Ending::kNone);
}

bool TraceFolder::holds_child(const wire::Identity& parent, int pid) const {
  const Descriptor folder(open_folder(false));
  wire::Identity child = parent;
  child.pid = pid;
  bool found = is_trace_of_child(folder.get(), main_name_.c_str(), parent, pid) ||
               is_trace_of_child(folder.get(), sibling_name(child).c_str(), parent, pid);
  // The job is waiting in kill or waitpid, and the folder may be a data set's, with millions of files. So it is
  // searched only where the name depends on the child's rank, or an earlier process with its pid has the usual one.
  if (found || (!named_by_rank_ && faccessat(folder.get(), sibling_name(child).c_str(), F_OK, 0) != 0)) return found;
  constexpr int64_t kTimeLimitNs = 50'000'000;
  NameText marker;
  marker << '.' << pid;
  const int64_t deadline = clock_ns(CLOCK_THREAD_CPUTIME_ID) + kTimeLimitNs;
  size_t seen = 0;
  for_each_entry(folder.get(), [&](const char* name) {
    found = (names_vary_ || contains(name, marker.view())) && may_be_trace(name) &&
            is_trace_of_child(folder.get(), name, parent, pid);
    return !found && (++seen % 256 != 0 || clock_ns(CLOCK_THREAD_CPUTIME_ID) < deadline);
  });
  return found;
}

}  // namespace gputrace
