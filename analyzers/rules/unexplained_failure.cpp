#include <algorithm>
#include <csignal>

#include "analyzers/describe/ranks.hpp"
#include "analyzers/describe/suspects.hpp"
#include "analyzers/describe/tensors.hpp"
#include "analyzers/rule.hpp"

namespace gputrace {
namespace {

void add_last_calls(const Diagnosis& diagnosis, const Process& process, int64_t time_ns, Finding& finding) {
  constexpr size_t kShown = 4;
  std::vector<std::vector<std::string>> rows;
  for (auto call = process.trace.calls.rbegin(); call != process.trace.calls.rend() && rows.size() < kShown; ++call) {
    const Kind kind = (*call)->kind;
    const bool tells_something = (*call)->failed() || !(*call)->returned() || kind == Kind::kLaunch ||
                                 kind == Kind::kGraphLaunch || kind == Kind::kCopy || kind == Kind::kAllocate;
    if (!tells_something || process.trace.time_ns((*call)->begin) > time_ns) continue;
    rows.push_back({describe(process.trace, **call), diagnosis.where(process, (*call)->site),
                    (*call)->result == 0 ? "ok" : result_name(**call)});
  }
  if (rows.empty()) return;
  finding.table = {{"last calls", "at", "result"}};
  finding.table.insert(finding.table.end(), rows.rbegin(), rows.rend());
}

void report_incident(Diagnosis& diagnosis, const OpenIncident& open) {
  const auto& [process, incident] = open;
  const Failure* failure = incident.exception != nullptr ? incident.exception : incident.thrown;
  Finding finding{
      .category = Category::kUnknown,
      .fix = "no rule explains this; start from this line, and see `gputrace dump` for all calls before it"};
  const std::string call =
      incident.call != nullptr
          ? fmt::format("{} returned {}", describe(process.trace, *incident.call), result_name(*incident.call))
          : "";
  finding.summary = failure != nullptr ? describe(*failure)
                    : !call.empty()    ? call
                                       : fmt::format("the process {}", ending_of(process));
  if (failure != nullptr && !call.empty()) finding.evidence.push_back(call);
  if (process.ended() && (failure != nullptr || !call.empty()))
    finding.evidence.push_back(fmt::format("the process {}", ending_of(process)));
  for (const Failure* cause : incident.causes)
    finding.evidence.push_back(fmt::format("it followed from {}", describe(*cause)));
  Values tensors;
  if (incident.exception != nullptr) {
    finding.category = Category::kCode;
    const UserLine line = user_line(diagnosis, process, *incident.exception);
    tensors = line.on_line;
    // A library's background thread may die without harm to the job.
    const bool only_a_thread = incident.exception->head.kind == wire::FailureKind::kUncaughtInThread &&
                               (process.succeeded() || !process.ended());
    if (only_a_thread && incident.call == nullptr && (!line.frame || is_installed(line.frame->file)))
      finding.severity = Severity::kNote;
    for (size_t i = 0; i < std::min<size_t>(tensors.size(), 4); ++i)
      finding.evidence.push_back(tensor_sentence(*tensors[i]));
  }
  if (const Event* last = last_call(process); failure == nullptr && incident.call == nullptr && last != nullptr) {
    finding.place = {&process, last->site};
    finding.evidence.emplace_back("the line shown is that of its last CUDA or NCCL call");
  }
  add_driver_log(process, incident.time_ns, finding);
  add_last_calls(diagnosis, process, incident.time_ns, finding);
  const auto number = [](std::optional<int> value) { return value ? Fact::Value(int64_t{*value}) : Fact::Value(); };
  finding.data = {{"type", failure != nullptr ? Fact::Value(failure->type) : Fact::Value()},
                  {"message", incident.message()},
                  {"exit_code", number(process.exit_code)},
                  {"signal", number(process.signal)},
                  {"tensors", tensor_facts(tensors)}};
  finding.merge_key = failure != nullptr ? failure->type : finding.summary;
  diagnosis.report(open, finding);
}

void check(Diagnosis& diagnosis) {
  for (const OpenIncident& open : diagnosis.open_incidents()) {
    // A bare exit status adds nothing to a finding that already covers the process.
    const bool only_a_status =
        open.incident.exception == nullptr && open.incident.thrown == nullptr && open.incident.call == nullptr;
    if (only_a_status &&
        (diagnosis.accounted_for.contains(&open.process) || diagnosis.error_blaming(open.process) != nullptr))
      continue;
    report_incident(diagnosis, open);
  }
  for (const auto& process : diagnosis.job.processes) {
    const bool killed = process->signal == SIGKILL && !process->signal_from_parent && !process->is_launcher;
    if (!killed || std::any_of(diagnosis.findings.begin(), diagnosis.findings.end(), [&](const Finding& finding) {
          return finding.severity == Severity::kError && finding.rule != "unexplained-failure";
        }))
      continue;
    const Incident incident{.time_ns = process->last_seen_ns};
    report_incident(diagnosis, {*process, incident});
    diagnosis.findings.back().fix = fmt::format(
        "run `dmesg -T | grep -i 'killed process'` on {}: if the process is listed, RAM ran out, so ask for more or "
        "use fewer data loader workers; if not, look for a limit in the scheduler's log",
        process->host());
  }
}

}  // namespace

extern const Rule kUnexplainedFailure{.name = "unexplained-failure",
                                      .meaning =
                                          "The job failed, and no other rule explains it. The finding gives the "
                                          "exception or signal, its line and tensors, and the last calls.",
                                      .example = "A matrix product of shapes that do not fit.",
                                      .fix = "Start from the line in the finding.",
                                      .data = "type, message, exit_code, signal, tensors",
                                      .check = check};

}  // namespace gputrace
