#include "shim/python/tensors.hpp"

#include "shim/python/objects.hpp"

namespace gputrace::shim {
namespace {

PyObject* get_through(PyObject* descriptor, PyObject* object) {
  using Get = PyObject* (*)(PyObject*, PyObject*, PyObject*);
  return member<Get>(type_of(descriptor), python_offset::kTypeDescriptorGet)(descriptor, object, type_of(object));
}

// A new reference, or null unless native code alone computes the attribute. `type` chooses whose definition is used.
PyObject* native_attribute(PyObject* object, const char* name, PyObject* type = nullptr) {
  PyObject* descriptor = object != nullptr ? look_up(type != nullptr ? type : type_of(object), name) : nullptr;
  if (descriptor == nullptr) return nullptr;
  const std::string_view kind = type_name(descriptor);
  if (kind == "property") {
    const Reference getter(native_attribute(descriptor, "fget"));
    if (getter == nullptr || !type_name(getter).starts_with("nanobind.")) return nullptr;
  } else if (kind != "getset_descriptor" && kind != "member_descriptor") {
    return nullptr;
  }
  return get_through(descriptor, object);
}

// Not PyObject_Str, which first runs the job's pending signal handlers: their exception would be lost here.
PyObject* native_text(PyObject* object) {
  return member<PyObject* (*)(PyObject*)>(type_of(object), python_offset::kTypeStr)(object);
}

PyObject* torch_guard() {
  const Reference module = item_named(python.modules(), "torch._C");
  PyObject* guard = module != nullptr ? python.call_method(module, "DisableTorchFunction", nullptr) : nullptr;
  if (guard != nullptr) Reference entered(python.call_method(guard, "__enter__", nullptr));
  return guard;
}

bool set_shape(wire::Value& value, PyObject* shape) {
  if (!is_a(shape, Family::kTuple)) return false;
  value.length = size_of(shape);
  for (size_t i = 0; i < std::min(size_of(shape), wire::kMaxDimensions); ++i)
    value.numbers[i] = integer_of(item_of(shape, i));
  return true;
}

std::string_view after_last_dot(std::string_view name) { return slice(name, name.rfind('.') + 1); }

void set_numpy_type(wire::Value& value, PyObject* dtype) {
  const Reference scalar_type(native_attribute(dtype, "type"));
  if (is_a(scalar_type, Family::kType)) set_field(value.dtype, after_last_dot(name_of_type(scalar_type)));
}

void set_device(wire::Value& value, std::string_view platform, PyObject* device) {
  FixedText<16> text;
  text << platform;
  if (platform != "cpu") text << ':' << integer_of(Reference(native_attribute(device, "id")));
  set_field(value.device, text.view());
}

bool describe_torch(PyObject* tensor, PyObject* base, wire::Value& value) {
  // A subclass with its own __torch_dispatch__ can run Python code even for dtype and device.
  PyObject* dispatch = look_up(type_of(tensor), "__torch_dispatch__");
  if (dispatch != nullptr && type_name(dispatch) != "builtin_function_or_method") return false;
  const Reference dtype(native_attribute(tensor, "dtype", base));
  const Reference device(native_attribute(tensor, "device", base));
  if (dtype == nullptr || device == nullptr) return false;
  set_field(value.dtype, after_last_dot(python_text<32>(Reference(native_text(dtype))).view()));
  set_field(value.device, python_text<32>(Reference(native_text(device))).view());
  return set_shape(value, Reference(native_attribute(tensor, "shape", base)));
}

// NumPy's arrays are labelled "host": unlike a tensor on "cpu", nobody means to move them.
bool describe_array(PyObject* array, PyObject* base, bool on_gpu, wire::Value& value) {
  set_numpy_type(value, Reference(native_attribute(array, "dtype", base)));
  if (on_gpu)
    set_device(value, "cuda", Reference(native_attribute(array, "device", base)));
  else
    set_field(value.device, "host");
  return set_shape(value, Reference(native_attribute(array, "shape", base)));
}

bool describe_jax(PyObject* array, wire::Value& value) {
  const Reference abstract(native_attribute(array, "aval"));
  const Reference device(native_attribute(Reference(native_attribute(array, "_sharding")), "_device"));
  const auto platform = python_text<8>(Reference(native_attribute(device, "platform")));
  set_numpy_type(value, Reference(native_attribute(abstract, "dtype")));
  if (device == nullptr)
    set_field(value.device, "sharded");
  else
    set_device(value, platform.view() == "gpu" ? "cuda" : platform.view(), device);
  return set_shape(value, Reference(native_attribute(abstract, "shape")));
}

}  // namespace

TensorReader::TensorReader() : overrides_off_(torch_guard()) {}

TensorReader::~TensorReader() {
  if (overrides_off_ != nullptr) Reference left(python.call_method(overrides_off_, "__exit__", nullptr));
}

bool TensorReader::needs_gradient(PyObject* tensor) const {
  return overrides_off_ != nullptr && Reference(native_attribute(tensor, "requires_grad")) == python.yes;
}

bool TensorReader::describe(PyObject* object, wire::Value& value) const {
  const PyObject* bases = member<PyObject*>(type_of(object), python_offset::kTypeMro);
  for (size_t index = 0; bases != nullptr && index < size_of(bases); ++index) {
    PyObject* base = item_of(bases, index);
    const std::string_view name = name_of_type(base);
    if (name == "torch._C.TensorBase" || name == "torch._C._TensorBase")
      return overrides_off_ != nullptr && describe_torch(object, base, value);
    if (name.starts_with("cupy.") && contains(name, "ndarray")) return describe_array(object, base, true, value);
    if (name == "numpy.ndarray") return describe_array(object, base, false, value);
    if (after_last_dot(name) == "ArrayImpl") return describe_jax(object, value);
  }
  return false;
}

}  // namespace gputrace::shim
