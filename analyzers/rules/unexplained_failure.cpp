#include <algorithm>
#include <csignal>

#include "analyzers/rules/rule.hpp"
#include "analyzers/rules/shared/absentees.hpp"
#include "analyzers/rules/shared/suspects.hpp"
#include "analyzers/rules/shared/tensors.hpp"

namespace gputrace::rules::unexplained_failure {
namespace {

void add_last_calls(const Analysis& analysis, const Process& process, int64_t time_ns, Finding& finding) {
  constexpr size_t kShown = 4;
  std::vector<std::vector<std::string>> rows;
  for (auto call = process.calls.rbegin(); call != process.calls.rend() && rows.size() < kShown; ++call) {
    const bool tells_something = call->failed() || !call->returned || call->kind == CallKind::kLaunch ||
                                 call->kind == CallKind::kGraphLaunch || call->kind == CallKind::kCopy ||
                                 call->kind == CallKind::kAllocate;
    if (!tells_something || call->begin_ns > time_ns) continue;
    rows.push_back(
        {describe(process, *call), analysis.where(process, call->site), call->succeeded() ? "ok" : result_name(*call)});
  }
  if (rows.empty()) return;
  finding.table = {{"last calls", "at", "result"}};
  finding.table.insert(finding.table.end(), rows.rbegin(), rows.rend());
}

std::string where_to_start(const Process& process, const std::optional<Frame>& frame) {
  std::string_view start = "start from this line";
  if (!frame)
    start = "start from what the process itself printed";
  else if (frame->file.empty())
    start = "start from this function, which would have a line if it were built with -g";
  return fmt::format("no rule explains this; {}{}", start,
                     process.provenance.is_traced ? ", and see `gputrace dump` for all calls before it" : "");
}

// Whether several processes, this one among them, ended without a recorded status. Any of them may have died first.
bool is_one_of_several_unseen_deaths(const Job& job, const Process& process) {
  const auto died_unseen = [](const Process& one) { return one.ended() && !one.signal && !one.exit_code; };
  return died_unseen(process) &&
         std::ranges::count_if(job.processes, [&](const auto& one) { return died_unseen(*one); }) > 1;
}

Finding describe_incident(const Analysis& analysis, const Failing& failing) {
  const auto& [process, incident] = failing;
  const Exception* failure = incident.failure();
  const bool may_be_the_machines =
      incident.call != nullptr && !incident.call->is_nccl() && cuda_result::may_be_the_machines(incident.call->result);
  Finding finding{.category =
                      incident.exception != nullptr && !may_be_the_machines ? Category::kCode : Category::kUnknown};
  std::vector<std::string> facts;
  if (failure != nullptr) facts.push_back(describe(*failure));
  if (incident.call != nullptr) facts.push_back(outcome_of(process, *incident.call));
  if ((process.ended() && (process.provenance.is_traced || process.signal || process.exit_code)) || facts.empty())
    facts.push_back(
        fmt::format("the process{} {}", process.provenance.is_traced ? "" : on_host(process), ending_of(process)));
  finding.summary = facts.front();
  finding.evidence.assign(facts.begin() + 1, facts.end());
  for (const Exception* cause : incident.causes)
    finding.evidence.push_back(fmt::format("it followed from {}", describe(*cause)));
  const Values tensors =
      incident.exception != nullptr ? user_line(analysis, process, *incident.exception).on_line : Values();
  for (size_t i = 0; i < std::min<size_t>(tensors.size(), 4); ++i)
    finding.evidence.push_back(tensor_sentence(*tensors[i]));
  const bool shows_last_call = incident.is_only_an_ending() && process.last_call() != nullptr;
  finding.place = {&process, shows_last_call ? process.last_call()->site : incident.site()};
  add_traceback(analysis, failing, finding);
  const std::optional<Frame> frame = analysis.locator.location(*finding.place.process, finding.place.site);
  if (shows_last_call && frame) finding.evidence.emplace_back("the place shown is that of its last CUDA or NCCL call");
  finding.fix = incident.is_only_an_ending() && process.signal == SIGKILL ? advice_on_kill(analysis.job, process)
                                                                          : where_to_start(process, frame);
  if (incident.nccl_said != nullptr && !incident.nccl_said->message.empty())
    finding.evidence.push_back(fmt::format("NCCL's last error: {}", first_line(incident.nccl_said->message)));
  add_driver_log(process, incident.time_ns, finding);
  add_last_calls(analysis, process, incident.time_ns, finding);
  finding.data = {{"type", failure != nullptr ? Fact::Value(failure->type) : Fact::Value()},
                  {"message", incident.message()},
                  {"exit_code", process.exit_code},
                  {"signal", process.signal},
                  {"tensors", tensor_facts(tensors)}};
  if (incident.was_only_printed)
    finding.evidence.emplace_back("the program printed the error and went on, but that kernel never ran");
  finding.merge_key = failure != nullptr ? failure->type : finding.summary;
  finding = about(failing, std::move(finding));
  if (incident.is_only_an_ending() && is_one_of_several_unseen_deaths(analysis.job, process))
    finding.confidence = Confidence::kProbable;
  if (incident.kind == Incident::Kind::kOwn) return finding;
  // The process waited for other ranks, and the evidence does not show for which. That is no reason to accuse it.
  finding.summary = fmt::format("{} gave up on other ranks: {}", name_of(process), finding.summary);
  finding.confidence = Confidence::kProbable;
  finding.category = Category::kUnknown;
  finding.culprits.clear();
  finding.fix = "look at what the other ranks were doing at that time";
  return finding;
}

Findings check(const Analysis& analysis) {
  Findings found;
  // Processes' own failures come first, since they explain the timeouts and lost peers.
  for (const Incident::Kind kind : {Incident::Kind::kOwn, Incident::Kind::kTimeout, Incident::Kind::kLostPeer}) {
    for (const auto& process : analysis.job.processes) {
      for (const Incident& incident : process->incidents) {
        // A timeout or a lost peer that is known only from a log shows a victim, and gives no finding.
        const bool says_something = kind == Incident::Kind::kOwn || process->provenance.is_traced;
        if (incident.kind == kind && says_something) found.push_back(describe_incident(analysis, {*process, incident}));
      }
    }
  }
  return found;
}

}  // namespace

extern const Rule kRule{.name = "unexplained-failure",
                        .meaning =
                            "The job failed, and no other rule explains it. The finding gives the "
                            "exception or signal, its line and tensors, and the last calls.",
                        .example = "A matrix product of shapes that do not fit.",
                        .fix = "Start from the place in the finding, or else from what the process printed.",
                        .data = "type, message, exit_code, signal, tensors",
                        .depth = Depth::kUnexplained,
                        .reads_logs = true,
                        .check = check};

}  // namespace gputrace::rules::unexplained_failure
