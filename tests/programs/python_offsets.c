// Prints a CPython version's structure offsets in the order of PythonLayout, to check python_layout() against.
#define Py_BUILD_CORE
#include <Python.h>
#include <frameobject.h>
#include <internal/pycore_interp.h>
#include <internal/pycore_runtime.h>
#include <stddef.h>
#if PY_MINOR_VERSION >= 14
#include <internal/pycore_interpframe_structs.h>
#endif
#if PY_MINOR_VERSION >= 11
#include <internal/pycore_frame.h>
#endif

#define SHOW(type, field) printf("%zu ", offsetof(type, field))
#define ABSENT printf("0 ")

int main(void) {
#if PY_MINOR_VERSION <= 10
  SHOW(PyThreadState, frame), ABSENT;
  SHOW(PyFrameObject, f_back), SHOW(PyFrameObject, f_code), SHOW(PyFrameObject, f_lasti);
  SHOW(PyFrameObject, f_globals), SHOW(PyFrameObject, f_localsplus), ABSENT, ABSENT;
  SHOW(PyCodeObject, co_varnames);
#else
#if PY_MINOR_VERSION <= 12
  SHOW(PyThreadState, cframe), SHOW(_PyCFrame, current_frame);
  SHOW(_PyInterpreterFrame, previous), SHOW(_PyInterpreterFrame, f_code), SHOW(_PyInterpreterFrame, prev_instr);
#else
  SHOW(PyThreadState, current_frame), ABSENT;
  SHOW(_PyInterpreterFrame, previous), SHOW(_PyInterpreterFrame, f_executable), SHOW(_PyInterpreterFrame, instr_ptr);
#endif
  SHOW(_PyInterpreterFrame, f_globals), SHOW(_PyInterpreterFrame, localsplus), SHOW(PyFrameObject, f_frame);
  SHOW(PyCodeObject, co_code_adaptive), SHOW(PyCodeObject, co_localsplusnames);
#endif
  SHOW(PyCodeObject, co_filename), SHOW(PyCodeObject, co_name), SHOW(PyCodeObject, co_names);
  SHOW(PyCodeObject, co_firstlineno);
#if PY_MINOR_VERSION == 9
  SHOW(PyCodeObject, co_lnotab);
#else
  SHOW(PyCodeObject, co_linetable);
#endif
  printf("%zu %zu ", sizeof(PyASCIIObject), sizeof(PyCompactUnicodeObject));
  SHOW(PyTupleObject, ob_item);
  SHOW(PyThreadState, exc_info), SHOW(_PyErr_StackItem, exc_value), SHOW(_PyErr_StackItem, previous_item);
  SHOW(PyBaseExceptionObject, traceback);
  SHOW(_PyRuntimeState, interpreters.main);
#if PY_MINOR_VERSION <= 10
  SHOW(PyInterpreterState, tstate_head);
#else
  SHOW(PyInterpreterState, threads.head);
#endif
  SHOW(PyThreadState, next), SHOW(PyThreadState, thread_id);
  PyASCIIObject string = {.state.kind = 1};
  printf("%zu %d ", sizeof(PyObject) - 16, __builtin_ctz(*(unsigned*)&string.state));
#if defined(Py_GIL_DISABLED) && PY_MINOR_VERSION >= 14
  SHOW(_PyInterpreterFrame, tlbc_index), SHOW(PyCodeObject, co_tlbc);
#else
  ABSENT, ABSENT;
#endif
  return 0;
}
