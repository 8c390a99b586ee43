// The process's CPython, reached through dlsym and per-version offsets. The shim links no libpython.
#pragma once

#include <sys/types.h>

#include "shim/base/containers.hpp"
#include "tracer/format/text.hpp"
#include "tracer/inspect/python_walker.hpp"

namespace gputrace::shim {

struct PyObject;

// CPython's PyMethodDef, for a function that takes a tuple.
struct PythonFunction {
  const char* name;
  PyObject* (*body)(PyObject* self, PyObject* arguments);
  int flags = 1;
  const char* documentation = nullptr;
};

struct Interpreter {
  const PythonLayout* layout;  // Set last; null without a supported interpreter.
  uint32_t version;
  const PyObject* code_type;
  PyObject* const* os_error;
  PyObject* none;
  const PyObject* yes;

  // Safe without the GIL.
  int (*is_initialised)();
  const void* (*this_thread_state)();
  int (*add_pending_call)(int (*)(void*), void*);
  int (*add_audit_hook)(int (*)(const char*, PyObject*, void*), void*);

  // The rest need the GIL, or in a free-threaded build a thread that is running Python.
  int (*is_subtype)(PyObject*, PyObject*);
  void (*release)(PyObject*);
  void (*retain)(PyObject*);
  void (*clear_error)();
  void (*handled_exception)(PyObject** type, PyObject** value, PyObject** traceback);
  PyObject* (*exception_traceback)(PyObject*);
  PyObject* (*exception_cause)(PyObject*);
  PyObject* (*exception_context)(PyObject*);
  PyObject* (*modules)();
  PyObject* (*dict_item)(PyObject* dict, PyObject* key);
  PyObject* (*dict_item_named)(PyObject* dict, const char* key);
  int (*dict_next)(PyObject* dict, ssize_t* position, PyObject** key, PyObject** value);
  PyObject* (*instance_dict)(PyObject*, void*);
  PyObject* (*type_lookup)(PyObject* type, PyObject* name);
  PyObject* (*make_string)(const char*);
  PyObject* (*call_method)(PyObject*, const char* name, const char* format, ...);
  long long (*to_integer)(PyObject*, int* overflow);
  PyObject* (*plain_attribute)(PyObject*, PyObject* name);  // Passes over a class's __getattr__.
  int (*set_attribute)(PyObject*, const char* name, PyObject* value);
  PyObject* (*make_function)(const PythonFunction*, PyObject* self, PyObject* module);
  PyObject* (*call)(PyObject* function, PyObject* arguments);
  PyObject* (*frame_variable)(PyObject* frame, PyObject* name);  // From 3.12.
  int (*disable_gc)();                                           // From 3.10.
  int (*enable_gc)();
  PyObject* (*list_slice)(PyObject* list, ssize_t first, ssize_t end);
  void (*lock_object)(void* section, PyObject*);  // These two are only in free-threaded builds.
  void (*unlock_object)(void* section);
};

extern Interpreter python;

// Whether a supported interpreter is in the global scope.
bool find_python();

template <class T>
T field(const void* object, size_t offset) {
  T value;
  memcpy(&value, static_cast<const char*>(object) + offset, sizeof(T));  // NOLINT(bugprone-sizeof-expression)
  return value;
}

// A field of an object, at one of python_offset.
template <class T>
T member(const void* object, int offset) {
  return field<T>(object, offset + python.layout->header_growth);
}

struct OwnMemory {
  template <class T>
  static T value(uint64_t address) {
    return field<T>(reinterpret_cast<const void*>(address), 0);
  }
};
inline constexpr OwnMemory kOwnMemory;

inline PythonWalker<OwnMemory> own_frames() { return {kOwnMemory, *python.layout, word(python.code_type)}; }

// From 3.14, references in frames carry flags in their low bits.
inline PyObject* untagged(uint64_t reference) { return reinterpret_cast<PyObject*>(reference & ~uint64_t{3}); }

inline PyObject* type_of(const PyObject* object) { return member<PyObject*>(object, python_offset::kType); }
inline std::string_view name_of_type(const PyObject* type) {
  return member<const char*>(type, python_offset::kTypeName);
}
inline std::string_view bytes_in(const PyObject* bytes) {
  const char* start = reinterpret_cast<const char*>(bytes) + python.layout->header_growth;
  return {start + python_offset::kBytesData, member<size_t>(bytes, python_offset::kSize)};
}
inline std::string_view type_name(const PyObject* object) { return name_of_type(type_of(object)); }
inline size_t size_of(const PyObject* object) { return member<size_t>(object, python_offset::kSize); }

using Family = PythonFamily;

inline bool is_a(const PyObject* object, Family family) { return own_frames().is_a(word(object), family); }

inline PyObject* item_of(const PyObject* tuple, size_t index) {
  return field<PyObject*>(tuple, python.layout->tuple_items + index * sizeof(void*));
}

// Excludes heap types, since a class of the job's may have the same name as a built-in type.
inline bool is_built_in(const PyObject* object, std::string_view type) {
  return object != nullptr && !is_a(object, Family::kHeapType) && type_name(object) == type;
}

// Encodes from the character at `first` on, as far as fits. Returns the size in bytes.
size_t encode_utf8(const PyObject* string, size_t first, char* buffer, size_t capacity);

template <size_t N>
FixedText<N> python_text(const PyObject* string, size_t first = 0) {
  char buffer[N];
  FixedText<N> text;
  text << std::string_view(buffer, encode_utf8(string, first, buffer, N - 1));
  return text;
}

// An owned reference. A null one stands for an error, which it clears.
class Reference {
 public:
  explicit Reference(PyObject* object = nullptr) : object_(object) {
    if (object == nullptr) python.clear_error();
  }
  Reference(const Reference&) = delete;
  Reference& operator=(const Reference&) = delete;
  ~Reference() { python.release(object_); }
  operator PyObject*() const { return object_; }

 private:
  PyObject* object_;
};

// A reference of one's own to an object that something else holds.
inline Reference retained(PyObject* object) {
  python.retain(object);
  return Reference(object);
}

// Without a GIL, this keeps other threads from changing a container while an item is taken from it.
class Locked {
 public:
  explicit Locked(PyObject* container) {
    if (python.lock_object != nullptr) python.lock_object(section_, container);
  }
  Locked(const Locked&) = delete;
  Locked& operator=(const Locked&) = delete;
  ~Locked() {
    if (python.lock_object != nullptr) python.unlock_object(section_);
  }

 private:
  uint64_t section_[4];  // Room for a PyCriticalSection.
};

}  // namespace gputrace::shim
