#include "analyzers/rules/wrong_device_tensors.hpp"

#include <algorithm>

#include "analyzers/rules/shared/tensors.hpp"

namespace gputrace {
namespace {

std::string_view device_of(const Value* tensor) { return tensor->device; }
bool on_gpu(const Value* tensor) { return device_of(tensor).starts_with("cuda"); }

// A CPU scalar is a legal operand of most operations, so it is the last to be suspected.
bool is_cpu_scalar(const Value* tensor) { return device_of(tensor) == "cpu" && tensor->length == 0; }

bool is_weight(const Value* tensor) { return mentions(tensor->name, {"weight", "bias", "param"}); }

struct Pair {
  const Value* odd;
  const Value* usual;  // Null if the other operand had no name.
};

std::optional<Pair> find_pair(Values tensors, bool with_scalars, bool with_host_arrays) {
  std::erase_if(tensors, [&](const Value* tensor) {
    return (is_cpu_scalar(tensor) && !with_scalars) || (device_of(tensor) == "host" && !with_host_arrays);
  });
  const auto usual = std::find_if(tensors.begin(), tensors.end(), on_gpu);
  if (usual == tensors.end()) return std::nullopt;
  const auto odd = std::find_if(tensors.begin(), tensors.end(),
                                [&](const Value* tensor) { return device_of(tensor) != device_of(*usual); });
  if (odd == tensors.end()) return std::nullopt;
  return on_gpu(*odd) && is_weight(*odd) ? Pair{*usual, *odd} : Pair{*odd, *usual};
}

// Prefers the tensors named on the user's line, then those in the frames that the line called. Other tensors in the
// user's frame are not operands.
std::optional<Pair> find_operands(const Process& process, const Exception& exception, const UserLine& line) {
  const bool host_arrays = exception.means(Meaning::kHostArray);
  const std::vector<Frame> frames = process.stacks.python(exception.site.python);
  const bool raised_on_line = line.frame && !frames.empty() && frames.front().id == line.frame->id;
  if (const auto pair = find_pair(line.on_line, false, host_arrays)) return pair;
  if (const auto pair = raised_on_line ? find_pair(line.on_line, true, host_arrays) : std::nullopt) return pair;
  for (const Frame& frame : frames) {
    if (line.frame && frame.id == line.frame->id) break;
    if (const auto pair = find_pair(tensors_in(exception, frame.id), false, host_arrays)) return pair;
  }
  // The other operand may be a temporary. Then the message must name its device.
  const std::vector<std::string>& named = exception.devices;
  for (const Value* tensor : line.on_line) {
    if (named.size() == 2 && std::find(named.begin(), named.end(), device_of(tensor)) != named.end())
      return Pair{tensor, nullptr};
  }
  return std::nullopt;
}

// The device to move the tensor to, as Python code. In a distributed job each rank has its own GPU, so a literal
// "cuda:N" would be wrong for the other ranks.
std::string target_in_code(const Process& process, const Pair& pair, const UserLine& line, std::string_view device) {
  if (!process.rank || process.declared.world_size < 2 || !device.starts_with("cuda"))
    return fmt::format("\"{}\"", device);
  const bool is_on_line = std::ranges::count(line.on_line, pair.usual) != 0;
  return is_on_line ? pair.usual->name + ".device" : "torch.cuda.current_device()";
}

std::optional<Finding> cpu_tensor_in_collective(const Analysis& analysis, const Failing& failing,
                                                const Exception& exception) {
  if (!exception.means(Meaning::kCpuTensorInCollective)) return std::nullopt;
  const UserLine line = user_line(analysis, failing.process, exception);
  const auto tensor = std::ranges::find(line.on_line, "cpu", device_of);
  Finding finding{
      .summary = "a tensor on the CPU is given to NCCL, which takes only those on a GPU",
      .evidence = {describe(exception)},
      .fix = "move it to the rank's own GPU first, with .cuda(); or use a Gloo group for tensors on the CPU",
      .data = {{"operand_device", "cpu"}, {"device", "cuda"}}};
  if (tensor == line.on_line.end()) return about(failing, finding);
  const std::string& name = (*tensor)->name;
  finding.summary = fmt::format("`{}` is on cpu, but NCCL takes only tensors on a GPU", name);
  finding.evidence.insert(finding.evidence.begin(), tensor_sentence(**tensor));
  finding.fix = fmt::format("move it to the rank's own GPU first: {0} = {0}.cuda(); or use a Gloo group for it", name);
  finding.data.insert(finding.data.end(), {{"operand", name}, {"tensors", tensor_facts({*tensor})}});
  return about(failing, finding);
}

std::string remedy(const Exception& exception, const Pair& pair, std::string_view target, bool accumulates) {
  const std::string_view name = pair.odd->name;
  if (exception.means(Meaning::kInOptimizer)) {
    return "move the model before creating the optimizer or loading its state, so that the state is where the "
           "parameters are";
  }
  if (accumulates)
    return fmt::format("add out of place ({0} = {0} + ...), or create `{0}` on the GPU with device={1}", name, target);
  if (pair.usual == nullptr && exception.means(Meaning::kToHostArray))
    return fmt::format("copy it to the CPU first: {}.cpu().numpy()", name);
  if (pair.usual == nullptr)
    return fmt::format("put both on one device: create the other tensor with device={}.device, or move `{}`", name,
                       name);
  if (device_of(pair.odd) == "host") return fmt::format("convert `{}` to a GPU array first", name);
  if (is_weight(pair.odd))
    return fmt::format(
        "move the model with .to({}); layers in a plain list are left behind, so keep them in a ModuleList", target);
  if (name.starts_with("self."))
    return fmt::format("register `{}` with register_buffer, so that it moves with the model", name);
  return fmt::format("move {} first: {} = {}.to({})", is_weight(pair.usual) ? "the batch" : "it", name, name, target);
}

}  // namespace

void check_framework_operands(const Analysis& analysis, const Failing& failing, Findings& found) {
  const auto& [process, incident] = failing;
  std::vector<const Exception*> exceptions = incident.causes;
  if (incident.exception != nullptr) exceptions.insert(exceptions.begin(), incident.exception);
  for (const Exception* exception : exceptions) {
    if (auto finding = cpu_tensor_in_collective(analysis, failing, *exception))
      return found.push_back(std::move(*finding));
    // Programs often hold tensors on several devices, which matters only if the exception is about devices.
    if (!exception->means(Meaning::kAboutPlacement)) continue;
    const UserLine line = user_line(analysis, process, *exception);
    const std::optional<Pair> pair = find_operands(process, *exception, line);
    const std::vector<std::string>& named = exception->devices;
    if (!pair) {
      // Neither operand has a name. It is enough that the framework itself threw, in a process that used that GPU.
      const bool uses_it = named.size() == 2 && process.used(parse_integer(slice(named.back(), 5)).value_or(-1));
      if (incident.thrown == nullptr || !uses_it || !exception->means(Meaning::kMixedDevices)) continue;
      return found.push_back(
          about(failing, {.confidence = Confidence::kProbable,
                          .summary = fmt::format("this line mixes tensors on {} and {}", named[0], named[1]),
                          .evidence = {describe(*exception)},
                          .fix = fmt::format("create or move all operands with device={}",
                                             target_in_code(process, {}, line, named[1])),
                          .data = {{"device", named[1]}, {"operand_device", named[0]}}}));
    }
    const std::string_view name = pair->odd->name;
    const std::string_view device = device_of(pair->odd) == "host" ? "cpu" : device_of(pair->odd);
    const std::string other(pair->usual != nullptr ? device_of(pair->usual)
                                                   : named.at(named.front() == device ? 1 : 0));
    const std::string other_name = pair->usual != nullptr                    ? fmt::format("`{}`", pair->usual->name)
                                   : exception->means(Meaning::kToHostArray) ? "a NumPy array"
                                                                             : "the other operand";
    const bool accumulates = is_cpu_scalar(pair->odd) && mentions(line.source, {"+=", "-=", "*=", "/=", "_("});
    Values operands{pair->odd};
    if (pair->usual != nullptr) operands.push_back(pair->usual);

    Finding finding{.fix = remedy(*exception, *pair, target_in_code(process, *pair, line, other), accumulates),
                    .place = {&process, {incident.site().native, exception->site.python}}};
    finding.summary = accumulates
                          ? fmt::format("`{}` is a CPU scalar, updated in place with {} on {}", name, other_name, other)
                          : fmt::format("`{}` is on {}, but {} is on {}", name, device, other_name, other);
    for (const Value* operand : operands) finding.evidence.push_back(tensor_sentence(*operand));
    finding.evidence.push_back(describe(*exception));
    finding.data = {
        {"operand", name}, {"operand_device", device}, {"device", other}, {"tensors", tensor_facts(operands)}};
    add_traceback(analysis, failing, finding);
    return found.push_back(about(failing, finding, parse_integer(slice(other, 5)).value_or(kNoDevice)));
  }
}

}  // namespace gputrace
