#include "tests/accuracy/verdict.hpp"

#include "analyzers/blame/assembly.hpp"
#include "analyzers/diagnose.hpp"
#include "tests/accuracy/model/evidence.hpp"
#include "tests/accuracy/model/recording.hpp"

namespace accuracy {
namespace {

using gputrace::Frame;
using gputrace::Process;
using gputrace::Site;

class ScriptLocator : public gputrace::Locator {
 public:
  std::optional<Frame> location(const Process& process, Site site) override {
    for (const Frame& frame : process.stacks.python(site.python)) {
      if (frame.file == kScript) return frame;
    }
    return std::nullopt;
  }
  std::vector<Frame> stack(const Process& process, Site site, bool) override {
    return process.stacks.python(site.python);
  }
  std::string source_line(const Process&, const Frame&) override { return ""; }
};

Json finding_json(const gputrace::Finding& finding) {
  constexpr const char* kSeverities[] = {"error", "warning", "note"};
  std::vector<int> culprits;
  culprits.reserve(finding.culprits.size());
  for (const gputrace::Culprit& culprit : finding.culprits) culprits.push_back(process_with_pid(culprit.process->pid));
  return {{"rule", finding.rule},
          {"severity", kSeverities[static_cast<size_t>(finding.severity)]},
          {"confidence", finding.confidence == gputrace::Confidence::kProven ? "proven" : "probable"},
          {"culprits", culprits},
          {"summary", finding.summary},
          {"evidence", finding.evidence}};
}

}  // namespace

Json verdict_json(const Plan& plan, const History& history, uint64_t seed) {
  constexpr const char* kEndings[] = {"running", "succeeded", "failed", "hung", "interrupted", "unknown"};
  Dice dice(~seed);
  const gputrace::Job job = gputrace::assemble_job(evidence_of(plan, history, dice));
  ScriptLocator locator;
  const gputrace::Diagnosis diagnosis = gputrace::diagnose(job, locator);
  Json findings = Json::array();
  for (const gputrace::Finding& finding : diagnosis.findings) findings.push_back(finding_json(finding));
  return {{"findings", findings},
          {"is_inconclusive", std::ranges::any_of(diagnosis.gaps, &gputrace::Gap::is_decisive)},
          {"ending", kEndings[static_cast<size_t>(diagnosis.ending)]}};
}

}  // namespace accuracy
