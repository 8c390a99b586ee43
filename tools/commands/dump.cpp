#include <algorithm>

#include "tools/commands/commands.hpp"
#include "tools/report/json.hpp"
#include "tools/report/other_runs.hpp"
#include "tools/report/terminal.hpp"
#include "tools/report/timeline.hpp"
#include "tools/watch/sightings.hpp"
#include "tracer/format/snapshot.hpp"
#include "tracer/values/symbols.hpp"

namespace gputrace {
namespace {

using wire::Kind;

// The records that are not events.
constexpr std::string_view kOtherKinds[] = {"start", "mask-change", "exception", "signal", "thread-stack"};

std::string hex(uint64_t value) { return fmt::format("{:#x}", value); }

Json operand_json(const wire::Operand& operand) {
  return {{"address", hex(operand.address)},
          {"memory", memory_name(operand.kind)},
          {"device", operand.device >= 0 ? Json(operand.device) : Json()}};
}

void add_code(const TraceView& view, const Call& call, Json& fields) {
  const Module& code = view.process.module_of(call);
  if (const auto kernel = view.process.kernels.find(call.as<Call::Launch>().kernel);
      kernel != view.process.kernels.end())
    fields.update({{"kernel", short_kernel_name(kernel->second.name)}, {"symbol", kernel->second.name}});
  fields.update({{"library", code.owner}, {"architectures", code_list(code.codes)}});
}

void add_communicator(const Trace& trace, const Event& call, Json& fields) {
  const auto& ids = call.payload<wire::CommunicatorCall>();
  if (const auto parent = trace.find<wire::Communicator>(call.kind == Kind::kCreateCommunicator ? ids.parent : 0))
    fields["parent"] = fmt::format("{:016x}", parent->identity);
  const auto communicator = trace.find<wire::Communicator>(ids.communicator);
  if (!communicator) return;
  fields.update({{"communicator", fmt::format("{:016x}", communicator->identity)},
                 {"communicator_rank", communicator->rank},
                 {"communicator_size", communicator->size}});
  if (call.kind != Kind::kCreateCommunicator) return;
  if (const auto counts = communicator->items<wire::CommunicatorCounts>(); !counts.empty()) {
    fields.update({{"splits", counts[0].splits},
                   {"meetings", counts[0].meetings},
                   {"split_number", counts[0].split_number},
                   {"revoked", counts[0].revoked != 0}});
  }
}

void add_payload(const TraceView& view, const Event& call, Json& fields) {
  const Trace& trace = view.trace;
  if (const auto stream = stream_of(call)) fields["stream"] = hex(std::get<1>(*stream));
  if (wire::carries<wire::Launch, wire::ModuleLoad>(call.kind)) add_code(view, view.call_of(call), fields);
  if (call.has_ordinals())
    fields.update({{"ordinal", call.payload<wire::Ordinals>().ordinal}, {"peer", call.payload<wire::Ordinals>().peer}});
  if (call.has_handles() && call.payload<wire::Handles>().object != 0)
    fields["object"] = hex(call.payload<wire::Handles>().object);
  if (call.kind == Kind::kLaunch) {
    const wire::Launch& launch = call.payload<wire::Launch>();
    Json operands = Json::array();
    for (const wire::Operand& operand : call.operands()) {
      operands.push_back(operand_json(operand));
      operands.back().update({{"argument", operand.parameter + 1},
                              {"offset", operand.offset},
                              {"reachable", (operand.flags & wire::kReachable) != 0}});
    }
    fields.update({{"grid", {launch.grid_x, launch.grid_y, launch.grid_z}},
                   {"block", {launch.block_x, launch.block_y, launch.block_z}},
                   {"shared_bytes", launch.shared_bytes},
                   {"operands", operands}});
    // The launch itself has only 16 bits for most of these.
    if (const wire::LaunchLimits* refused = call.limits())
      fields.update({{"grid", refused->grid}, {"block", refused->block}});
  } else if (call.kind == Kind::kAllocate || call.kind == Kind::kFree) {
    const wire::Block& block = call.payload<wire::Block>();
    fields.update({{"address", hex(block.address)},
                   {"bytes", block.size},
                   {"memory", memory_name(block.kind)},
                   {"owner", block.device}});
  } else if (call.kind == Kind::kCopy || call.kind == Kind::kFill) {
    const wire::Copy& copy = call.payload<wire::Copy>();
    fields.update(
        {{"bytes", copy.size}, {"destination", operand_json(copy.destination)}, {"source", operand_json(copy.source)}});
  } else if (call.kind == Kind::kCollective) {
    const wire::Collective& collective = call.payload<wire::Collective>();
    fields.update({{"operation", operation_name(collective.operation)},
                   {"count", collective.count},
                   {"type", type_name(collective.type)},
                   {"root", collective.root},
                   {"sequence", collective.sequence}});
  } else if (call.kind == Kind::kAwaitSignal) {
    const wire::Collective& wait = call.payload<wire::Collective>();
    fields.update({{"root", wait.root}, {"stream", hex(wait.stream)}});
  }
  if (call.has_communicator()) add_communicator(trace, call, fields);
}

class Dumper {
 public:
  Dumper(const DumpOptions& options, const Trace& trace, int rank, SourceLocator& locator)
      : options_(options),
        trace_(trace),
        view_(trace),
        rank_(rank),
        locator_(locator),
        launches_(trace),
        opens_(pair_ranges(trace)) {}

