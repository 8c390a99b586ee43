#include "shim/python/collections.hpp"

#include "shim/python/objects.hpp"
#include "shim/recording/step_clock.hpp"
#include "shim/stacks/python_stack.hpp"

namespace gputrace::shim {
namespace {

// A forked child inherits the callback, so this flag is not reset after a fork.
bool is_watching;

// gc.callbacks passes the phase, and a dictionary of counts.
PyObject* on_collection(PyObject*, PyObject* arguments) {
  if (recording() && !this_thread.in_note && size_of(arguments) == 2 && is_a(item_of(arguments, 0), Family::kString)) {
    const Restore keep_errno(errno);
    if (python_text<8>(item_of(arguments, 0)).view() == "start")
      begin_collection();
    else
      end_collection([] { return wire::Site{0, python_stack()}; });
  }
  python.retain(python.none);
  return python.none;
}

}  // namespace

void watch_collections() {
  static constexpr PythonFunction kCallback{"gputrace_collection", on_collection};
  if (is_watching) return;
  const Reference callbacks = module_variable("gc", "callbacks");
  if (!is_built_in(callbacks, "list")) return;
  is_watching = true;
  const Reference callback(python.make_function(&kCallback, nullptr, nullptr));
  if (callback == nullptr) return;
  const Reference result(python.call_method(callbacks, "append", "O", static_cast<PyObject*>(callback)));
}

}  // namespace gputrace::shim
