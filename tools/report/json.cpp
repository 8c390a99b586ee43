// The report for programs. docs/json.md lists the fields; they are a contract.
#include "tools/report/json.hpp"

#include "analyzers/describe/versions.hpp"
#include "tools/report/report.hpp"
#include "tools/report/snapshots.hpp"
#include "tools/report/terminal.hpp"
#include "tracer/values/symbols.hpp"

namespace gputrace {
namespace {

constexpr int kSchema = 1;

Json snapshot_json(const Process& process) {
  if (!process.sighting || !process.sighting->by_attach) return {};
  Json environment = Json::object(), gpus = Json::array();
  for (const auto& [name, value] : process.variables) environment[name] = value;
  for (const Sighting::HeldGpu& gpu : process.sighting->gpus)
    gpus.push_back({{"nvidia_smi_index", gpu.smi_index}, {"uuid", gpu.uuid}, {"bytes", gpu.bytes}});
  return {{"traced", process.provenance.shows_calls},
          {"longest_pause_us", process.sighting->longest_pause_ns / 1000},
          {"environment", environment},
          {"libraries", gpu_libraries(process)},
          {"gpus", gpus}};
}

Json world_json(const Process& process) { return process.rank ? Json(process.world) : Json(); }

Json process_json(const Process& process) {
  constexpr const char* kStates[] = {"running", "exited", "killed", "unknown"};
  Json devices = Json::array();
  for (const Device& device : process.devices) {
    if (device.ordinal != kNoDevice || !device.pci_bus_id.empty()) devices.push_back(to_json(device));
  }
  return {{"id", process.id()},
          {"host", or_null(process.named_host())},
          {"pid", process.pid != 0 ? Json(process.pid) : Json()},
          {"traced", process.provenance.is_traced},
          {"role", process.is_launcher ? "launcher" : "worker"},
          {"rank", or_null(process.rank)},
          {"world", world_json(process)},
          {"state", kStates[static_cast<int>(process.state)]},
          {"exit_code", or_null(process.exit_code)},
          {"signal", or_null(process.signal)},
          {"last_seen", process.provenance.is_traced ? Json(iso_time(process.last_seen_ns)) : Json()},
          {"step", or_null(process.steps.at(kAtTheEnd))},
          {"launches", process.launch_count},
          {"collectives", process.collective_count},
          {"devices", devices},
          {"snapshot", snapshot_json(process)}};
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
    for (const Process* process : stack.processes) processes.push_back(process->id());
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

Json restart_json(const std::optional<Restart>& restart) {
  if (!restart) return {};
  return {{"attempt", restart->attempt},
          {"ending", ending_name(restart->ending)},
          {"rule", or_null(restart->rule)},
          {"summary", or_null(restart->summary)},
          {"culprit_ranks", restart->culprit_ranks}};
}

Json finding_json(const Finding& finding, Locator* locator, bool full_stacks) {
  constexpr const char* kCategories[] = {"code", "config", "hardware", "network", "unknown"};
  Json culprits = Json::array(), stack = Json::array();
  for (const auto& [process, ordinal] : finding.culprits) {
    const Device* device = process->device(ordinal);
    culprits.push_back({{"process", process->id()},
                        {"rank", or_null(process->rank)},
                        {"world", world_json(*process)},
                        {"gpu_uuid", device != nullptr ? or_null(device->uuid) : Json()}});
  }
  if (finding.place.process != nullptr) {
    for (const Frame& frame : locator->stack(*finding.place.process, finding.place.site, full_stacks))
      stack.push_back(frame_json(frame));
  }
  const Json location = finding.location ? location_json(*finding.place.process, finding.location, *locator) : Json();
  std::vector<std::string> evidence = finding.evidence;
  for (size_t row = 1; row < finding.table.size(); ++row) {
    std::vector<std::string> cells;
    for (size_t column = 0; column < finding.table[row].size(); ++column)
      cells.push_back(fmt::format("{}: {}", finding.table[0][column], finding.table[row][column]));
    evidence.push_back(join(cells, "; "));
  }
  Json sources = Json::array();
  for (const Citation* citation : finding.citations)
    sources.push_back({{"file", citation->file},
                       {"line", citation->line != 0 ? Json(citation->line) : Json()},
                       {"text", citation->text}});
  return {{"rule", finding.rule},
          {"severity", severity_name(finding.severity)},
          {"confidence", finding.confidence == Confidence::kProven ? "proven" : "probable"},
          {"category", kCategories[static_cast<int>(finding.category)]},
          {"action", action_name(action_of(finding))},
          {"summary", finding.summary},
          {"evidence", evidence},
          {"sources", sources},
          {"fix", finding.fix},
          {"data", to_json(finding.data)},
          {"fingerprint", finding.fingerprint},
          {"suppressed", finding.suppressed},
          {"culprit_ranks", ranks_of(finding.culprit_processes())},
          {"victim_ranks", ranks_of(finding.victims)},
          {"culprits", culprits},
          {"step", or_null(finding.step)},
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

Json to_json(const Device& device) {
  return {{"ordinal", device.ordinal >= 0 ? Json(device.ordinal) : Json()},
          {"nvidia_smi_index", device.smi_index >= 0 ? Json(device.smi_index) : Json()},
          {"uuid", or_null(device.uuid)},
          {"pci_bus_id", or_null(device.pci_bus_id)},
          {"name", or_null(device.name)},
          {"compute_capability", device.sm > 0 ? Json(fmt::format("{}.{}", device.sm / 10, device.sm % 10)) : Json()}};
}

std::string json_text(const Json& value, int indent) {
  return value.dump(indent, ' ', true, Json::error_handler_t::replace) + '\n';
}

Json location_json(const Process& process, const std::optional<Frame>& frame, Locator& locator) {
  if (!frame) return {};
  Json location = frame_json(*frame);
  location["source"] = or_null(locator.source_line(process, *frame));
  return location;
}

Json document_head() { return {{"schema", kSchema}, {"tool_version", GPUTRACE_VERSION}}; }

Json document_json(const Verdict& verdict, const Json& subject, Locator* locator, bool full_stacks) {
  Json document = document_head();
  document["verdict"] = verdict.verdict_name();
  document.update(subject);
  document["findings"] = Json::array();
  for (const Finding& finding : verdict.findings)
    document["findings"].push_back(finding_json(finding, locator, full_stacks));
  document["gaps"] = Json::array();
  for (const Gap& gap : verdict.gaps)
    document["gaps"].push_back({{"kind", gap.kind}, {"ranks", gap.ranks}, {"message", gap.message}});
  return document;
}

std::string render_json(const Report& report) {
  Json processes = Json::array();
  for (const auto& process : report.job->processes) processes.push_back(process_json(*process));
  const bool has_traces = report.job->has_traces();
  int ranks = report.job->rank_count();
  if (!has_traces && ranks > 0 && report.job->processes.front()->provenance.is_world_size_a_guess) ranks = 0;
  Json versions = Json::object();
  for (const Version& version : versions_of(*report.job)) versions[std::string(version.key)] = or_null(version.numbers);
  const Json run{{"id", has_traces ? Json(report.selection.run) : Json()},
                 {"attempt", report.selection.attempt},
                 {"started", has_traces ? Json(iso_time(report.selection.started_ns)) : Json()},
                 {"world_size", ranks > 0 ? Json(ranks) : Json()},
                 {"ending", ending_name(report.ending)},
                 {"step", or_null(report.job->step())},
                 {"versions", versions},
                 {"previous_attempt", restart_json(report.restart)}};
  Json document =
      document_json(report, {{"run", run}, {"processes", nullptr}}, &report.locator, report.options.full_stacks);
  document["processes"] = std::move(processes);
  // Gaps come last.
  Json gaps = std::move(document["gaps"]);
  document.erase("gaps");
  document["stacks"] = stacks_json(report);
  document["gaps"] = std::move(gaps);
  return json_text(document, 1);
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
