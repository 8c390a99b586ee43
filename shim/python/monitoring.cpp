#include "shim/python/monitoring.hpp"

#include "shim/python/caught_exceptions.hpp"
#include "shim/python/objects.hpp"
#include "shim/python/process_groups.hpp"
#include "shim/recording/session.hpp"
#include "shim/stacks/python_stack.hpp"

namespace gputrace::shim {
namespace {

// Python reserves the other sys.monitoring tool ids for debuggers, coverage, profilers and optimisers.
constexpr int kFreeIds[] = {4, 3};

// A forked child inherits the interpreter's callbacks, so these are not reset after a fork.
int tool_id;
bool has_tried, has_tried_groups;

PyObject* nothing() {
  python.retain(python.none);
  return python.none;
}

// Both callbacks get the code object, an offset in it, and the exception or the return value.
PyObject* on_exception_handled(PyObject*, PyObject* arguments) {
  if (size_of(arguments) == 3) count_caught_exception(item_of(arguments, 0), item_of(arguments, 2));
  return nothing();
}

PyObject* on_group_made(PyObject*, PyObject*) {
  if (recording()) note_process_groups({0, python_stack()});
  return nothing();
}

bool succeeded(PyObject* result) { return Reference(result) != nullptr; }

Reference monitoring() { return module_variable("sys", "monitoring"); }

// The numbers differ between versions.
int event_named(const char* name) {
  return static_cast<int>(
      integer_of(Reference(stored_attribute(Reference(stored_attribute(monitoring(), "events")), name))));
}

PyObject* give_way_and_use_id(PyObject* use_tool_id, PyObject* arguments) {
  if (tool_id != 0 && size_of(arguments) != 0 && integer_of(item_of(arguments, 0)) == tool_id)
    succeeded(python.call_method(monitoring(), "free_tool_id", "i", std::exchange(tool_id, 0)));
  return python.call(use_tool_id, arguments);
}

// The job must still get any tool id that it asks for. Up to 3.13, a freed id keeps its callbacks, so ours is freed at
// once. Later versions clear them, so there ours is freed only when the job asks for it.
void leave_id_to_job() {
  static constexpr PythonFunction kUseToolId{"use_tool_id", give_way_and_use_id};
  if (python.layout->minor <= 13) {
    succeeded(python.call_method(monitoring(), "free_tool_id", "i", tool_id));
  } else if (const Reference original(stored_attribute(monitoring(), kUseToolId.name)); original != nullptr) {
    const Reference wrapper(python.make_function(&kUseToolId, original, nullptr));
    if (wrapper != nullptr && python.set_attribute(monitoring(), kUseToolId.name, wrapper) != 0) python.clear_error();
  }
}

bool take_id(int id) { return succeeded(python.call_method(monitoring(), "use_tool_id", "is", id, "gputrace")); }

bool set_callback(int event, const PythonFunction& function) {
  const Reference callback(python.make_function(&function, nullptr, nullptr));
  return callback != nullptr && succeeded(python.call_method(monitoring(), "register_callback", "iiO", tool_id, event,
                                                             static_cast<PyObject*>(callback)));
}

void watch_exceptions() {
  static constexpr PythonFunction kCallback{"gputrace_exception_handled", on_exception_handled};
  const int* free = std::ranges::find_if(kFreeIds, take_id);
  if (free == std::end(kFreeIds)) return;
  tool_id = *free;
  const int event = event_named("EXCEPTION_HANDLED");
  if (set_callback(event, kCallback) && succeeded(python.call_method(monitoring(), "set_events", "ii", tool_id, event)))
    session.writer.set_flag(wire::kCountsCaughtExceptions);
  leave_id_to_job();
}

void watch_groups(PyObject* function) {
  static constexpr PythonFunction kCallback{"gputrace_group_made", on_group_made};
  const bool id_was_freed = python.layout->minor <= 13;
  if (tool_id == 0 || !is_built_in(function, "function") || (id_was_freed && !take_id(tool_id))) return;
  const Reference code(python.plain_attribute(function, Reference(python.make_string("__code__"))));
  const int event = event_named("PY_RETURN");
  if (code != nullptr && set_callback(event, kCallback)) {
    succeeded(
        python.call_method(monitoring(), "set_local_events", "iOi", tool_id, static_cast<PyObject*>(code), event));
  }
  if (id_was_freed) leave_id_to_job();
}

}  // namespace

void start_monitoring() {
  if (python.layout->minor < 12 || has_tried_groups || !is_built_in(monitoring(), "module")) return;
  if (!std::exchange(has_tried, true)) watch_exceptions();
  if (const Reference function = module_variable(kGroupsModule, "_new_group_with_tag"); function != nullptr) {
    has_tried_groups = true;
    watch_groups(function);
  }
}

}  // namespace gputrace::shim
