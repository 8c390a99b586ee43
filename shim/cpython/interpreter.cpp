#include "shim/cpython/interpreter.hpp"

#include <dlfcn.h>

#include "shim/loader/loader.hpp"
#include "tracer/writer/trace_writer.hpp"

namespace gputrace::shim {

Interpreter python;

namespace {

constinit PythonLayout own_layout{};

// "3.12.1 (main, ..." gives the layout of 3.12. Pre-releases may differ from it, and get none.
const PythonLayout* layout_for(std::string_view description) {
  std::string_view version = take_until(description, ' ');
  const int major = parse_integer(take_until(version, '.')).value_or(0);
  const int minor = parse_integer(take_until(version, '.')).value_or(0);
  python.version = major * 100 + minor;
  if (major != 3 || version.find_first_of("abr") != std::string_view::npos) return nullptr;

  uint64_t published[kPublishedWords]{};
  if (const void* runtime = minor >= 13 ? find_symbol(RTLD_DEFAULT, "_PyRuntime") : nullptr)
    memcpy(published, runtime, sizeof published);
  const std::optional<PythonLayout> layout = python_layout(minor, published);
  return layout ? &(own_layout = *layout) : nullptr;
}

}  // namespace

bool find_python() {
  if (python.version != 0) return python.layout != nullptr;
  bool complete = true;
  const auto find = [&]<class Pointer>(Pointer& target, const char* name) {
    target = reinterpret_cast<Pointer>(find_symbol(RTLD_DEFAULT, name));
    complete &= target != nullptr;
  };
  const char* (*description)() = nullptr;
  find(description, "Py_GetVersion");
  if (!complete) return false;
  const PythonLayout* layout = layout_for(description());
  const PyObject* type_type = nullptr;
  find(type_type, "PyType_Type");
  if (layout == nullptr || !complete) return false;
  // A build that traces references has a larger object header.
  if (field<PyObject*>(type_type, python_offset::kType + layout->header_growth) != type_type) return false;

  find(python.code_type, "PyCode_Type");
  find(python.os_error, "PyExc_OSError");
  find(python.is_subtype, "PyType_IsSubtype");
  find(python.is_initialised, "Py_IsInitialized");
  find(python.this_thread_state, "PyGILState_GetThisThreadState");
  find(python.add_pending_call, "Py_AddPendingCall");
  find(python.add_audit_hook, "PySys_AddAuditHook");
  find(python.release, "Py_DecRef");
  find(python.retain, "Py_IncRef");
  find(python.clear_error, "PyErr_Clear");
  find(python.handled_exception, "PyErr_GetExcInfo");
  find(python.exception_traceback, "PyException_GetTraceback");
  find(python.exception_cause, "PyException_GetCause");
  find(python.exception_context, "PyException_GetContext");
  find(python.modules, "PyImport_GetModuleDict");
  find(python.dict_item, "PyDict_GetItem");
  find(python.dict_item_named, "PyDict_GetItemString");
  find(python.dict_next, "PyDict_Next");
  find(python.instance_dict, "PyObject_GenericGetDict");
  find(python.type_lookup, "_PyType_Lookup");
  find(python.make_string, "PyUnicode_FromString");
  find(python.call_method, "PyObject_CallMethod");
  find(python.to_integer, "PyLong_AsLongLongAndOverflow");
  find(python.none, "_Py_NoneStruct");
  find(python.yes, "_Py_TrueStruct");
  find(python.plain_attribute, "PyObject_GenericGetAttr");
  find(python.set_attribute, "PyObject_SetAttrString");
  find(python.make_function, "PyCFunction_NewEx");
  find(python.call, "PyObject_CallObject");
  if (layout->minor >= 12) find(python.frame_variable, "PyFrame_GetVar");
  find(python.list_slice, "PyList_GetSlice");
  // A free-threaded build collects only between instructions, so the collector is left alone; another thread may be
  // switching it off too.
  if (layout->is_free_threaded()) {
    find(python.lock_object, "PyCriticalSection_Begin");
    find(python.unlock_object, "PyCriticalSection_End");
  } else if (layout->minor >= 10) {
    find(python.disable_gc, "PyGC_Disable");
    find(python.enable_gc, "PyGC_Enable");
  }
  if (complete) store_release(python.layout, layout);
  return complete;
}

size_t encode_utf8(const PyObject* string, size_t first, char* buffer, size_t capacity) {
  if (!is_a(string, Family::kString)) return 0;
  return own_frames().text(word(string), {buffer, capacity}, first).size();
}

}  // namespace gputrace::shim
