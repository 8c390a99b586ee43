#include "tools/watch/live_job.hpp"

#include <algorithm>
#include <ctime>

#include "analyzers/describe/ranks.hpp"
#include "tools/report/terminal.hpp"
#include "tools/watch/present_line.hpp"

namespace gputrace {
namespace {

bool is_about_waiting(const Finding& finding) {
  constexpr std::string_view kRules[] = {"collective-mismatch", "p2p-mismatch", "dead-rank",
                                         "missing-rank",        "deadlock",     "stalled-collective"};
  return finding.severity != Severity::kNote && std::count(std::begin(kRules), std::end(kRules), finding.rule) != 0;
}

std::string announcement(const Finding& finding, std::string_view label) {
  const std::string place =
      finding.location ? fmt::format(" ({})", short_location(*finding.place.process, *finding.location)) : "";
  return printable(fmt::format("gputrace: {}[{}]: {}{}", label, finding.rule, finding.summary, place)) + '\n';
}

std::string gpus_of(const Process& process) {
  std::vector<std::string> names;
  for (const wire::Device& device : process.devices) {
    if (process.used(device.ordinal)) names.push_back(gpu_name(process, device.ordinal));
  }
  return names.empty() ? "-" : join(names, ", ", 2);
}

std::string last_collective(const Process& process) {
  const Operation* last = nullptr;
  for (const Member& member : process.members) {
    if (!member.collectives.empty() && (last == nullptr || member.collectives.back().called_ns > last->called_ns))
      last = &member.collectives.back();
  }
  return last != nullptr ? fmt::format("{}: {}", last->sequence, describe(*last)) : "-";
}

std::string activity(const Job& job, const Process& process) {
  if (process.ended()) return ending_of(process);
  if (const int64_t waited = current_wait_ns(job, process); waited >= kSecond) return "waiting " + duration(waited);
  const int64_t quiet = time_waited(job, process, process.last_seen_ns);
  return quiet >= kSecond ? "no call for " + duration(quiet) : "running";
}

// A busy rank is at its latest call. A quiet one may have gone anywhere since.
std::optional<Frame> current_line(const Report& report, const Process& process) {
  const Event* last = last_call(process);
  if (last == nullptr) return std::nullopt;
  const bool is_quiet = time_waited(*report.job, process, process.trace.time_ns(last->begin)) >= kSecond;
  if (auto present = is_quiet ? present_line(process, last->thread, report.locator) : std::nullopt) return present;
  return report.locator.location(process, last->site);
}

}  // namespace

int64_t current_wait_ns(const Job& job, const Process& process) {
  int64_t longest = 0;
  if (process.ended()) return longest;
  for (const Unfinished& unfinished : process.unfinished) {
    if (unfinished.awaited) longest = std::max(longest, time_waited(job, process, unfinished.operation.called_ns));
  }
  for (const Member& member : process.members) {
    if (member.stuck_creating)
      longest = std::max(longest, time_waited(job, process, process.trace.time_ns(member.record.ticks)));
  }
  return longest;
}

int64_t hang_duration_ns(const Report& report) {
  int64_t longest = 0;
  if (std::none_of(report.findings.begin(), report.findings.end(), is_about_waiting)) return longest;
  for (const auto& process : report.job->processes) longest = std::max(longest, current_wait_ns(*report.job, *process));
  return longest;
}

std::string cause_of_hang(const Report& report) {
  constexpr size_t kMostCulprits = 4;
  const Finding& cause = report.findings.front();
  std::string text = announcement(cause, "hung");
  for (const Culprit& culprit : std::span(cause.culprits).first(std::min(cause.culprits.size(), kMostCulprits))) {
    const Process& process = *culprit.process;
    const Event* last = last_call(process);
    if (const auto frame = present_line(process, last != nullptr ? last->thread : 0, report.locator))
      text += printable(fmt::format("gputrace: {} was then at {}", name_of(process), short_location(process, *frame))) +
              '\n';
  }
  return text;
}

std::unique_ptr<Report> ReadingPace::read(const Choice& choice) {
  const std::clock_t start = std::clock();
  std::unique_ptr<Report> report;
  try {
    report = std::make_unique<Report>(ReportOptions{.choice = choice});
  } catch (const std::exception& error) {
    problem = error.what();
  }
  cost_ = std::chrono::duration<double>(static_cast<double>(std::clock() - start) / CLOCKS_PER_SEC);
  return report;
}

std::string Announcer::news(const Report& report) {
  std::string text;
  std::set<std::string> waits;
  bool stuck = false;
  for (const Finding& finding : report.findings) {
    std::string key = finding.fingerprint;
    for (const Culprit& culprit : finding.culprits) key += ' ' + culprit.process->id;
    stuck |= is_about_waiting(finding);
    if (finding.severity == Severity::kError) {
      if (errors_.insert(key).second) text += announcement(finding, "error");
    } else if (is_about_waiting(finding) && waits.insert(key).second && !waits_.contains(key)) {
      text += announcement(finding, "waiting");
    }
  }
  if (!waits_.empty() && !stuck) text += "gputrace: the wait has ended\n";
  waits_ = std::move(waits);
  return text;
}

std::string RankTable::render(const Report& report) {
  std::vector<std::vector<std::string>> rows{{"rank", "GPU", "launches/s", "last collective", "line", "state"}};
  for (const auto& process : report.job->processes) {
    if (process->is_launcher) continue;
    const Trace& trace = process->trace;
    const auto [then_ns, launches] = std::exchange(launches_at_[process->id], {trace.read_ns, trace.launches});
    const bool has_rate = then_ns != 0 && trace.read_ns > then_ns && trace.launches >= launches;
    const double seconds = static_cast<double>(trace.read_ns - then_ns) / kSecond;
    const auto frame = current_line(report, *process);
    rows.push_back({process->rank ? fmt::format("{}", *process->rank) : name_of(*process), gpus_of(*process),
                    has_rate ? fmt::format("{:.0f}", static_cast<double>(trace.launches - launches) / seconds) : "-",
                    last_collective(*process), frame ? short_location(*process, *frame) : "-",
                    activity(*report.job, *process)});
  }
  return table_text(rows, "");
}

}  // namespace gputrace