  void run() {
    std::multimap<uint64_t, std::function<void()>> by_time;
    for (const auto* calls : {&trace_.calls, &trace_.collectives}) {
      for (const Event* call : *calls) by_time.emplace(call->begin, [this, call] { dump(*call); });
    }
    for (const Span& span : trace_.spans) by_time.emplace(span.begin, [this, &span] { dump(span); });
    for (const auto& start : trace_.all<wire::Initialisation>()) {
      by_time.emplace(start.ticks, [this, start] {
        emit("start", start.ticks, start.site,
             fmt::format("CUDA starts with {}, result {}", counted(start.device_count, "device"), start.result),
             {{"result", start.result},
              {"device_count", start.device_count},
              {"driver_version", start.driver_version},
              {"mask", start.mask != 0 ? Json(trace_.text(start.mask)) : Json()}});
      });
    }
    for (const auto& change : trace_.all<wire::MaskChange>()) {
      by_time.emplace(change.ticks, [this, change] {
        emit("mask-change", change.ticks, change.site,
             fmt::format("{}={}", trace_.text(change.name), trace_.text(change.value)),
             {{"variable", trace_.text(change.name)},
              {"value", change.value != 0 ? Json(trace_.text(change.value)) : Json()}});
      });
    }
    for (const Failure& failure : trace_.failures)
      by_time.emplace(failure.head.ticks, [this, &failure] { dump(failure); });
    for (const auto& event : trace_.all<wire::ChildEvent>())
      by_time.emplace(event.ticks, [this, event] { dump(event); });
    for (const auto& [ticks, print] : by_time) print();
    for (const auto& sighting : trace_.all<wire::Sighting>()) dump(sighting);
  }

 private:
  template <class T, class Value>
  static bool allows(const std::vector<T>& filter, const Value& value) {
    return filter.empty() || std::find(filter.begin(), filter.end(), value) != filter.end();
  }

  // PyTorch selects the device that it already has around most operations, which would bury the rest.
  bool reselects_device(const Event& call) {
    if (call.kind != Kind::kSelectDevice || !call.returned() || call.result != 0) return false;
    const int ordinal = call.payload<wire::Ordinals>().ordinal;
    const auto [selected, is_first] = selected_devices_.try_emplace(call.thread);
    return std::exchange(selected->second, ordinal) == ordinal && !is_first;
  }

  void dump(const Event& call) {
    const std::string_view kind = wire::facts_of(call.kind).name;
    if (!allows(options_.kinds, kind) || !allows(options_.devices, device_concerned(call))) return;
    if (options_.format == "text" && options_.kinds.empty() && reselects_device(call)) return;
    Json fields{{"thread", call.thread},
                {"api", trace_.api_name(call)},
                {"device", device_concerned(call)},
                {"result", call.returned() ? Json(call.result) : Json()}};
    if (call.end != 0) fields["duration_ns"] = trace_.time_ns(call.end) - trace_.time_ns(call.begin);
    for (const auto& [flag, name] :
         {std::pair(wire::kInsideNccl, "inside_nccl"), {wire::kCaptured, "captured"}, {wire::kReplayed, "replayed"}}) {
      if (call.has(flag)) fields[name] = true;
    }
    add_payload(view_, call, fields);
    if (!options_.kernel.empty() && !contains(demangle(fields.value("symbol", "")), options_.kernel)) return;
    std::string text = fmt::format("cuda:{}  {}", device_concerned(call), describe(view_.process, view_.call_of(call)));
    if (call.kind == Kind::kLaunch) text += fmt::format(" <<<{}, {}>>>", fields["grid"].dump(), fields["block"].dump());
    if (call.result != 0) text += fmt::format("  -> {}", result_name(view_.call_of(call)));
    print(kind, call.begin, call.site, text, fields);
  }

