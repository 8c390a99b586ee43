// Prints a CPython version's structure offsets in the order of PythonThreadLayout, to check the table against.
#define Py_BUILD_CORE
#include <Python.h>
#include <internal/pycore_interp.h>
#include <internal/pycore_runtime.h>
#include <stddef.h>

#define SHOW(type, field) printf("%zu ", offsetof(type, field))

int main(void) {
  SHOW(_PyRuntimeState, interpreters.main);
#if PY_MINOR_VERSION <= 10
  SHOW(PyInterpreterState, tstate_head);
#else
  SHOW(PyInterpreterState, threads.head);
#endif
  SHOW(PyThreadState, next), SHOW(PyThreadState, thread_id), SHOW(PyCodeObject, co_firstlineno);
#if PY_MINOR_VERSION == 9
  SHOW(PyCodeObject, co_lnotab);
#else
  SHOW(PyCodeObject, co_linetable);
#endif
  return 0;
}
