#include "analyzers/sources/trace_view.hpp"

#include <algorithm>
#include <unordered_map>

#include "tracer/format/hash.hpp"

#include "tracer/reader/limits.hpp"

namespace gputrace {
namespace {

using wire::Kind;

CallKind kind_of(Kind kind) {
  static constexpr CallKind kMeanings[] = {
#define KIND(name, text, Payload, meaning) CallKind::meaning,
#include "tracer/format/event_kinds.def"
  };
  const auto index = static_cast<size_t>(kind);
  return index < std::size(kMeanings) ? kMeanings[index] : CallKind::kBookkeeping;
}

std::vector<Operand> if_any_out_of_reach(std::span<const wire::Operand> operands) {
  const auto converted = [](const wire::Operand& operand) {
    return Operand{operand.address,
                   operand.parameter,
                   operand.device,
                   operand.kind,
                   (operand.flags & wire::kWholeParameter) != 0,
                   (operand.flags & wire::kReachable) != 0};
  };
  std::vector<Operand> listed;
  if (std::ranges::any_of(operands, &Operand::out_of_reach, converted))
    std::ranges::transform(operands, std::back_inserter(listed), converted);
  return listed;
}

std::shared_ptr<const LaunchLimits> limits_of(const Event& event) {
  const wire::LaunchLimits* limits = event.limits();
  if (limits == nullptr) return nullptr;
  return std::make_shared<LaunchLimits>(LaunchLimits{
      std::to_array(limits->grid), std::to_array(limits->block), event.payload<wire::Launch>().shared_bytes,
      limits->most_threads, limits->registers, limits->static_shared_bytes, limits->most_dynamic_shared_bytes,
      limits->device_shared_bytes, limits->device_registers});
}

decltype(Call::details) details_of(const Trace& trace, const Event& event) {
  if (event.has_ordinals())
    return Call::Ordinals{event.payload<wire::Ordinals>().ordinal, event.payload<wire::Ordinals>().peer};
  if (event.has_handles()) {
    const auto& handles = event.payload<wire::Handles>();
    return Call::Handles{handles.stream_device, handles.object_device,
                         event.kind == Kind::kGraphLaunch ? handles.detail : 0};
  }
  if (wire::carries<wire::Launch>(event.kind)) {
    const auto& launch = event.payload<wire::Launch>();
    return Call::Launch{.kernel = launch.kernel,
                        .blocks = uint64_t{launch.grid_x} * launch.grid_y * launch.grid_z,
                        .threads = uint32_t{launch.block_x} * launch.block_y * launch.block_z,
                        .stream_device = launch.stream_device,
                        .operands = if_any_out_of_reach(event.operands()),
                        .limits = limits_of(event)};
  }
  if (event.kind == Kind::kModuleLoad) return Call::Launch{.module = event.payload<wire::ModuleLoad>().module};
  if (event.kind == Kind::kAllocate || event.kind == Kind::kFree) {
    const auto& block = event.payload<wire::Block>();
    return Call::Block{block.size, block.device, block.kind, block.address};
  }
  if (event.kind == Kind::kCopy || event.kind == Kind::kFill) {
    const auto& copy = event.payload<wire::Copy>();
    return Call::Copy{copy.size, copy.destination.kind, copy.source.kind, copy.direction};
  }
  if (event.kind == Kind::kCollective) {
    const auto& collective = event.payload<wire::Collective>();
    const wire::Operand buffers[] = {collective.input, collective.output};
    return Call::OnCommunicator{collective.communicator, collective.stream_device, operation_of(trace, event),
                                if_any_out_of_reach(buffers)};
  }
  if (event.has_communicator()) return Call::OnCommunicator{event.payload<wire::CommunicatorCall>().communicator};
  return {};
}

// Ranks, sizes and indices beyond the limit count as unknown.
int unless_absurd(int32_t number) { return number < -1 || number > limits::kRanks ? -1 : number; }

void read_identity(const Trace& trace, Process& process) {
  const wire::Identity& identity = trace.header.identity;
  process.host = field_text(identity.host);
  process.pid_space = pid_space_of(identity);
  process.pid = identity.pid;
  process.parent_pid = identity.parent_pid;
  process.incarnation = identity.process_start;
  process.started_ns = trace.header.clock.origin_ns;
  process.last_seen_ns = trace.header.clock.last_seen_ns;
  process.declared = {unless_absurd(identity.rank), unless_absurd(identity.local_rank),
                      unless_absurd(identity.world_size), identity.rendezvous,
                      std::string(field_text(identity.run_id))};
  process.provenance = {.path = trace.path,
                        .token = identity.nonce,
                        .read_ns = trace.read_ns,
                        .read_on_own_host = trace.read_on_own_host,
                        .is_original = trace.read_on_own_host && trace.header.packed_ns == 0};
  for (const auto& command : trace.all<wire::Command>()) {
    if (process.program.empty())
      process.program = trace.text(command.script != 0 ? command.script : command.executable);
    process.directory = slice(trace.text(command.directory), 0, PATH_MAX);
  }
  for (const auto& entry : trace.all<wire::Variable>()) {
    std::string_view value = entry.tail;
    const std::string name(take_until(value, '='));
    process.variables[name] = value;
  }
}

void read_stacks(const Trace& trace, Stacks& stacks) {
  for (const auto& library : trace.all<wire::Library>()) {
    const std::string_view build_id(reinterpret_cast<const char*>(library.build_id), sizeof library.build_id);
    stacks.libraries[library.id] = {std::string(slice(library.tail, 0, limits::kFrameText)),
                                    std::string(slice(build_id, 0, library.build_id_size)),
                                    static_cast<int>(library.version)};
  }
  for (const auto& origin : trace.all<wire::LibraryOrigin>()) {
    const auto library = stacks.libraries.find(origin.library), user = stacks.libraries.find(origin.first_user);
    if (library == stacks.libraries.end()) continue;
    if (user != stacks.libraries.end()) library->second.first_user = user->second.path;
    library->second.was_preloaded = origin.reason == wire::LoadReason::kPreloaded;
    library->second.is_on_library_path = origin.reason == wire::LoadReason::kLibraryPath;
  }
  std::unordered_map<wire::Id, uint32_t> texts;
  const auto text = [&](wire::Id id) {
    const auto [known, is_new] = texts.try_emplace(id);
    if (is_new) known->second = stacks.add_text(slice(trace.text(id), 0, limits::kFrameText));
    return known->second;
  };
  for (const wire::Id id : trace.frame_ids()) {
    if (const auto python = trace.find<wire::PythonFrame>(id))
      stacks.add_python(id, python->caller, text(python->file), text(python->function), python->line,
                        text(python->source));
    else if (const auto native = trace.find<wire::NativeFrame>(id))
      stacks.add_native(id, native->caller, native->library, native->address);
  }
}

void read_code(const Trace& trace, Process& process) {
  for (const auto& module : trace.all<wire::Module>()) {
    const auto library = process.stacks.libraries.find(module.library);
    std::string owner(slice(trace.text(module.path), 0, PATH_MAX));
    if (module.path == 0 && library != process.stacks.libraries.end()) owner = library->second.path;
    process.modules[module.id] = {std::move(owner), module.items<Code>(), module.is_fat_binary != 0};
  }
  for (const auto& kernel : trace.all<wire::Kernel>())
    process.kernels[kernel.id] = {std::string(kernel.tail), kernel.module, kernel.parameter_bytes, kernel.device};
}

void read_call_names(const Trace& trace, Process& process) {
  std::vector<bool> named(UINT16_MAX + 1);
  for (const auto* events : {&trace.calls, &trace.collectives}) {
    for (const Event* event : *events) {
      if (!named[event->api]) process.call_names[event->api] = slice(trace.api_name(*event), 0, limits::kFrameText);
      named[event->api] = true;
    }
  }
}

}  // namespace

uint64_t pid_space_of(const wire::Identity& identity) {
  return hash_text(field_text(identity.host), hash_text(field_text(identity.boot_id), identity.pid_namespace));
}

Device device_of(const wire::Device& device) {
  return {device.ordinal,
          unless_absurd(device.smi_index),
          device.sm,
          device.pageable_access != 0,
          device.integrated != 0,
          device.partition != 0,
          device.total_bytes,
          std::string(field_text(device.uuid)),
          std::string(field_text(device.pci_bus_id)),
          std::string(field_text(device.name))};
}

Exception exception_of(const Trace& trace, const Failure& failure) {
  static_assert(static_cast<int>(Raised::kStaleNcclMessage) == static_cast<int>(wire::FailureKind::kStaleNcclMessage));
  static_assert(static_cast<int>(Value::Kind::kIntegers) == static_cast<int>(wire::ValueKind::kIntegers));
  Exception exception{static_cast<Raised>(failure.head.kind),
                      failure.head.thread,
                      trace.time_ns(failure.head.ticks),
                      site_of(failure.head.site),
                      failure.type,
                      failure.message,
                      failure.cell};
  for (const wire::Value& value : failure.values) {
    exception.values.push_back({value.frame,
                                static_cast<Value::Kind>(value.kind),
                                value.length,
                                {value.numbers, value.numbers + std::min<size_t>(value.length, wire::kMaxDimensions)},
                                std::string(field_text(value.name)),
                                std::string(field_text(value.dtype)),
                                std::string(field_text(value.device))});
  }
  return exception;
}

std::optional<StreamKey> stream_of(const Event& event) {
  const auto key = [&](const auto& payload) {
    return StreamKey(payload.stream_device >= 0 ? payload.stream_device : event.device, payload.stream,
                     payload.stream == wire::kPerThreadStream ? event.thread : 0);
  };
  if (event.kind == Kind::kLaunch) return key(event.payload<wire::Launch>());
  if (event.kind == Kind::kCopy || event.kind == Kind::kFill) return key(event.payload<wire::Copy>());
  if (event.kind == Kind::kCollective || event.kind == Kind::kAwaitSignal)
    return key(event.payload<wire::Collective>());
  if (event.has_handles() && event.payload<wire::Handles>().stream != 0) return key(event.payload<wire::Handles>());
  return std::nullopt;
}

int device_concerned(const Event& event) {
  if (const auto stream = stream_of(event)) return std::get<0>(*stream);
  if (!event.has_handles()) return event.device;
  const auto& handles = event.payload<wire::Handles>();
  const int device = std::max(handles.stream_device, handles.object_device);
  return device >= 0 ? device : event.device;
}

Operation operation_of(const Trace& trace, const Event& event) {
  const auto& call = event.payload<wire::Collective>();
  return {call.sequence,
          call.count,
          trace.time_ns(event.begin),
          site_of(event.site),
          static_cast<uint32_t>(call.digest),
          call.root,
          call.operation,
          call.type,
          call.reduction,
          Progress::kEnqueued,
          call.in_handler != 0,
          false,
          call.module};
}

TraceView::TraceView(const Trace& viewed) : trace(viewed) {
  read_identity(trace, process);
  read_stacks(trace, process.stacks);
  read_code(trace, process);
  read_call_names(trace, process);
}

Call TraceView::call_of(const Event& event) const {
  Api api = event.is_runtime() ? Api::kRuntime : Api::kDriver;
  if (event.is_nccl()) api = Api::kNccl;
  // NCCL's own threads call CUDA outside any call of the job's.
  const bool from_nccl =
      !event.is_nccl() && base_name(process.stacks.library_of(event.site.native)).starts_with("libnccl");
  return {.kind = kind_of(event.kind),
          .api = api,
          .returned = event.returned(),
          .inside_nccl = event.has(wire::kInsideNccl) || (from_nccl && event.kind != Kind::kLaunch),
          .captured = event.has(wire::kCaptured),
          .replayed = event.has(wire::kReplayed),
          .grouped = event.has(wire::kGrouped),
          .name = event.api,
          .device = event.device,
          .work_device = static_cast<int16_t>(device_concerned(event)),
          .result = event.returned() ? event.result : 0,
          .thread = event.thread,
          .site = site_of(event.site),
          .begin_ns = trace.time_ns(event.begin),
          .end_ns = event.end != 0 ? trace.time_ns(event.end) : 0,
          .details = details_of(trace, event)};
}

}  // namespace gputrace
