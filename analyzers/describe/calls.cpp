#include "analyzers/describe/calls.hpp"

#include <algorithm>

#include "tracer/format/agreement.hpp"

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

std::string name_of(const Process& process) {
  return process.rank ? fmt::format("rank {}", *process.rank) : fmt::format("process {}", process.identity().pid);
}

std::vector<int> ranks_of(const Processes& processes) {
  std::vector<int> ranks;
  for (const Process* process : processes) {
    if (process->rank) ranks.push_back(*process->rank);
  }
  std::sort(ranks.begin(), ranks.end());
  ranks.erase(std::unique(ranks.begin(), ranks.end()), ranks.end());
  return ranks;
}

std::string names_of(const Processes& processes) {
  const std::vector<int> ranks = ranks_of(processes);
  if (!ranks.empty()) return fmt::format("{} {}", ranks.size() == 1 ? "rank" : "ranks", ranges(ranks));
  std::vector<int> pids;
  for (const Process* process : processes) pids.push_back(process->identity().pid);
  return fmt::format("{} {}", pids.size() == 1 ? "process" : "processes", ranges(pids));
}

std::string ending_of(const Process& process) {
  if (process.state == State::kRunning) return "is running";
  if (process.state == State::kUnknown) return "is on another host and has recorded no exit";
  if (process.signal_from_parent)
    return fmt::format("was ended by its launcher with {}",
                       signal_name(process.signal.value_or(*process.signal_from_parent)));
  if (process.exit_code) return fmt::format("exited with status {}", *process.exit_code);
  return process.signal ? fmt::format("was killed by {}", signal_name(*process.signal)) : "was killed";
}

std::string gpu_name(const Process& process, int ordinal) {
  const wire::Device* device = process.device(ordinal);
  if (device == nullptr || device->smi_index < 0 || device->smi_index == ordinal)
    return fmt::format("cuda:{}", ordinal);
  return fmt::format("cuda:{} (nvidia-smi GPU {})", ordinal, device->smi_index);
}

std::string ordinal_map(const std::vector<wire::Device>& devices) {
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

std::string kernel_name(const Trace& trace, wire::Id kernel) {
  const auto record = trace.find<wire::Kernel>(kernel);
  return short_kernel_name(record ? record->tail : "");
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

std::string code_list(const std::vector<wire::Code>& codes) {
  std::vector<wire::Code> sorted = codes;
  std::sort(sorted.begin(), sorted.end(),
            [](const wire::Code& a, const wire::Code& b) { return std::pair(b.kind, a.sm) < std::pair(a.kind, b.sm); });
  std::vector<std::string> names;
  for (const wire::Code& code : sorted) {
    const std::string_view prefix = code.kind == wire::CodeKind::kCubin ? "sm_"
                                    : code.kind == wire::CodeKind::kPtx ? "PTX for compute_"
                                                                        : "LTO IR for sm_";
    names.push_back(
        fmt::format("{}{}{}", prefix, code.sm, std::string_view(&code.suffix, code.suffix != '\0' ? 1 : 0)));
  }
  return names.empty() ? "no device code that could be read" : join(names);
}

std::string result_name(const Event& call) {
  constexpr std::string_view kNcclResults[] = {"ncclSuccess",       "ncclUnhandledCudaError", "ncclSystemError",
                                               "ncclInternalError", "ncclInvalidArgument",    "ncclInvalidUsage",
                                               "ncclRemoteError",   "ncclInProgress"};
  if (!call.returned()) return "has not returned";
  if (call.is_nccl()) return fmt::format("{} ({})", pick(kNcclResults, call.result), call.result);
  for (const ResultName& known : call.is_runtime() ? std::span<const ResultName>(kRuntimeResults) : kDriverResults) {
    if (known.result == call.result) return fmt::format("{} ({})", known.name, call.result);
  }
  return fmt::format("error {}", call.result);
}

std::string_view memory_name(wire::Memory kind) {
  return pick({"unknown", "device", "pool", "mapped", "managed", "pinned", "imported", "pageable"},
              static_cast<size_t>(kind));
}

std::string_view type_name(uint8_t type) {
  return pick({"int8", "uint8", "int32", "uint32", "int64", "uint64", "float16", "float32", "float64", "bfloat16",
               "float8_e4m3", "float8_e5m2"},
              type);
}

std::string_view operation_name(wire::Operation operation) {
  return pick({"all_reduce", "reduce", "reduce_scatter", "broadcast", "all_gather", "all_to_all", "gather", "scatter",
               "send", "recv"},
              static_cast<size_t>(operation));
}

std::string_view reduction_name(uint8_t reduction) {
  return pick({"sum", "prod", "max", "min", "avg", "premul_sum"}, reduction);
}

std::string describe(const Operation& operation) {
  std::vector<std::string> details;
  if (wire::reduces(operation.kind)) details.emplace_back(reduction_name(operation.reduction));
  if (operation.root >= 0) {
    details.push_back(fmt::format("{} {}",
                                  operation.kind == wire::Operation::kSend      ? "to"
                                  : operation.kind == wire::Operation::kReceive ? "from"
                                                                                : "root",
                                  operation.root));
  }
  return fmt::format("{}{} of {} x {}", operation_name(operation.kind),
                     details.empty() ? "" : fmt::format("({})", join(details)), operation.count,
                     type_name(operation.type));
}

std::string describe(const Trace& trace, const Event& call) {
  const std::string_view api = trace.api_name(call);
  if (call.has_ordinals()) {
    const auto& [ordinal, peer] = call.payload<wire::Ordinals>();
    return ordinal == peer ? fmt::format("{}({})", api, ordinal) : fmt::format("{}({}, {})", api, ordinal, peer);
  }
  switch (call.kind) {
    case Kind::kLaunch:
      return fmt::format("launch of {}", kernel_name(trace, call.payload<wire::Launch>().kernel));
    case Kind::kKernelQuery:
      return fmt::format("{} of {}", api, kernel_name(trace, call.payload<wire::Launch>().kernel));
    case Kind::kAllocate:
    case Kind::kFree:
      return fmt::format("{} of {}", api, byte_size(call.payload<wire::Block>().size));
    case Kind::kCopy:
    case Kind::kFill:
      return fmt::format("{} of {}", api, byte_size(call.payload<wire::Copy>().size));
    case Kind::kCollective: {
      const auto& collective = call.payload<wire::Collective>();
      return describe(Operation{.count = collective.count,
                                .root = collective.root,
                                .kind = collective.operation,
                                .type = collective.type,
                                .reduction = collective.reduction});
    }
    default:
      return std::string(api);
  }
}

std::string describe(const wire::Value& value) {
  std::vector<std::string> numbers;
  for (size_t i = 0; i < std::min<size_t>(value.length, wire::kMaxDimensions); ++i)
    numbers.push_back(fmt::format("{}", value.numbers[i]));
  if (value.length > wire::kMaxDimensions) numbers.emplace_back("...");
  if (value.kind == wire::ValueKind::kInteger) return join(numbers);
  return fmt::format("[{}]{}{}", join(numbers), value.kind == wire::ValueKind::kTensor ? " " : "",
                     field_text(value.dtype));
}

std::string describe(const Failure& failure) {
  if (failure.head.kind == wire::FailureKind::kAbort) return "abort() was called";
  std::string type = failure.type;
  if (failure.head.kind == wire::FailureKind::kThrown) type = demangle("_Z" + type);
  return failure.message.empty() ? type : fmt::format("{}: {}", type, first_line(failure.message, 300));
}

}  // namespace gputrace
