// The report for programs. docs/commands.md lists the fields; they are a contract.
#include "tools/report/json.hpp"

#include "tools/report/report.hpp"
#include "tools/report/snapshots.hpp"
#include "tools/report/terminal.hpp"
#include "tracer/format/snapshot.hpp"

namespace gputrace {
namespace {

constexpr int kSchema = 1;

template <class T>
Json or_null(const std::optional<T>& value) {
  return value ? Json(*value) : Json();
}

Json or_null(std::string_view text) { return text.empty() ? Json() : Json(text); }

Json snapshot_json(const Trace& trace) {
  const auto snapshots = trace.all<wire::Snapshot>();
  if (snapshots.empty()) return {};
  Json environment = Json::object(), gpus = Json::array();
  for (const auto& entry : trace.all<wire::Variable>()) {
    std::string_view value = entry.tail;
    const std::string name(take_until(value, '='));
    environment[name] = value;
  }
  for (const auto& gpu : trace.all<wire::HeldGpu>())
    gpus.push_back({{"nvidia_smi_index", gpu.smi_index}, {"uuid", gpu.tail}, {"bytes", gpu.bytes}});
  return {{"traced", snapshots.front().traced != 0},
          {"longest_pause_us", snapshots.front().longest_pause_ns / 1000},
          {"environment", environment},
          {"libraries", gpu_libraries(trace)},
          {"gpus", gpus}};
}

Json process_json(const Process& process) {
  constexpr const char* kStates[] = {"running", "exited", "killed", "unknown"};
  Json devices = Json::array();
  for (const wire::Device& device : process.devices) devices.push_back(to_json(device));
  return {{"id", process.id},
          {"host", process.host()},
          {"pid", process.identity().pid},
          {"role", process.is_launcher ? "launcher" : "worker"},
          {"rank", or_null(process.rank)},
          {"state", kStates[static_cast<int>(process.state)]},
          {"exit_code", or_null(process.exit_code)},
          {"signal", or_null(process.signal)},
          {"last_seen", iso_time(process.last_seen_ns)},
          {"launches", process.trace.launches},
          {"collectives", process.collective_count},
          {"devices", devices},
          {"snapshot", snapshot_json(process.trace)}};
}

Json frame_json(const Frame& frame) {
  return {{"file", or_null(frame.file.empty() ? frame.library : frame.file)},
          {"line", frame.line > 0 ? Json(frame.line) : Json()},
          {"function", or_null(frame.is_python ? frame.function : bare_function_name(frame.function))},
          {"language", frame.is_python ? "python" : "native"}};
}

Json stacks_json(const Report& report) {
  Json stacks = Json::array();
  for (const FoldedStack& stack : fold_stacks(report, report.options.full_stacks)) {
    Json processes = Json::array(), frames = Json::array();
    for (const Process* process : stack.processes) processes.push_back(process->id);
    for (const Frame& frame : stack.frames) frames.push_back(frame_json(frame));
    stacks.push_back({{"ranks", ranks_of(stack.processes)},
                      {"processes", processes},
                      {"threads", stack.threads},
                      {"thread_name", stack.thread_name},
                      {"main", stack.is_main},
                      {"frames", frames}});
  }
  return stacks;
}

Json finding_json(const Report& report, const Finding& finding) {
  constexpr const char* kCategories[] = {"code", "config", "hardware", "network", "unknown"};
  Processes processes;
  Json culprits = Json::array();
  for (const Culprit& culprit : finding.culprits) {
    const wire::Device* device = culprit.process->device(culprit.ordinal);
    processes.push_back(culprit.process);
    culprits.push_back(
        {{"process", culprit.process->id}, {"gpu_uuid", or_null(device != nullptr ? field_text(device->uuid) : "")}});
  }
  Json stack = Json::array();
  if (finding.place.process != nullptr) {
    for (const Frame& frame :
         report.locator.stack(*finding.place.process, finding.place.site, report.options.full_stacks))
      stack.push_back(frame_json(frame));
  }
  Json location = finding.location ? frame_json(*finding.location) : Json();
  if (finding.location)
    location["source"] = or_null(report.locator.source_line(*finding.place.process, *finding.location));
  std::vector<std::string> evidence = finding.evidence;
  for (size_t row = 1; row < finding.table.size(); ++row) {
    std::vector<std::string> cells;
    for (size_t column = 0; column < finding.table[row].size(); ++column)
      cells.push_back(fmt::format("{}: {}", finding.table[0][column], finding.table[row][column]));
    evidence.push_back(join(cells, "; "));
  }
  return {{"rule", finding.rule},
          {"severity", severity_name(finding.severity)},
          {"confidence", finding.confidence == Confidence::kProven ? "proven" : "probable"},
          {"category", kCategories[static_cast<int>(finding.category)]},
          {"summary", finding.summary},
          {"evidence", evidence},
          {"fix", finding.fix},
          {"data", to_json(finding.data)},
          {"fingerprint", finding.fingerprint},
          {"suppressed", finding.suppressed},
          {"culprit_ranks", ranks_of(processes)},
          {"culprits", culprits},
          {"location", location},
          {"stack", stack}};
}

}  // namespace

Json to_json(const Facts& facts) {
  Json object = Json::object();
  for (const Fact& fact : facts) {
    Json& field = object[fact.name];
    std::visit(
        [&]<class T>(const T& value) {
          if constexpr (std::is_same_v<T, std::vector<Facts>>) {
            field = Json::array();
            for (const Facts& item : value) field.push_back(to_json(item));
          } else if constexpr (!std::is_same_v<T, std::monostate>) {
            field = value;
          }
        },
        fact.value);
  }
  return object;
}

Json to_json(const wire::Device& device) {
  return {{"ordinal", device.ordinal >= 0 ? Json(device.ordinal) : Json()},
          {"nvidia_smi_index", device.smi_index >= 0 ? Json(device.smi_index) : Json()},
          {"uuid", or_null(field_text(device.uuid))},
          {"pci_bus_id", or_null(field_text(device.pci_bus_id))},
          {"name", or_null(field_text(device.name))},
          {"compute_capability", device.sm > 0 ? Json(fmt::format("{}.{}", device.sm / 10, device.sm % 10)) : Json()}};
}

std::string json_text(const Json& value, int indent) {
  return value.dump(indent, ' ', true, Json::error_handler_t::replace) + '\n';
}

std::string render_json(const Report& report) {
  Json processes = Json::array(), findings = Json::array(), gaps = Json::array();
  for (const auto& process : report.job->processes) processes.push_back(process_json(*process));
  for (const Finding& finding : report.findings) findings.push_back(finding_json(report, finding));
  for (const Gap& gap : report.gaps)
    gaps.push_back({{"kind", gap.kind}, {"ranks", gap.ranks}, {"message", gap.message}});
  const Json run{{"id", report.selection.run},
                 {"attempt", report.selection.attempt},
                 {"started", iso_time(report.selection.started_ns)},
                 {"world_size", report.job->world_size > 0 ? Json(report.job->world_size) : Json()}};
  return json_text({{"schema", kSchema},
                    {"tool_version", GPUTRACE_VERSION},
                    {"verdict", report.has_problems()      ? "findings"
                                : report.is_inconclusive() ? "inconclusive"
                                                           : "clean"},
                    {"run", run},
                    {"processes", processes},
                    {"findings", findings},
                    {"stacks", stacks_json(report)},
                    {"gaps", gaps}},
                   1);
}

std::string render_json_error(std::string_view message) {
  return json_text({{"schema", kSchema},
                    {"tool_version", GPUTRACE_VERSION},
                    {"verdict", "error"},
                    {"message", message},
                    {"run", Json()},
                    {"processes", Json::array()},
                    {"findings", Json::array()},
                    {"stacks", Json::array()},
                    {"gaps", Json::array()}},
                   1);
}

}  // namespace gputrace
