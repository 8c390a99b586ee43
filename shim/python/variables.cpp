#include "shim/python/variables.hpp"

#include "shim/python/objects.hpp"
#include "shim/python/tensors.hpp"

namespace gputrace::shim {
namespace {

using Name = FixedText<sizeof(wire::Value::name)>;

constexpr int64_t kLargestInteger = 99'999;
constexpr size_t kMostVisited = 64;  // Items of one container.
constexpr int kMostObjects = 4000;   // Objects of one exception.

std::optional<int64_t> small_integer(PyObject* object) {
  int overflow = 0;
  if (!is_built_in(object, "int")) return std::nullopt;
  const int64_t value = python.to_integer(object, &overflow);
  return overflow == 0 && value >= -kLargestInteger && value <= kLargestInteger ? std::optional(value) : std::nullopt;
}

// Another thread may change a list while it is read, so this copies its first items. Other objects are returned as they
// are.
Reference steady(PyObject* object) {
  return is_a(object, Family::kList) ? Reference(python.list_slice(object, 0, kMostVisited + 1)) : retained(object);
}

std::span<PyObject* const> items_of(PyObject* sequence) {
  if (is_a(sequence, Family::kList))
    return {member<PyObject**>(sequence, python_offset::kListItems), size_of(sequence)};
  if (!is_a(sequence, Family::kTuple)) return {};
  return {reinterpret_cast<PyObject**>(reinterpret_cast<char*>(sequence) + python.layout->tuple_items),
          size_of(sequence)};
}

template <class Visit>
void for_each_item(PyObject* dict, Visit visit) {
  size_t seen = 0;
  for_all_items(dict, [&](PyObject* key, PyObject* value) {
    visit(python_text<32>(key).view(), value);
    return ++seen < kMostVisited;
  });
}

Reference global_named(PyObject* globals, PyObject* name) {
  const Locked locked(globals);
  return retained(python.dict_item(globals, name));
}

Name joined(const Name& name, std::string_view before, auto part, std::string_view after = "") {
  Name result = name;
  result << before << part << after;
  return result;
}

class Collector {
 public:
  explicit Collector(std::span<wire::Value> storage) : storage_(storage) {}

  void read_frame(const TracebackFrame& frame, size_t most_values, bool with_globals) {
    const PythonLayout& layout = *python.layout;
    frame_ = frame.id;
    limit_ = std::min(storage_.size(), count_ + most_values);
    integers_left_ = most_values / 3;
    const auto locals = items_of(field<PyObject*>(frame.code, layout.code_local_names));
    // Never f_locals: before 3.13 it keeps a copy of every variable alive.
    for (size_t index = 0; index < locals.size(); ++index) {
      const Name name = python_text<sizeof(wire::Value::name)>(locals[index]);
      if (name.view().starts_with("__")) continue;
      if (python.frame_variable != nullptr) {
        read_variable(name, Reference(python.frame_variable(frame.object, locals[index])));
      } else {
        PyObject* value = field<PyObject*>(frame.data, layout.frame_locals + index * sizeof(void*));
        read_variable(name, is_built_in(value, "cell") ? member<PyObject*>(value, python_offset::kCellContent) : value);
      }
    }
    PyObject* globals = field<PyObject*>(frame.data, layout.frame_globals);
    if (!with_globals || !is_a(globals, Family::kDict)) return;
    for (PyObject* name : items_of(field<PyObject*>(frame.code, layout.code_global_names))) {
      read_variable(python_text<sizeof(wire::Value::name)>(name), global_named(globals, name));
    }
  }

  std::span<const wire::Value> values() const { return storage_.first(count_); }

 private:
  // Chooses which of a container's tensors to record: the first few, and any on another device.
  class Sample {
   public:
    explicit Sample(size_t size) : left_(size) {}
    bool takes(const wire::Value& value) {
      const bool new_device = field_text(value.device) != device_.view() && extra_ > 0;
      if (left_ == 0 && !new_device) return false;
      --(left_ > 0 ? left_ : extra_);
      device_ = {};
      device_ << field_text(value.device);
      return true;
    }