  void dump(const Span& span) {
    const std::string_view kind = wire::facts_of(span.kind).name;
    if (!allows(options_.kinds, kind)) return;
    if (span.kind == Kind::kKernelRun) return dump_run(kind, span);
    const Span* open = span.kind == Kind::kOpenRange ? &span : opens_.contains(&span) ? opens_.at(&span) : nullptr;
    const std::string_view name = open != nullptr ? trace_.text(open->name) : "";
    Json fields{{"thread", span.thread},
                {"name", name.empty() ? Json() : Json(name)},
                {"id", span.handle != 0 ? Json(span.handle) : Json()}};
    if (open != nullptr && open != &span)
      fields["duration_ns"] = trace_.time_ns(span.begin) - trace_.time_ns(open->begin);
    emit(kind, span.begin, {},
         fmt::format("NVTX range {}{}", open == &span ? "opens" : "closes",
                     name.empty() ? "" : fmt::format(": {}", name)),
         fields);
  }

  void dump_run(std::string_view kind, const Span& run) {
    const Event* launch = launches_.of(run);
    const auto stream = launch != nullptr ? stream_of(*launch) : std::nullopt;
    const int device = run.device < 0 && stream ? std::get<0>(*stream) : run.device;
    const std::string_view symbol = trace_.text(run.name);
    if (!allows(options_.devices, device)) return;
    if (!options_.kernel.empty() && !contains(demangle(symbol), options_.kernel)) return;
    const int64_t duration_ns = trace_.time_ns(std::max(run.begin, run.end)) - trace_.time_ns(run.begin);
    const std::string name = short_kernel_name(symbol);
    print(
        kind, run.begin, launch != nullptr ? launch->site : wire::Site{},
        fmt::format("cuda:{}  {} ran on the GPU for {:.1f} us", device, name, static_cast<double>(duration_ns) / 1000),
        {{"device", device},
         {"duration_ns", duration_ns},
         {"kernel", name},
         {"symbol", symbol},
         {"stream", stream ? Json(hex(std::get<1>(*stream))) : Json()},
         {"cupti_stream", run.handle},
         {"launched_ns", run.launched != 0 ? Json(trace_.time_ns(run.launched)) : Json()}});
  }

  void dump(const Failure& failure) {
    constexpr const char* kHow[] = {
        "thrown",     "reported",  "uncaught",     "uncaught-in-thread", "shown", "cause", "abort",
        "driver-log", "in-flight", "nccl-message", "stale-nccl-message"};
    const char* how = kHow[static_cast<size_t>(failure.head.kind) % std::size(kHow)];
    Json values = Json::array();
    const Exception exception = exception_of(trace_, failure);
    for (const Value& value : exception.values)
      values.push_back({{"name", value.name}, {"value", describe(value)}, {"device", value.device}});
    emit("exception", failure.head.ticks, failure.head.site, fmt::format("{} {}", how, describe(exception)),
         {{"thread", failure.head.thread},
          {"how", how},
          {"type", failure.type},
          {"message", failure.message},
          {"values", values}});
  }

  void dump(const wire::ChildEvent& event) {
    constexpr std::string_view kActions[] = {"sent", "died", "passed-on", "ended-for-hang", "ended-for-stall"};
    const auto index = static_cast<size_t>(event.action);
    const std::string_view action = index < std::size(kActions) ? kActions[index] : "unknown";
    emit("signal", event.ticks, {}, fmt::format("signal {}, pid {}: {}", event.signal, event.pid, action),
         {{"action", action}, {"signal", event.signal}, {"target", event.pid}});
  }

  void dump(const wire::Sighting& sighting) {
    if (!allows(options_.kinds, "thread-stack") || !options_.devices.empty() || !options_.kernel.empty()) return;
    for (const auto& stack : trace_.all<wire::ThreadStack>()) {
      print_at(
          "thread-stack", std::max<int64_t>(sighting.taken_ns, 0), stack.site,
          fmt::format("thread {} ({}) has been still for {} s", stack.thread, stack.tail, stack.still_ns / kSecond),
          {{"thread", stack.thread},
           {"name", stack.tail},
           {"is_main", stack.is_main != 0},
           {"still_ns", stack.still_ns},
           {"idle_ns", sighting.idle_ns}});
    }
  }

  void emit(std::string_view kind, uint64_t ticks, wire::Site site, const std::string& text, const Json& fields) {
    if (allows(options_.kinds, kind) && options_.devices.empty() && options_.kernel.empty())
      print(kind, ticks, site, text, fields);
  }

