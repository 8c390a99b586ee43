#include "shim/python/objects.hpp"

namespace gputrace::shim {

Author author_of(const PyObject* code) {
  const auto text = python_text<512>(field<PyObject*>(code, python.layout->code_file));
  const std::string_view file = text.view();
  if (contains(file, "-packages/")) return contains(file, "-packages/torch/") ? Author::kFramework : Author::kPackage;
  return contains(file, "/lib/python3") || file.starts_with("<frozen") ? Author::kFramework : Author::kUser;
}

bool is_function(const PyObject* code, std::string_view file, std::string_view name) {
  return python_text<64>(field<PyObject*>(code, python.layout->code_name)).view() == name &&
         python_text<512>(field<PyObject*>(code, python.layout->code_file)).view().ends_with(file);
}

PyObject* look_up(PyObject* type, const char* name) {
  const Reference key(python.make_string(name));
  return key != nullptr ? python.type_lookup(type, key) : nullptr;
}

PyObject* stored_attribute(PyObject* object, const char* name) {
  if (object == nullptr || look_up(type_of(object), name) != nullptr) return nullptr;
  const Reference key(python.make_string(name));
  return key != nullptr ? python.plain_attribute(object, key) : nullptr;
}

Reference item_named(PyObject* dict, const char* key) {
  if (!is_a(dict, Family::kDict)) return Reference();
  const Locked locked(dict);
  return retained(python.dict_item_named(dict, key));
}

Reference module_variable(const char* module, const char* name) {
  const Reference imported = item_named(python.modules(), module);
  return item_named(Reference(imported != nullptr ? python.instance_dict(imported, nullptr) : nullptr), name);
}

bool next_item(PyObject* dict, ssize_t& position, PyObject*& key, PyObject*& value) {
  const Locked locked(dict);
  if (python.dict_next(dict, &position, &key, &value) == 0) return false;
  python.retain(key);
  python.retain(value);
  return true;
}

int64_t integer_of(PyObject* object) {
  int overflow = 0;
  return is_a(object, Family::kInteger) ? python.to_integer(object, &overflow) : -1;
}

}  // namespace gputrace::shim
