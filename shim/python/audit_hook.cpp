#include "shim/python/audit_hook.hpp"

#include "shim/base/rate_limit.hpp"
#include "shim/cpython/cells.hpp"
#include "shim/process/libraries.hpp"
#include "shim/python/exceptions.hpp"
#include "shim/python/survey.hpp"
#include "shim/recording/session.hpp"
#include "shim/stacks/python_stack.hpp"
#include "tracer/format/cuda_refusals.hpp"
#include "tracer/format/hash.hpp"
#include "tracer/inspect/small_file.hpp"
#include "tracer/writer/run_identity.hpp"

namespace gputrace::shim {
namespace {

using wire::FailureKind;

std::atomic<bool> watching;
std::atomic<bool> inspection_pending;

// Exceptions are not recorded in a process that has nothing to do with GPUs.
bool failures_matter() {
  return !this_thread.in_note && (has_called_cuda() || was_forked_after_init() || has_rank_variable());
}

// Conflicting libraries make a framework fail at its import, before any CUDA call.
bool is_failed_gpu_import(const PyObject* exception) {
  if (this_thread.in_note || (type_name(exception) != "ImportError" && type_name(exception) != "OSError")) return false;
  const auto message = exception_message(exception);
  return contains(message.view(), "undefined symbol: nccl") || contains(message.view(), "undefined symbol: cu") ||
         contains(message.view(), "undefined symbol: __nv") || contains(message.view(), "undefined symbol: __cuda") ||
         (contains(message.view(), "not defined in file libcu") && contains(message.view(), "link time reference"));
}

// A framework built without CUDA also fails before any call. So may a process that only re-raises a worker's failure to
// start CUDA.
bool is_refused_cuda(const PyObject* exception) {
  if (this_thread.in_note) return false;
  const auto message = exception_message(exception);
  return refuses_cuda(message.view()) || finds_no_gpu(message.view());
}

// A launcher need not call CUDA, but whether it was told to stop decides whether its ranks' deaths are failures.
bool is_interruption_of_launcher(const PyObject* exception) {
  if (session.phase != Phase::kNotes) return false;
  if (type_name(exception) != "SignalException" && type_name(exception) != "KeyboardInterrupt") return false;
  const Note note;
  return note && session.writer.extent() != Extent::kNoFile;
}

bool is_named(PyObject* code, std::string_view name) {
  return python_text<32>(field<PyObject*>(code, python.layout->code_name)).view() == name;
}

bool reports_thread_failure(PyObject* code) { return is_named(code, "invoke_excepthook"); }

// Addresses alone do not identify an exception: the next one, in any thread, usually reuses those of the one just
// freed.
uint64_t identity_of(const PyObject* exception, const PyObject* traceback, FailureKind kind) {
  const auto instruction = member<uint32_t>(last_traceback_entry(traceback), python_offset::kTracebackInstruction);
  uint64_t identity = hash_text(exception_message(exception).view(), instruction);
  for (const uint64_t part : {word(exception), word(type_of(exception)), word(traceback), static_cast<uint64_t>(kind),
                              static_cast<uint64_t>(syscall(SYS_gettid))})
    identity = mix(identity, part);
  return identity;
}

// Records the exception being handled, if its traceback ends with `last_entry` or that is null.
void note_handled_exception(const PyObject* last_entry) {
  static RateLimit limit;
  // One report walks the same traceback several times.
  static std::atomic<uint64_t> previous;
  static std::atomic<int64_t> previous_ns;

  PyObject *raw_type = nullptr, *raw_value = nullptr, *raw_traceback = nullptr;
  python.handled_exception(&raw_type, &raw_value, &raw_traceback);
  const Reference type(raw_type), value(raw_value), unused(raw_traceback);
  if (!is_a(value, Family::kException)) return;
  const Reference traceback(python.exception_traceback(value));
  if (traceback == nullptr || type_name(traceback) != "traceback") return;
  if (last_entry != nullptr && last_entry != last_traceback_entry(traceback)) return;

  // A handler that looks at its own traceback, as the standard library's types.py does, is reporting nothing.
  if (last_entry != nullptr && is_running(member<PyObject*>(traceback, python_offset::kTracebackFrame))) return;

  FailureKind kind = FailureKind::kReported;
  if (any_python_frame([](PyObject* code) { return is_named(code, "showtraceback"); }))
    kind = FailureKind::kShown;
  else if (any_python_frame(reports_thread_failure))
    kind = FailureKind::kUncaughtInThread;
  const uint64_t identity = identity_of(value, traceback, kind);
  const int64_t now = clock_ns(CLOCK_MONOTONIC_COARSE);
  if (identity == previous && now - previous_ns < 20'000'000) return;
  if (kind == FailureKind::kReported && !limit.allows()) {
    if (const Note note; note) session.writer.set_flag(wire::kSkippedExceptions);
    return;
  }
  previous = identity;
  previous_ns = now;
  record_exception(kind, value, traceback);
}

// New code objects are rare, and always follow an audit event such as "compile", so cached ones are forgotten then.
void on_compile(PyObject* arguments) {
  forget_python_code();
  const PyObject* source = item_of(arguments, 0);
  if (!is_a(source, Family::kBytes)) return;
  remember_cell(python_text<512>(item_of(arguments, 1)).view(), bytes_in(source));
}

int on_audit_event(const char* name, PyObject* arguments, void*) {
  if (name[0] != 'o' && name[0] != 'c' && name[0] != 'm' && name[0] != 's') return 0;
  const std::string_view event = name;
  // sys.audit lets a program raise any event with any arguments.
  const size_t count = is_a(arguments, Family::kTuple) ? size_of(arguments) : 0;
  if (event == "object.__getattr__" && count == 2) {
    // Whatever formats a traceback reads tb_frame, while the frames are still alive.
    const PyObject* object = item_of(arguments, 0);
    if (type_name(object) == "traceback" && member<PyObject*>(object, python_offset::kTracebackNext) == nullptr &&
        failures_matter()) {
      note_handled_exception(object);
    }
  } else if (event == "open") {
    // Before 3.13, C code prints a thread's traceback, and its only audit event is the opening of the source files.
    if (python.layout->minor < 13 && has_called_cuda() && !this_thread.in_note &&
        any_python_frame(reports_thread_failure)) {
      note_handled_exception(nullptr);
    }
  } else if (event == "sys.excepthook" && count == 4) {
    PyObject* traceback = item_of(arguments, 3);
    PyObject* exception = item_of(arguments, 2);
    if (is_a(exception, Family::kException) && (failures_matter() || is_failed_gpu_import(exception) ||
                                                is_refused_cuda(exception) || is_interruption_of_launcher(exception))) {
      describe_libraries();
      record_exception(FailureKind::kUncaught, exception, type_name(traceback) == "traceback" ? traceback : nullptr);
    }
  } else if (event == "compile" && count == 2) {
    on_compile(arguments);
  } else if (event == "code.__new__" || event.starts_with("marshal.load")) {
    forget_python_code();
  }
  return 0;
}

void watch() {
  if (!find_python() || watching.exchange(true)) return;
  if (python.add_audit_hook(on_audit_event, nullptr) != 0) python.clear_error();
  on_new_python_stack = request_survey;
}

// An audit hook is allocated with the current allocator. If Python then switches to a debugging allocator, that one
// refuses to free it.
bool allocator_may_change() {
  char buffer[4096];
  const std::string_view arguments = read_small_file("/proc/self/cmdline", buffer);
  return variable("PYTHONMALLOC") != nullptr || variable("PYTHONDEVMODE") != nullptr ||
         contains(arguments, {"dev\0", 4}) ||
         !base_name(slice(arguments, 0, arguments.find('\0'))).starts_with("python");
}

}  // namespace

void watch_starting_python() {
  // Only a rank can fail before its first extension module and still need a trace.
  // An interpreter that already runs means that the shim was injected, on a thread without the GIL.
  if (find_python() && python.is_initialised() == 0 && has_rank_variable() && !allocator_may_change()) watch();
}

void watch_running_python() {
  if (watching || session.phase == Phase::kOff || !find_python()) return;
  if (python.is_initialised() != 0 && python.this_thread_state() != nullptr) watch();
}

void inspect_when_python_catches() {
  // Pending calls run on the main thread, so they can only see its exceptions.
  if (!watching || this_thread.id != getpid() || python_stack() == 0 || inspection_pending.exchange(true)) return;
  const auto inspect = [](void*) {
    inspection_pending = false;
    if (failures_matter()) note_handled_exception(nullptr);
    return 0;
  };
  if (python.add_pending_call(inspect, nullptr) != 0) inspection_pending = false;
}

}  // namespace gputrace::shim
