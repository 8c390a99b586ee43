#include "shim/python/model_names.hpp"

#include "shim/python/exceptions.hpp"
#include "shim/python/objects.hpp"
#include "shim/python/survey.hpp"
#include "shim/python/tensors.hpp"
#include "shim/stacks/python_stack.hpp"
#include "tracer/format/names.hpp"

namespace gputrace::shim {
namespace {

using Path = FixedText<200>;

// A function of PyTorch's that has the module among its arguments.
struct Holder {
  std::string_view file;
  std::string_view function;
  size_t argument;
  const char* attribute;  // Of that argument: the module, or its name. Null if the argument is the module.
};

constexpr Holder kHolders[] = {
    {"torch/nn/modules/module.py", "_wrapped_call_impl", 0, nullptr},
    {"/_fsdp_param_group.py", "unshard", 0, "_module_fqn"},
    {"/_fsdp_param_group.py", "post_backward", 0, "_module_fqn"},
    {"fsdp/_flat_param.py", "unshard", 0, "_fully_sharded_module"},
    {"fsdp/_runtime_utils.py", "_post_backward_hook", 1, "_fully_sharded_module"},
};
constexpr const Holder& kModuleCall = kHolders[0];

struct Position {
  uint8_t is_known;
  uint8_t holder;  // Its index plus one; zero if the stack has none.
  uint16_t depth;
};

constexpr size_t kMostModules = 8192;
constexpr uint8_t kMostSurveys = 3;  // For each module. A module that only other threads run is never found.

struct Modules {
  WordMap<uint32_t, 1 << 13> positions;  // By stack.
  WordMap<uint16_t, 2 * kMostModules> numbers;
  std::atomic<uint32_t> count;
  std::atomic<uint8_t> surveys[kMostModules];
};
PER_TRACE(Modules, modules);

Position innermost_holder() {
  Position position{.is_known = 1};
  own_frames().walk(innermost_frame(), [&](uint64_t frame) {
    const PyObject* code = code_of(frame);
    for (size_t index = 0; code != nullptr && index < std::size(kHolders); ++index) {
      if (is_function(code, kHolders[index].file, kHolders[index].function)) position.holder = index + 1;
    }
    if (position.holder == 0) ++position.depth;
    return position.holder == 0;
  });
  return position;
}

PyObject* argument_of(uint64_t frame, size_t index) {
  PyObject* value = untagged(OwnMemory::value<uint64_t>(frame + python.layout->frame_locals + index * sizeof(void*)));
  return is_built_in(value, "cell") ? member<PyObject*>(value, python_offset::kCellContent) : value;
}

PyObject* held_at(Position position) {
  PyObject* held = nullptr;
  size_t depth = 0;
  own_frames().walk(position.holder != 0 ? innermost_frame() : 0, [&](uint64_t frame) {
    if (depth == position.depth) held = argument_of(frame, kHolders[position.holder - 1].argument);
    return depth++ < position.depth;
  });
  return held;
}

Path path_to_child(Path path, const PyObject* name) {
  path << (path.empty() ? "" : ".") << python_text<128>(name).view();
  return path;
}

// Calls visit(module, path) in the order of named_modules(), until it returns false. Returns whether it visited all.
template <class Visit>
bool for_all_modules(PyObject* module, const Path& path, int& budget, Visit& visit, int depth = 0) {
  constexpr int kDeepest = 16;
  if (--budget < 0 || depth > kDeepest || !visit(module, path)) return false;
  return for_all_items(Reference(stored_attribute(module, "_modules")), [&](PyObject* name, PyObject* child) {
    return for_all_modules(child, path_to_child(path, name), budget, visit, depth + 1);
  });
}

template <class Visit>
void for_all_modules(PyObject* root, Visit visit) {
  int budget = 50'000;
  for_all_modules(root, {}, budget, visit);
}

// The module's path, starting at the outermost module that the thread is running.
std::optional<Path> path_of(const PyObject* wanted) {
  PyObject* root = nullptr;
  own_frames().walk(innermost_frame(), [&](uint64_t frame) {
    const PyObject* code = code_of(frame);
    if (code != nullptr && is_function(code, kModuleCall.file, kModuleCall.function)) root = argument_of(frame, 0);
    return true;
  });
  std::optional<Path> found;
  for_all_modules(root, [&](const PyObject* module, const Path& path) {
    if (module == wanted && wanted != nullptr) found = path;
    return !found;
  });
  return found;
}

std::optional<Path> name_of(PyObject* held, const Holder& holder) {
  if (holder.attribute == nullptr) return path_of(held);
  const Reference value(stored_attribute(held, holder.attribute));
  if (is_a(value, Family::kString)) return path_to_child({}, value);
  return path_of(value);
}

bool lists_index(std::string_view list, uint32_t index) {
  while (!list.empty()) {
    if (parse_integer<uint32_t>(take_until(list, ' ')) == index) return true;
  }
  return false;
}

// DistributedDataParallel numbers the parameters that need a gradient, each once, in the order of named_parameters().
void name_parameters(PyObject* model, std::string_view indices) {
  constexpr int kMostNamed = 32;
  static WordMap<uint8_t, 1 << 15> seen;
  seen.clear_values();
  const TensorReader tensors;
  uint32_t index = 0;
  int named = 0;
  for_all_modules(model, [&](PyObject* module, const Path& path) {
    return for_all_items(Reference(stored_attribute(module, "_parameters")), [&](PyObject* name, PyObject* parameter) {
      if (!tensors.needs_gradient(parameter) || seen.increment(word(parameter)) > 1) return true;
      if (lists_index(indices, index)) {
        session.writer.try_define(wire::Name{{}, wire::Named::kUnreducedParameter, index},
                                  path_to_child(path, name).view());
        ++named;
      }
      ++index;
      return named < kMostNamed;
    });
  });
}

}  // namespace

uint16_t module_at(wire::Id stack) {
  if (stack == 0 || wire::is_late(stack)) return 0;
  auto position = std::bit_cast<Position>(modules.positions.find(stack));
  if (position.is_known == 0) modules.positions.set(stack, std::bit_cast<uint32_t>(position = innermost_holder()));
  const uint64_t address = word(held_at(position));
  if (address == 0) return 0;
  uint16_t number = modules.numbers.find(address);
  if (number == 0) {
    const uint32_t next = modules.count.load(kRelaxed) < kMostModules ? ++modules.count : kMostModules;
    if (next >= kMostModules) return 0;
    modules.numbers.set(address, number = next);
  }
  if (modules.surveys[number].load(kRelaxed) < kMostSurveys && on_new_python_stack.load() != nullptr) {
    ++modules.surveys[number];
    request_survey();
  }
  return number;
}

void name_running_module() {
  constexpr uint8_t kNamed = 128;
  if (modules.count == 0) return;
  const Position position = innermost_holder();
  PyObject* held = held_at(position);
  const uint16_t number = held != nullptr ? modules.numbers.find(word(held)) : 0;
  if (number == 0 || modules.surveys[number].exchange(kNamed) >= kNamed) return;
  if (const std::optional<Path> name = name_of(held, kHolders[position.holder - 1]))
    session.writer.try_define(wire::Name{{}, wire::Named::kModule, number}, name->view());
}

void name_unreduced_parameters(std::span<const TracebackFrame> traceback, const PyObject* exception) {
  if (traceback.empty() || !is_function(traceback.back().code, "nn/parallel/distributed.py", "_pre_forward")) return;
  const auto message = exception_message(exception);
  std::string_view indices = slice(message.view(), message.view().find("indices which did not receive grad"));
  take_until(indices, ':');
  PyObject* wrapper = argument_of(word(traceback.back().data), 0);
  // Parameters that DDP was told to ignore would shift the indices.
  const Reference ignored(stored_attribute(wrapper, "parameters_to_ignore"));
  if (indices.empty() || !is_built_in(ignored, "set") || member<ssize_t>(ignored, python_offset::kSetSize) != 0) return;
  const Reference children(stored_attribute(wrapper, "_modules"));
  if (is_a(children, Family::kDict)) name_parameters(item_named(children, "module"), take_until(indices, '\n'));
}

}  // namespace gputrace::shim
