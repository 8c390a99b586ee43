#include "shim/recording/session.hpp"

#include <pthread.h>
#include <sys/mman.h>
#include <sys/prctl.h>

#include <csignal>

#include "shim/base/fork_gate.hpp"
#include "shim/base/glibc.hpp"
#include "shim/base/own_stack.hpp"
#include "shim/recording/description.hpp"
#include "shim/recording/host_evidence.hpp"

#include "tracer/writer/run_identity.hpp"
#include "tracer/writer/trace_file.hpp"

namespace gputrace::shim {

extern "C" [[gnu::visibility("hidden")]] WipedAfterFork __start_per_trace[], __stop_per_trace[];

constinit Session session{};

namespace {

struct SessionDetails {
  Lock lock;
  Cursor failures;
  bool complained;
};

PER_TRACE(SessionDetails, details);

constinit Settings settings;
constinit std::optional<TraceFile> file;
constinit PathText start_directory;
std::atomic<int> traced_pid;
bool forked_after_init;
pthread_key_t thread_end_key;
bool has_thread_end_key;

void start_notes() {
  settings = read_settings();
  if (recording_disabled()) {
    session.phase = Phase::kOff;
  } else if (!session.writer.start(settings.buffer_bytes)) {
    complain("not recording: no memory for the trace; lower GPUTRACE_BUFFER");
    session.phase = Phase::kOff;
  } else {
    identify_process(session.writer.header().identity);
    if (forked_after_init) session.writer.set_flag(wire::kForkedAfterInit);
    session.writer.header().job_array = job_array();
    describe_command(start_directory.view());
    session.phase = Phase::kNotes;
  }
}

bool create_file(Extent extent) {
  if (recording_disabled()) {
    session.phase = Phase::kOff;
    return false;
  }
  note_environment();
  // A child would inherit the descriptor, and with it the lock that says that this process lives.
  const NoFork no_fork;
  if (!file) file.emplace();
  const bool created = file->create(session.writer, extent, settings, output_pattern(start_directory.view()).view());
  if (!file->complaint().empty()) complain(file->complaint());
  if (!created) {
    session.phase = Phase::kOff;
    return false;
  }
  if (!settings.complaint.empty()) complain(settings.complaint.view());
  return true;
}

void wipe(char* start, size_t size) {
  const uintptr_t page = getpagesize();
  char* first = start + (-word(start) & (page - 1));
  char* last = start + size - (word(start + size) & (page - 1));
  if (first < last && madvise(first, last - first, MADV_DONTNEED) == 0) {
    memset(start, 0, first - start);
    memset(last, 0, start + size - last);
  } else {
    memset(start, 0, size);
  }
}

void after_fork_in_child() {
  const Restore keep_errno(errno);
  open_fork_gate_in_child();
  traced_pid = getpid();
  forked_after_init |= session.cuda_ready;
  this_thread = {.level = this_thread.level};
  details.lock = {};
  if (session.phase == Phase::kIdle) return;
  session.writer.abandon();
  for (const WipedAfterFork& state : std::span(__start_per_trace, __stop_per_trace))
    wipe(static_cast<char*>(state.start), state.size);
  session.writer = {};
  file.reset();
  session.cuda_ready = session.mask_unsettled = false;
  if (session.phase != Phase::kOff) session.phase = Phase::kIdle;
}

void release_chunks(void*) {
  if (!is_traced_process()) return;
  session.writer.release(this_thread.calls, wire::kCallRing);
  session.writer.release(this_thread.collectives, wire::kCollectiveRing);
  this_thread.id = 0;
}

void write_ending(wire::Ending ending, int exit_code, bool failed) {
  const NoCancellation no_cancellation;
  const bool rank_failed = failed && was_started_as_rank();
  if (session.phase == Phase::kIdle && !rank_failed) return;
  const Note note;
  if (!note) return;
  if (rank_failed || (failed && session.phase == Phase::kProbing)) note.persist();
  if (failed) note_host_after_failure(note);
  wire::Header& header = session.writer.header();
  session.writer.update_clock();
  header.exit_code = exit_code;
  store_release(header.ending, ending);
  if (session.writer.extent() == Extent::kNoFile) return;
  file->finish(session.writer, settings);
  if (!file->complaint().empty()) complain(file->complaint());
}

}  // namespace

void complain(std::string_view message) {
  if (std::exchange(details.complained, true)) return;
  FixedText<1400> line;
  line << "gputrace: " << message << '\n';
  sigset_t quiet, before, pending;
  sigemptyset(&quiet);
  sigaddset(&quiet, SIGPIPE);
  sigaddset(&quiet, SIGXFSZ);
  sigprocmask(SIG_BLOCK, &quiet, &before);
  sigpending(&pending);
  const bool was_pending = sigismember(&pending, SIGPIPE) == 1 || sigismember(&pending, SIGXFSZ) == 1;
  if (const timespec now{}; write(STDERR_FILENO, line.c_str(), line.size()) < 0 && !was_pending) {
    sigtimedwait(&quiet, nullptr, &now);
  }
  sigprocmask(SIG_SETMASK, &before, nullptr);
}

void initialise_process() {
  if (int none = 0; !runs_on_glibc() || !traced_pid.compare_exchange_strong(none, getpid())) return;
  if (char path[1024]; syscall(SYS_getcwd, path, sizeof path) > 0)
    start_directory << path;
  else
    start_directory << '.';
  __register_atfork(close_fork_gate, open_fork_gate_in_parent, after_fork_in_child, nullptr);
  has_thread_end_key = pthread_key_create(&thread_end_key, release_chunks) == 0;
}

bool was_forked_after_init() { return forked_after_init; }

bool is_traced_process() {
  initialise_process();
  return traced_pid == getpid();
}

void introduce_thread() {
  this_thread.error_number = &errno;
  this_thread.id = static_cast<int32_t>(syscall(SYS_gettid));
  char name[16]{};
  prctl(PR_GET_NAME, name);
  this_thread.runs_backward = field_text(name).starts_with("pt_autograd");
  if (has_thread_end_key && has_called_cuda()) pthread_setspecific(thread_end_key, &this_thread);
}

Note::Note() : errno_(errno), in_note_(this_thread.in_note) {
  if (this_thread.in_note || session.phase == Phase::kOff || !is_traced_process()) return;
  no_cancellation_.emplace();
  this_thread.in_note = true;
  if (!holding_.emplace(details.lock)) return;
  if (session.phase == Phase::kIdle) start_notes();
  open_ = session.phase != Phase::kOff;
}

void Note::persist() const {
  if (open_ && session.writer.extent() == Extent::kNoFile && create_file(Extent::kSmall)) note_host(*this);
}

void Note::write_failure(wire::Failure failure, std::span<const wire::Value> values, std::string_view type,
                         std::string_view message, std::string_view cell) const {
  type = slice(type, 0, 200);
  message = slice(message, 0, wire::kMaxMessage);
  cell = slice(cell, 0, wire::kMaxCell);
  const size_t room = session.writer.header().rings[wire::kFailureRing].chunk_size - sizeof(wire::Chunk) -
                      wire::align8(sizeof failure + type.size() + message.size() + cell.size());
  values = values.first(std::min({values.size(), wire::kMaxValues, room / sizeof(wire::Value)}));
  failure.size = wire::align8(sizeof failure + values.size_bytes() + type.size() + message.size() + cell.size());
  failure.value_count = values.size();
  if (failure.thread == 0) failure.thread = static_cast<int32_t>(syscall(SYS_gettid));
  if (failure.ticks == 0) failure.ticks = ticks();
  failure.type_size = type.size();
  failure.message_size = message.size();
  failure.cell_size = cell.size();
  char* next = session.writer.reserve(details.failures, wire::kFailureRing, failure.size);
  if (next == nullptr) return;
  for (const std::string_view part :
       {bytes_of(&failure), bytes_of(values.data(), values.size()), type, message, cell}) {
    next = std::copy(part.begin(), part.end(), next);
  }
  details.failures.commit(failure.size);
  session.writer.update_clock();
}

void Note::begin_probing(std::string_view api_names) const {
  if (!open_ || session.phase != Phase::kNotes) return;
  session.writer.define(wire::ApiNames{}, api_names);
  session.writer.set_flag(wire::kOnlyProbed);
  session.writer.set_flag(wire::kUsedGpu);
  session.phase = Phase::kProbing;
}

void Note::persist_unless_helper() const {
  if (!open_ || session.writer.extent() != Extent::kNoFile) return;
  const wire::Identity& identity = session.writer.header().identity;
  if (was_started_as_rank() || !run_has_trace(output_pattern(start_directory.view()).view(), identity)) persist();
}

void Note::begin_recording() const {
  if (!open_ || session.phase != Phase::kProbing) return;
  const bool had_file = session.writer.extent() != Extent::kNoFile;
  if (create_file(Extent::kFull)) {
    details.failures = {};  // Its ring has moved.
    if (!had_file) note_host(*this);
    if ((session.writer.header().flags & wire::kShrunk) != 0)
      complain("there is little room, so this trace is smaller than GPUTRACE_BUFFER");
    session.phase = Phase::kRecording;
  } else if (had_file && !recording_disabled()) {
    session.writer.count_drop(wire::kDropEvent);
    session.phase = Phase::kCramped;
  }
}

bool child_has_trace(int pid) {
  const Note note;
  if (!note) return false;
  const wire::Identity& identity = session.writer.header().identity;
  return gputrace::child_has_trace(output_pattern(start_directory.view()).view(), identity, pid);
}

void note_ending(wire::Ending ending, int exit_code) {
  const bool failed = ending != wire::Ending::kExited || exit_code != 0;
  if (session.phase == Phase::kOff || (session.phase == Phase::kIdle && !(failed && has_rank_variable()))) return;
  on_own_stack([&] { write_ending(ending, exit_code, failed); });
}

}  // namespace gputrace::shim