   private:
    size_t left_;
    size_t extra_ = 2;
    FixedText<16> device_;
  };

  void add(const Name& name, wire::Value value) {
    if (count_ >= limit_) return;
    value.frame = frame_;
    set_field(value.name, name.view());
    storage_[count_++] = value;
  }

  bool add_tensor(const Name& name, PyObject* object, Sample& sample) {
    wire::Value value{};
    if (object == nullptr || count_ >= limit_ || --objects_left_ < 0 || !tensors_.describe(object, value)) return false;
    if (sample.takes(value)) add(name, value);
    return true;
  }

  bool add_integers(const Name& name, wire::ValueKind kind, std::span<PyObject* const> items) {
    if (items.empty() || items.size() > kMostVisited || !std::all_of(items.begin(), items.end(), small_integer))
      return false;
    wire::Value value{.kind = kind, .length = static_cast<uint8_t>(items.size())};
    for (size_t i = 0; i < std::min(items.size(), wire::kMaxDimensions); ++i)
      value.numbers[i] = small_integer(items[i]).value_or(0);
    if (integers_left_ > 0) --integers_left_, add(name, value);
    return true;
  }

  void read_variable(const Name& name, PyObject* object) {
    Sample sample(is_a(object, Family::kList) || is_a(object, Family::kTuple) ? 2 : 4);
    if (object == nullptr || count_ >= limit_ || objects_left_ < 0 || add_tensor(name, object, sample)) return;
    const Reference sequence = steady(object);
    const auto items = items_of(sequence);
    if (add_integers(name, wire::ValueKind::kInteger, {&object, 1}) ||
        add_integers(name, wire::ValueKind::kIntegers, items))
      return;
    for (size_t index = 0; index < std::min(items.size(), kMostVisited); ++index) {
      add_tensor(joined(name, "[", index, "]"), items[index], sample);
    }
    for_each_item(object, [&](std::string_view key, PyObject* value) {
      add_tensor(joined(name, "['", key, "']"), value, sample);
    });
    read_attributes(name, object, sample, 2);
  }

  // A torch.nn.Module keeps its tensors and its children in these dictionaries.
  void read_attributes(const Name& name, PyObject* object, Sample& sample, int depth) {
    if (!is_a(object, Family::kHeapType) || is_a(object, Family::kType) || --objects_left_ < 0) return;
    for_each_item(Reference(python.instance_dict(object, nullptr)), [&](std::string_view attribute, PyObject* value) {
      if (attribute == "_parameters" || attribute == "_buffers") {
        for_each_item(
            value, [&](std::string_view key, PyObject* tensor) { add_tensor(joined(name, ".", key), tensor, sample); });
      } else if (attribute == "_modules" && depth > 0) {
        for_each_item(value, [&](std::string_view key, PyObject* child) {
          read_attributes(joined(name, ".", key), child, sample, depth - 1);
        });
      } else {
        add_tensor(joined(name, ".", attribute), value, sample);
      }
    });
  }

  TensorReader tensors_;
  std::span<wire::Value> storage_;
  size_t count_ = 0;
  size_t limit_ = 0;
  size_t integers_left_ = 0;
  int objects_left_ = kMostObjects;
  wire::Id frame_ = 0;
};

bool is_installed(const TracebackFrame& frame) { return author_of(frame.code) != Author::kUser; }

}  // namespace

std::span<const wire::Value> read_variables(std::span<const TracebackFrame> frames, std::span<wire::Value> storage) {
  // Without a GIL, other threads change these objects meanwhile, and even copying a list has crashed 3.13t.
  if (python.layout->is_free_threaded()) return {};
  Collector collector(storage);
  // Room goes first to the user's innermost frame, then to where the error was raised, then outwards.
  const auto users = std::find_if_not(frames.rbegin(), frames.rend(), is_installed);
  if (users != frames.rend()) collector.read_frame(*users, 30, true);
  for (auto frame = frames.rbegin(); frame != frames.rend(); ++frame) {
    if (frame != users) collector.read_frame(*frame, 12, !is_installed(*frame));
  }
  return collector.values();
}

}  // namespace gputrace::shim