  void print(std::string_view kind, uint64_t ticks, wire::Site site, const std::string& text, const Json& fields) {
    print_at(kind, trace_.time_ns(ticks), site, text, fields);
  }

  void print_at(std::string_view kind, int64_t time_ns, wire::Site site, const std::string& text, const Json& fields) {
    const auto [known, is_new] = locations_.try_emplace({site.native, site.python});
    if (is_new) known->second = locator_.location(view_.process, site_of(site));
    const std::optional<Frame>& frame = known->second;
    const wire::Identity& identity = trace_.header.identity;
    std::string line;
    if (options_.format == "text") {
      const std::string place = !frame                ? ""
                                : frame->file.empty() ? "  in " + bare_function_name(frame->function)
                                                      : fmt::format("  at {}:{}", base_name(frame->file), frame->line);
      line = printable(fmt::format("{}.{:06}  {}  {}{}", iso_time(time_ns).substr(11, 8), time_ns % kSecond / 1000,
                                   rank_ >= 0 ? fmt::format("rank {}", rank_) : fmt::format("pid {}", identity.pid),
                                   text, place)) +
             '\n';
    } else {
      Json record{{"time_ns", time_ns},
                  {"host", field_text(identity.host)},
                  {"pid", identity.pid},
                  {"rank", rank_ >= 0 ? Json(rank_) : Json()},
                  {"kind", kind}};
      record.update(fields);
      record["location"] =
          frame ? Json{{"file", frame->file}, {"line", frame->line}, {"function", frame->function}} : Json();
      line = json_text(record, -1);
    }
    fwrite(line.data(), 1, line.size(), stdout);
  }

  const DumpOptions& options_;
  const Trace& trace_;
  const TraceView view_;
  const int rank_;
  SourceLocator& locator_;
  const Launches launches_;
  const std::map<const Span*, const Span*> opens_;
  std::map<std::pair<wire::Id, wire::Id>, std::optional<Frame>> locations_;
  std::map<int, int> selected_devices_;  // By thread.
};

// Each source with its rank, or -1. A job that has no rank variables has those of its communicator, as in the report.
std::vector<std::pair<int, const Source*>> by_rank(const Selection& selection) {
  const std::vector<Source>& sources = selection.sources;
  std::vector<std::pair<int, const Source*>> ranked;
  ranked.reserve(sources.size());
  for (const Source& source : sources) ranked.emplace_back(source.header.identity.rank, &source);
  const auto joined_without_rank = [](const Source& source) {
    return source.header.identity.rank < 0 && source.header.identity.first_communicator != 0;
  };
  if (std::any_of(sources.begin(), sources.end(), joined_without_rank)) {
    const Report report({}, selection);
    for (const auto& process : report.job->processes) {
      int& rank = ranked[&source_of(selection, *process) - sources.data()].first;
      if (rank < 0) rank = process->rank.value_or(-1);
    }
  }
  std::sort(ranked.begin(), ranked.end(), [](const auto& a, const auto& b) {
    return std::pair(a.first, a.second->header.clock.origin_ns) < std::pair(b.first, b.second->header.clock.origin_ns);
  });
  return ranked;
}

}  // namespace

int dump_command(const DumpOptions& options) {
  std::vector<std::string> known;
  for (const wire::KindFacts& kind : wire::kKinds) {
    if (&kind != &wire::facts_of(Kind::kDefinition)) known.emplace_back(kind.name);
  }
  known.insert(known.end(), std::begin(kOtherKinds), std::end(kOtherKinds));
  for (const std::string& kind : options.kinds) {
    if (std::find(known.begin(), known.end(), kind) == known.end())
      throw InputError(fmt::format("there is no kind `{}`; the kinds are {}", kind, join(known, ", ", known.size())));
  }
  const Selection selection = select(options.choice);
  mention_other_runs(selection);
  SourceLocator locator({});
  for (const auto& [rank, source] : by_rank(selection)) {
    if (!options.ranks.empty() && std::find(options.ranks.begin(), options.ranks.end(), rank) == options.ranks.end())
      continue;
    Trace trace = source->read();
    if (options.kinds.empty() || std::ranges::count(options.kinds, "thread-stack") != 0)
      add_sighting(trace, source->path);
    Dumper(options, trace, rank, locator).run();
    if (trace.missing_bytes != 0 || trace.damaged)
      fputs(printable(fmt::format("gputrace: {} is cut off or damaged; this is what could be read", trace.path))
                .append("\n")
                .c_str(),
            stderr);
  }
  write_output("", "");
  return kClean;
}

}  // namespace gputrace
