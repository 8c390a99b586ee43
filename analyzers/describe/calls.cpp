#include "analyzers/describe/calls.hpp"

#include <algorithm>
#include <span>

#include "tracer/values/symbols.hpp"

namespace gputrace {
namespace {

template <size_t N>
std::string_view pick(const std::string_view (&names)[N], size_t index) {
  return index < N ? names[index] : "unknown";
}

struct ResultName {
  int32_t result;
  std::string_view name;
};

// From the vendor's headers.
constexpr ResultName kRuntimeResults[] = {
#include "runtime_results.inc"
};
constexpr ResultName kDriverResults[] = {
#include "driver_results.inc"
};

}  // namespace

std::string gpu_name(const Process& process, int ordinal) {
  const Device* device = process.device(ordinal);
  if (!process.provenance.is_traced && ordinal == kNoDevice) {
    if (device != nullptr && device->ordinal != kNoDevice) return fmt::format("cuda:{}", device->ordinal);
    return device != nullptr && !device->pci_bus_id.empty() ? "the GPU at " + device->pci_bus_id
           : process.rank                                   ? "its GPU"
                                                            : "the job's GPU";
  }
  if (device == nullptr || device->smi_index < 0 || device->smi_index == ordinal)
    return fmt::format("cuda:{}", ordinal);
  return fmt::format("cuda:{} (nvidia-smi GPU {})", ordinal, device->smi_index);
}

std::string ordinal_map(const std::vector<Device>& devices) {
  std::vector<std::string> parts;
  for (size_t next = 0; next < devices.size();) {
    const size_t first = next++;
    while (next < devices.size() && devices[first].smi_index >= 0 &&
           devices[next].smi_index - 1 == devices[next - 1].smi_index)
      ++next;
    const std::string index = devices[first].smi_index >= 0 ? fmt::format("{}", devices[first].smi_index) : "?";
    parts.push_back(next - first == 1 ? fmt::format("cuda:{} = nvidia-smi {}", first, index)
                                      : fmt::format("cuda:{}-{} = nvidia-smi {}-{}", first, next - 1, index,
                                                    devices[next - 1].smi_index));
  }
  return join(parts);
}

std::string short_kernel_name(std::string_view mangled) {
  const std::string full = demangle(mangled);
  const std::string name = bare_function_name(full);
  if (name.empty()) return mangled.empty() ? "an unnamed kernel" : first_line(mangled, 80);
  // Frameworks run most operations through a few generic kernels, and a template argument says which one it is.
  std::string_view arguments = slice(full, full.find(name + '<'));
  arguments = slice(arguments, name.size());
  std::string_view telling;
  while (!arguments.empty()) {
    const std::string_view word = slice(arguments, 0, arguments.find_first_of("<>(),:&* "));
    arguments = slice(arguments, word.size() + 1);
    const bool is_generic = word.starts_with("gpu_") || word.ends_with("naryFunctor") || word == name;
    if (telling.empty() && !is_generic && mentions(word, {"functor", "kernel"})) telling = word;
  }
  return first_line(telling.empty() ? name : fmt::format("{}<{}>", name, telling), 80);
}

std::vector<std::string> parameter_types(std::string_view mangled) {
  const std::string full = demangle(mangled);
  std::vector<std::string> types;
  if (!full.ends_with(')')) return types;
  int depth = 0;
  for (size_t end = full.size() - 1, i = end; i-- > 0;) {
    const char letter = full[i];
    if (depth == 0 && (letter == ',' || letter == '(')) {
      const size_t start = i + (letter == ',' ? 2 : 1);
      types.emplace(types.begin(), slice(full, start, end - start));
      if (letter == '(') break;
      end = i;
    }
    depth += letter == ')' || letter == '>' || letter == '}'   ? 1
             : letter == '(' || letter == '<' || letter == '{' ? -1
                                                               : 0;
  }
  return types;
}

std::string code_list(const std::vector<Code>& codes) {
  std::vector<Code> sorted = codes;
  std::sort(sorted.begin(), sorted.end(),
            [](const Code& a, const Code& b) { return std::pair(b.kind, a.sm) < std::pair(a.kind, b.sm); });
  std::vector<std::string> names;
  for (const Code& code : sorted) {
    const std::string_view prefix = code.kind == CodeKind::kCubin ? "sm_"
                                    : code.kind == CodeKind::kPtx ? "PTX for compute_"
                                                                  : "LTO IR for sm_";
    names.push_back(
        fmt::format("{}{}{}", prefix, code.sm, std::string_view(&code.suffix, code.suffix != '\0' ? 1 : 0)));
  }
  return names.empty() ? "no device code that could be read" : join(names);
}

std::string result_name(const Call& call) {
  constexpr std::string_view kNcclResults[] = {"ncclSuccess",       "ncclUnhandledCudaError", "ncclSystemError",
                                               "ncclInternalError", "ncclInvalidArgument",    "ncclInvalidUsage",
                                               "ncclRemoteError",   "ncclInProgress",         "ncclTimeout"};
  if (!call.returned) return "has not returned";
  if (call.is_nccl()) return fmt::format("{} ({})", pick(kNcclResults, call.result), call.result);
  for (const ResultName& known :
       call.api == Api::kRuntime ? std::span<const ResultName>(kRuntimeResults) : kDriverResults) {
    if (known.result == call.result) return fmt::format("{} ({})", known.name, call.result);
  }
  return fmt::format("error {}", call.result);
}

std::string_view memory_name(Memory kind) {
  return pick({"unknown", "device", "pool", "mapped", "managed", "pinned", "imported", "pageable"},
              static_cast<size_t>(kind));
}

std::string_view type_name(uint8_t type) {
  return pick({"int8", "uint8", "int32", "uint32", "int64", "uint64", "float16", "float32", "float64", "bfloat16",
               "float8_e4m3", "float8_e5m2"},
              type);
}

std::string_view operation_name(OperationKind operation) {
  return pick({"all_reduce", "reduce", "reduce_scatter", "broadcast", "all_gather", "all_to_all", "gather", "scatter",
               "send", "recv"},
              static_cast<size_t>(operation));
}

std::string_view reduction_name(uint8_t reduction) {
  return pick({"sum", "prod", "max", "min", "avg", "premul_sum"}, reduction);
}

std::string describe(const Operation& operation) {
  std::vector<std::string> details;
  if (operation.is_barrier) return "a barrier";
  if (reduces(operation.kind) && operation.reduction != kUnstated)
    details.emplace_back(reduction_name(operation.reduction));
  if (operation.root >= 0) {
    std::string_view role = operation.kind == OperationKind::kSend ? "to" : "root";
    if (operation.kind == OperationKind::kReceive) role = "from";
    details.push_back(fmt::format("{} {}", role, operation.root));
  }
  std::string size = fmt::format(" of {} x {}", operation.count, type_name(operation.type));
  if (operation.type == kUnstated) size = operation.count != 0 ? " of " + counted(operation.count, "value") : "";
  return fmt::format("{}{}{}", operation_name(operation.kind),
                     details.empty() ? "" : fmt::format("({})", join(details)), size);
}

Purpose purpose_of(const Process& process, const Operation& operation) {
  return purpose_of(process.stacks.python(operation.site.python), operation.kind);
}

std::string module_name(const Process& process, const Operation& operation) {
  const auto name = process.module_names.find(operation.module);
  return name != process.module_names.end() ? plain_module_name(name->second) : "";
}

std::string describe(const Process& process, const Operation& operation) {
  const auto [kind, words] = purpose_of(process, operation);
  const std::string module = module_name(process, operation);
  const bool is_barrier =
      operation.is_barrier || passes(process.stacks.python(operation.site.python), Landmark::kBarrier);
  const std::string_view call = is_barrier ? "a barrier" : operation_name(operation.kind);
  switch (kind) {
    case Purpose::Kind::kUnknown:
      return describe(operation) + (module.empty() || module == "model" ? "" : " in " + module);
    case Purpose::Kind::kBarrier:
      return std::string(words);
    case Purpose::Kind::kShardedModule:
      return fmt::format("{} for {}{} ({})", call,
                         operation.kind == OperationKind::kReduceScatter && words == "FSDP" ? "the gradients of " : "",
                         module.empty() ? "a sharded module" : module, words);
    default:
      return fmt::format("{} for {}", call, words);
  }
}

std::string kernel_name(const Process& process, uint32_t kernel) {
  return short_kernel_name(process.kernel(kernel).name);
}

std::string describe(const Process& process, const Work& work) {
  return work.kernel != 0 ? kernel_name(process, work.kernel) : "a CUDA graph";
}

std::string describe(const Process& process, const Call& call) {
  const std::string_view api = process.name_of(call);
  if (call.has_ordinals()) {
    const auto& [ordinal, peer] = call.as<Call::Ordinals>();
    return ordinal == peer ? fmt::format("{}({})", api, ordinal) : fmt::format("{}({}, {})", api, ordinal, peer);
  }
  switch (call.kind) {
    case CallKind::kLaunch:
      return fmt::format("launch of {}", kernel_name(process, call.as<Call::Launch>().kernel));
    case CallKind::kKernelQuery:
      return fmt::format("{} of {}", api, kernel_name(process, call.as<Call::Launch>().kernel));
    case CallKind::kAllocate:
    case CallKind::kFree:
      return fmt::format("{} of {}", api, byte_size(call.as<Call::Block>().size));
    case CallKind::kCopy:
    case CallKind::kFill:
      return fmt::format("{} of {}", api, byte_size(call.as<Call::Copy>().size));
    case CallKind::kCollective:
      return describe(process, call.as<Call::OnCommunicator>().operation);
    default:
      return std::string(api);
  }
}

std::string outcome_of(const Process& process, const Call& call) {
  return fmt::format("{} returned {}", describe(process, call), result_name(call));
}

std::string describe(const Value& value) {
  std::vector<std::string> numbers;
  numbers.reserve(value.numbers.size() + 1);
  for (const int64_t number : value.numbers) numbers.push_back(fmt::format("{}", number));
  if (value.length > value.numbers.size()) numbers.emplace_back("...");
  if (value.kind == Value::Kind::kInteger) return join(numbers);
  return fmt::format("[{}]{}{}", join(numbers), value.kind == Value::Kind::kTensor ? " " : "", value.dtype);
}

std::string describe(const Exception& exception) {
  if (exception.how == Raised::kAbort) return "abort() was called";
  const std::string type = exception.how == Raised::kThrown ? demangle("_Z" + exception.type) : exception.type;
  return exception.message.empty() ? type : fmt::format("{}: {}", type, first_line(exception.message, 300));
}

std::string describe(const CaughtExceptions& caught) {
  return caught.message.empty() ? caught.type : fmt::format("{}: {}", caught.type, first_line(caught.message, 120));
}

}  // namespace gputrace
