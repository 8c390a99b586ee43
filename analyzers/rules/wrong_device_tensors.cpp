#include "analyzers/rules/wrong_device_tensors.hpp"

#include <algorithm>

#include "analyzers/describe/tensors.hpp"

namespace gputrace {
namespace {

std::string_view device_of(const wire::Value* tensor) { return field_text(tensor->device); }
bool on_gpu(const wire::Value* tensor) { return device_of(tensor).starts_with("cuda"); }

// A CPU scalar is a legal operand of most operations, so it is the last to be suspected.
bool is_cpu_scalar(const wire::Value* tensor) { return device_of(tensor) == "cpu" && tensor->length == 0; }

bool is_weight(const wire::Value* tensor) { return mentions(field_text(tensor->name), {"weight", "bias", "param"}); }

struct Pair {
  const wire::Value* odd;
  const wire::Value* usual;  // Null if the other operand had no name.
};

std::optional<Pair> find_pair(Values tensors, bool with_scalars, bool with_host_arrays) {
  std::erase_if(tensors, [&](const wire::Value* tensor) {
    return (is_cpu_scalar(tensor) && !with_scalars) || (device_of(tensor) == "host" && !with_host_arrays);
  });
  const auto usual = std::find_if(tensors.begin(), tensors.end(), on_gpu);
  if (usual == tensors.end()) return std::nullopt;
  const auto odd = std::find_if(tensors.begin(), tensors.end(),
                                [&](const wire::Value* tensor) { return device_of(tensor) != device_of(*usual); });
  if (odd == tensors.end()) return std::nullopt;
  return on_gpu(*odd) && is_weight(*odd) ? Pair{*usual, *odd} : Pair{*odd, *usual};
}

// The devices that the message names, such as "cuda:0" and "cpu".
std::vector<std::string> devices_named(std::string_view message) {
  std::set<std::string> devices;
  for (size_t at = message.find("cuda:"); at != std::string_view::npos; at = message.find("cuda:", at + 1)) {
    devices.emplace(slice(message, at, slice(message, at + 5).find_first_not_of("0123456789") + 5));
  }
  if (mentions(message, {"cpu"})) devices.emplace("cpu");
  return {devices.begin(), devices.end()};
}

// A kernel's name, or two types that are both torch.cuda's, mention CUDA without being about where a tensor is.
bool is_about_placement(std::string_view complaint) {
  const bool mixes_types = contains(complaint, "(torch.cuda.") &&
                           mentions(complaint, {"(torch.float", "(torch.double", "(torch.half", "(torch.bfloat"});
  const bool names_place =
      mentions(complaint, {"device", " cpu", "(cpu", "cuda tensor", "on cuda", "on gpu", "numpy.ndarray"});
  return (mixes_types || names_place) && !mentions(complaint, {"out of memory", "invalid device", "ordinal"});
}

// Names on the user's own line say most; then the operation's own operands; then whatever else is in the user's frame.
std::optional<Pair> find_operands(const Process& process, const Failure& exception, const UserLine& line) {
  const bool host_arrays = mentions(exception.message, {"numpy.ndarray"});
  const std::vector<Frame> frames = python_frames(process.trace, exception.head.site.python);
  const bool raised_on_line = line.frame && !frames.empty() && frames.front().id == line.frame->id;
  if (const auto pair = find_pair(line.on_line, false, host_arrays)) return pair;
  if (const auto pair = raised_on_line ? find_pair(line.on_line, true, host_arrays) : std::nullopt) return pair;
  for (const Frame& frame : frames) {
    if (line.frame && frame.id == line.frame->id) break;
    if (const auto pair = find_pair(tensors_in(exception, frame.id), false, host_arrays)) return pair;
  }
  // The other operand may be a temporary. Then the message must name its device.
  const std::vector<std::string> named = devices_named(first_line(exception.message, 600));
  for (const wire::Value* tensor : line.on_line) {
    if (named.size() == 2 && std::find(named.begin(), named.end(), device_of(tensor)) != named.end())
      return Pair{tensor, nullptr};
  }
  return find_pair(line.all, false, host_arrays);
}

std::string remedy(const Process& process, const Failure& exception, const Pair& pair, std::string_view target,
                   bool accumulates) {
  const std::string_view name = field_text(pair.odd->name);
  const std::vector<Frame> frames = python_frames(process.trace, exception.head.site.python);
  if (std::any_of(frames.begin(), frames.end(), [](const Frame& frame) { return contains(frame.file, "/optim/"); })) {
    return "move the model before creating the optimizer or loading its state, so that the state is where the "
           "parameters are";
  }
  if (accumulates)
    return fmt::format("add out of place ({0} = {0} + ...), or create `{0}` on the GPU with device=\"{1}\"", name,
                       target);
  if (pair.usual == nullptr && mentions(exception.message, {"to numpy"}))
    return fmt::format("copy it to the CPU first: {}.cpu().numpy()", name);
  if (pair.usual == nullptr)
    return fmt::format("put both on one device: create the other tensor with device={}.device, or move `{}`", name,
                       name);
  if (device_of(pair.odd) == "host") return fmt::format("convert `{}` to a GPU array first", name);
  if (is_weight(pair.odd))
    return fmt::format(
        "move the model with .to(\"{}\"); layers in a plain list are left behind, so keep them in a ModuleList",
        target);
  if (name.starts_with("self."))
    return fmt::format("register `{}` with register_buffer, so that it moves with the model", name);
  return fmt::format("move {} first: {} = {}.to(\"{}\")", is_weight(pair.usual) ? "the batch" : "it", name, name,
                     target);
}

}  // namespace

void check_framework_operands(Diagnosis& diagnosis, const OpenIncident& open) {
  const auto& [process, incident] = open;
  std::vector<const Failure*> exceptions = incident.causes;
  if (incident.exception != nullptr) exceptions.insert(exceptions.begin(), incident.exception);
  for (const Failure* exception : exceptions) {
    // Programs hold tensors on several devices all the time; it only matters if that is what was refused.
    const std::string complaint = first_line(exception->message, 600);
    if (!is_about_placement(complaint)) continue;
    const UserLine line = user_line(diagnosis, process, *exception);
    const std::optional<Pair> pair = find_operands(process, *exception, line);
    const std::vector<std::string> named = devices_named(complaint);
    if (!pair) {
      // Neither operand has a name. The framework's own throw, in a process that used that GPU, must do.
      const bool uses_it = named.size() == 2 && process.used(parse_integer(slice(named.back(), 5)).value_or(-1));
      if (incident.thrown == nullptr || !uses_it || !mentions(complaint, {"same device"})) continue;
      return diagnosis.report(open, {.confidence = Confidence::kProbable,
                                     .summary = fmt::format("this line mixes tensors on {} and {}", named[0], named[1]),
                                     .evidence = {describe(*exception)},
                                     .fix = fmt::format("create or move all operands with device=\"{}\"", named[1]),
                                     .data = {{"device", named[1]}, {"operand_device", named[0]}}});
    }
    const std::string_view name = field_text(pair->odd->name);
    const std::string_view device = device_of(pair->odd) == "host" ? "cpu" : device_of(pair->odd);
    const std::string other(pair->usual != nullptr ? device_of(pair->usual)
                                                   : named.at(named.front() == device ? 1 : 0));
    const std::string other_name = pair->usual != nullptr ? fmt::format("`{}`", field_text(pair->usual->name))
                                   : mentions(complaint, {"to numpy"}) ? "a NumPy array"
                                                                       : "the other operand";
    const bool accumulates = is_cpu_scalar(pair->odd) && mentions(line.source, {"+=", "-=", "*=", "/=", "_("});
    Values operands{pair->odd};
    if (pair->usual != nullptr) operands.push_back(pair->usual);

    Finding finding{.fix = remedy(process, *exception, *pair, other, accumulates),
                    .place = {&process, {incident.site().native, exception->head.site.python}}};
    finding.summary = accumulates
                          ? fmt::format("`{}` is a CPU scalar, updated in place with {} on {}", name, other_name, other)
                          : fmt::format("`{}` is on {}, but {} is on {}", name, device, other_name, other);
    for (const wire::Value* operand : operands) finding.evidence.push_back(tensor_sentence(*operand));
    finding.evidence.push_back(describe(*exception));
    finding.data = {
        {"operand", name}, {"operand_device", device}, {"device", other}, {"tensors", tensor_facts(operands)}};
    return diagnosis.report(open, finding, parse_integer(slice(other, 5)).value_or(wire::kNoDevice));
  }
}

}  // namespace gputrace
