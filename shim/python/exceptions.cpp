#include "shim/python/exceptions.hpp"

#include "shim/base/rate_limit.hpp"
#include "shim/cpython/cells.hpp"
#include "shim/python/model_names.hpp"
#include "shim/python/objects.hpp"
#include "shim/python/packages.hpp"
#include "shim/python/variables.hpp"
#include "shim/recording/host_evidence.hpp"
#include "shim/recording/session.hpp"
#include "shim/stacks/python_stack.hpp"
#include "tracer/format/hash.hpp"

namespace gputrace::shim {
namespace {

constexpr size_t kDeepest = 128;
constexpr size_t kLongestChain = 100'000;
constexpr int kMostCauses = 2;

// These are too large for a small thread stack. Only the thread that holds the Note uses them.
TracebackFrame frame_storage[kDeepest];
wire::Value value_storage[wire::kMaxValues];

// After with_traceback(None), an exception holds None in place of one.
bool is_traceback(const PyObject* object) { return object != nullptr && type_name(object) == "traceback"; }

const PyObject* next_entry(const PyObject* traceback) {
  return is_traceback(traceback) ? member<PyObject*>(traceback, python_offset::kTracebackNext) : nullptr;
}

const PyObject* traceback_of(const PyObject* exception) {
  return field<PyObject*>(exception, python.layout->exception_traceback);
}

// The innermost frames, outermost first.
std::span<TracebackFrame> read_frames(const PyObject* traceback) {
  TracebackFrame* frames = frame_storage;
  size_t length = 0;
  for (const PyObject* entry = traceback; is_traceback(entry) && length < kLongestChain; entry = next_entry(entry))
    ++length;
  for (; length > kDeepest; --length) traceback = next_entry(traceback);
  size_t count = 0;
  for (; count < length; traceback = next_entry(traceback)) {
    PyObject* object = member<PyObject*>(traceback, python_offset::kTracebackFrame);
    const uint64_t data = own_frames().frame_of_object(word(object));
    auto* code = reinterpret_cast<PyObject*>(own_frames().code_of(data));
    const wire::Id id = python_frame_id(count == 0 ? 0 : frames[count - 1].id, code,
                                        member<int>(traceback, python_offset::kTracebackInstruction));
    frames[count++] = {object, reinterpret_cast<const void*>(data), code, id};
  }
  return {frames, count};
}

// Pools and schedulers catch a task's exception and pass it on, so a worker that could not start CUDA may exit
// normally. Its trace must be saved all the same.
bool tells_of_failed_start(std::string_view message) {
  return has_called_cuda() && !session.cuda_ready && (contains(message, "CUDA") || contains(message, "GPU"));
}

// The exhausted resource may be free again when the process ends, so these errors make the shim sample the host at
// once.
bool tells_of_shortage(std::string_view message) {
  return contains(message, "No space left") || contains(message, "Too many open files") ||
         contains(message, "shared memory") || contains(message, "failed writing");
}

void record(const Note& note, wire::FailureKind kind, PyObject* exception, PyObject* traceback, bool is_final,
            int causes_left) {
  if (causes_left > 0) {
    const Reference cause(python.exception_cause(exception));
    const Reference context(python.exception_context(exception));
    if (PyObject* earlier = cause != nullptr ? cause : context; is_a(earlier, Family::kException)) {
      record(note, wire::FailureKind::kCause, earlier, Reference(python.exception_traceback(earlier)), is_final,
             causes_left - 1);
    }
  }
  // A small trace keeps its last room for the exception that ends the process.
  const bool has_room =
      is_final || recording() || session.writer.header().definitions_used < session.writer.definition_capacity() / 2;
  const std::span<TracebackFrame> frames = read_frames(has_room ? traceback : nullptr);
  name_unreduced_parameters(frames, exception);
  std::string_view cell;
  for (const TracebackFrame& frame : frames) {
    if (cell.empty()) cell = cell_text(python_text<512>(field<PyObject*>(frame.code, python.layout->code_file)).view());
  }
  note.write_failure({.kind = kind, .site = {0, frames.empty() ? 0 : frames.back().id}},
                     read_variables(frames, value_storage), type_name(exception), exception_message(exception).view(),
                     kind == wire::FailureKind::kShown ? cell : "");
}

}  // namespace

// Builds the message from the exception's arguments, because str() could run the user's code. A long message keeps both
// ends, since wrappers put the real error last.
FixedText<wire::kMaxMessage> exception_message(const PyObject* exception) {
  constexpr size_t kHalf = wire::kMaxMessage / 2 - 8;
  FixedText<wire::kMaxMessage> message;
  const PyObject* arguments = member<PyObject*>(exception, python_offset::kExceptionArguments);
  const bool has_errno = python.is_subtype(type_of(exception), *python.os_error) != 0 &&
                         is_a(arguments, Family::kTuple) && size_of(arguments) >= 2 &&
                         is_a(item_of(arguments, 0), Family::kInteger);
  for (size_t index = 0; is_a(arguments, Family::kTuple) && index < std::min<size_t>(size_of(arguments), 4); ++index) {
    PyObject* argument = item_of(arguments, index);
    // As Python prints an OSError.
    if (index == 0 && has_errno) message << "[Errno ";
    if (index != 0) message << (index == 1 && has_errno ? "] " : ", ");
    if (int overflow = 0; is_a(argument, Family::kInteger)) {
      message << python.to_integer(argument, &overflow);
    } else if (!is_a(argument, Family::kString)) {
      message << '<' << type_name(argument) << '>';
    } else if (size_of(argument) <= 2 * kHalf) {
      message << python_text<wire::kMaxMessage>(argument).view();
    } else {
      message << python_text<kHalf>(argument).view() << "\n...\n"
              << python_text<kHalf + 1>(argument, size_of(argument) - kHalf).view();
    }
  }
  // An OSError's file name is not among its arguments. It is the sixth field after the traceback.
  const PyObject* file =
      has_errno ? field<PyObject*>(exception, python.layout->exception_traceback + 6 * sizeof(void*)) : nullptr;
  if (is_a(file, Family::kString)) message << ": '" << python_text<400>(file).view() << '\'';
  return message;
}

const PyObject* last_traceback_entry(const PyObject* traceback) {
  for (size_t steps = 0; next_entry(traceback) != nullptr && steps < kLongestChain; ++steps)
    traceback = next_entry(traceback);
  return traceback;
}

wire::Id traceback_id(const Note&, const PyObject* exception) {
  const std::span<TracebackFrame> frames = read_frames(traceback_of(exception));
  return frames.empty() ? 0 : frames.back().id;
}

uint64_t hash_of_traceback(const PyObject* exception) {
  uint64_t hash = mix(word(type_of(exception)), code_epoch.load(kRelaxed));
  const PyObject* entry = traceback_of(exception);
  for (size_t depth = 0; is_traceback(entry) && depth < kDeepest; ++depth, entry = next_entry(entry)) {
    const uint64_t frame = own_frames().frame_of_object(member<uint64_t>(entry, python_offset::kTracebackFrame));
    hash = mix(hash, own_frames().code_of(frame) << 16 ^ member<uint32_t>(entry, python_offset::kTracebackInstruction));
  }
  return hash;
}

// The thread holds the exception, which holds its traceback, so all of it stays while the thread is in native code.
bool note_exception_in_flight() {
  static RateLimit limit;
  const void* thread = load_acquire(python.layout) != nullptr ? own_thread_state() : nullptr;
  const auto* exception =
      reinterpret_cast<PyObject*>(thread != nullptr ? own_frames().exception_in_flight(word(thread)) : 0);
  const uint64_t identity = exception != nullptr ? mix(word(exception), word(traceback_of(exception))) : 0;
  if (std::exchange(this_thread.exception_in_flight, identity) == identity || identity == 0) return identity != 0;
  if (!limit.allows()) {
    this_thread.exception_in_flight = 0;
    return false;
  }
  if (const Note note; note) {
    note.write_failure({.kind = wire::FailureKind::kInFlight, .site = {0, traceback_id(note, exception)}}, {},
                       type_name(exception), exception_message(exception).view());
  }
  return true;
}

void record_exception(wire::FailureKind kind, PyObject* exception, PyObject* traceback) {
  // Late in its shutdown, asking Python for its modules is fatal.
  if (python.is_initialised() == 0) return;
  const Note note;
  if (!note) return;
  const Restore level(this_thread.level, Level::kShim);
  const NoCollection no_collection;
  note_packages();
  record(note, kind, exception, traceback, kind != wire::FailureKind::kReported, kMostCauses);
  if (kind == wire::FailureKind::kUncaught) session.writer.set_flag(wire::kUncaughtFailure);
  // A rank's caught exception reaches a file only if the rank goes on to use CUDA, or to fail.
  const auto message = exception_message(exception);
  if (kind == wire::FailureKind::kUncaught || was_forked_after_init() || tells_of_failed_start(message.view()))
    note.persist();
  if (kind != wire::FailureKind::kReported || tells_of_shortage(message.view())) note_host(note);
}

}  // namespace gputrace::shim
