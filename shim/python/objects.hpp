// Reads the job's Python objects without running any of its code. All but the first two functions need the GIL.
#pragma once

#include "shim/cpython/interpreter.hpp"

namespace gputrace::shim {

enum class Author { kUser, kPackage, kFramework };
Author author_of(const PyObject* code);

// `file` is how the path ends.
bool is_function(const PyObject* code, std::string_view file, std::string_view name);

// What the type or one of its bases defines.
PyObject* look_up(PyObject* type, const char* name);
// A new reference to what the instance itself holds; null if its class would compute it.
PyObject* stored_attribute(PyObject* object, const char* name);
// Null unless the module has been imported, and has such a variable.
Reference module_variable(const char* module, const char* name);
// Null unless it is a dictionary with such a key.
Reference item_named(PyObject* dict, const char* key);
// Like PyDict_Next, but gives new references, since another thread may remove the item at any time.
bool next_item(PyObject* dict, ssize_t& position, PyObject*& key, PyObject*& value);
// -1 if the object is not an integer.
int64_t integer_of(PyObject* object);

// Calls visit(key, value), which returns whether to go on. Returns whether it came to the end.
template <class Visit>
bool for_all_items(PyObject* dict, Visit visit) {
  PyObject *key = nullptr, *value = nullptr;
  for (ssize_t position = 0; is_a(dict, Family::kDict) && next_item(dict, position, key, value);) {
    if (!visit(Reference(key), Reference(value))) return false;
  }
  return true;
}

// Disables the garbage collector, since a collection while the shim reads would run the job's finalisers early.
class NoCollection {
 public:
  NoCollection() : was_collecting_(python.disable_gc != nullptr && python.disable_gc() != 0) {}
  NoCollection(const NoCollection&) = delete;
  NoCollection& operator=(const NoCollection&) = delete;
  ~NoCollection() {
    if (was_collecting_) python.enable_gc();
  }

 private:
  bool was_collecting_;
};

}  // namespace gputrace::shim
