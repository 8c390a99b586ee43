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

PyObject* module_variable(const char* module, const char* name) {
  PyObject* imported = python.dict_item_named(python.modules(), module);
  if (imported == nullptr) return nullptr;
  const Reference variables(python.instance_dict(imported, nullptr));
  return variables != nullptr ? python.dict_item_named(variables, name) : nullptr;
}

int64_t integer_of(PyObject* object) {
  int overflow = 0;
  return is_a(object, Family::kInteger) ? python.to_integer(object, &overflow) : -1;
}

}  // namespace gputrace::shim
