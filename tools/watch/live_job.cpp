#include "tools/watch/live_job.hpp"

#include <algorithm>
#include <ctime>

#include "analyzers/blame/outcome.hpp"
#include "tools/report/terminal.hpp"
#include "tools/watch/present_line.hpp"

namespace gputrace {
namespace {

constexpr int kLinesInOneReading = 4;

bool is_about_waiting(const Finding& finding) {
  return finding.severity != Severity::kNote && rule_named(finding.rule)->means_hang;
}

std::string announcement(const Finding& finding, std::string_view label) {
  const std::string place =
      finding.location ? fmt::format(" ({})", short_location(*finding.place.process, *finding.location)) : "";
  return printable(fmt::format("gputrace: {}[{}]: {}{}", label, finding.rule, finding.summary, place)) + '\n';
}

int64_t longest_wait_ns(const Report& report) {
  int64_t longest = 0;
  for (const auto& process : report.job->processes) {
    if (!process->ended()) longest = std::max(longest, report.waits->any_wait_ns(*process));
  }
  return longest;
}

std::string gpus_of(const Process& process) {
  std::vector<std::string> names;
  for (const Device& device : process.devices) {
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

std::string activity(const Report& report, const Process& process) {
  if (process.ended()) return ending_of(process);
  if (const int64_t waited = report.waits->any_wait_ns(process); waited >= kSecond)
    return "waiting " + duration(waited);
  const int64_t quiet = lived_since(*report.job, process, process.last_seen_ns);
  return quiet >= kSecond ? "no call for " + duration(quiet) : "running";
}

}  // namespace

int64_t hang_duration_ns(const Report& report) {
  int64_t longest = 0;
  for (const auto& process : report.job->processes) {
    if (!process->ended()) longest = std::max(longest, report.waits->nccl_wait_ns(*process));
  }
  return longest;
}

int64_t stall_duration_ns(const Report& report) { return standstill_ns(*report.job); }

std::string cause_of_hang(const Report& report) {
  constexpr size_t kMostCulprits = 4;
  const Finding& cause = report.findings.front();
  std::string text = announcement(cause, "hung");
  for (const Culprit& culprit : std::span(cause.culprits).first(std::min(cause.culprits.size(), kMostCulprits))) {
    const Process& process = *culprit.process;
    const Call* last = process.last_call();
    if (const auto frame = present_line(process, last != nullptr ? last->thread : 0, report.locator))
      text += printable(fmt::format("gputrace: {} was then at {}", name_of(process), short_location(process, *frame))) +
              '\n';
  }
  return text;
}

std::unique_ptr<Report> ReadingPace::read(const Choice& choice) {
  const std::clock_t start = std::clock();
  const auto began = std::chrono::steady_clock::now();
  sightings_.looks_left = SightingCache::kLooksInOneReading;
  std::unique_ptr<Report> report;
  try {
    report = std::make_unique<Report>(ReportOptions{
        .choice = choice, .explains_restart = false, .effort = Effort::kGlance, .sightings = &sightings_});
  } catch (const std::exception& error) {
    problem = error.what();
  }
  cost_ = std::chrono::duration<double>(static_cast<double>(std::clock() - start) / CLOCKS_PER_SEC);
  took_ = std::chrono::steady_clock::now() - began;
  return report;
}

std::string Announcer::news(const Report& report) {
  std::string text;
  std::set<std::string> announced;
  std::map<std::string, int64_t> open_ns;
  for (const Finding& finding : report.findings) {
    std::string key = finding.fingerprint;
    for (const Culprit& culprit : finding.culprits) key += ' ' + culprit.process->id();
    if (finding.severity == Severity::kError) {
      if (errors_.insert(key).second) text += announcement(finding, "error");
    } else if (finding.severity == Severity::kWarning && rule_named(finding.rule)->foretells_failure) {
      if (errors_.insert(std::string(finding.rule)).second) text += announcement(finding, "warning");
    } else if (is_about_waiting(finding)) {
      open_ns[key] = longest_wait_ns(report);
      if (open_ns[key] < 2 * longest_ended_ns_[key] && !announced_waits_.contains(key)) continue;
      if (announced.insert(key).second && !announced_waits_.contains(key)) text += announcement(finding, "waiting");
    }
  }
  if (std::ranges::none_of(report.findings, is_about_waiting)) {
    if (!announced_waits_.empty()) text += "gputrace: the wait has ended\n";
    for (const auto& [key, waited_ns] : open_waits_ns_)
      longest_ended_ns_[key] = std::max(longest_ended_ns_[key], waited_ns);
  }
  announced_waits_ = std::move(announced);
  open_waits_ns_ = std::move(open_ns);
  return text;
}

// A busy rank is at its latest call. A quiet one may have gone anywhere since, and finding out where is slow.
std::optional<Frame> RankTable::current_line(const Report& report, const Process& process, int& looks_left) {
  const Call* last = process.last_call();
  if (last == nullptr) return std::nullopt;
  Line& line = lines_of_quiet_[process.id()];
  const int64_t now_ns = process.provenance.read_ns;
  const bool is_quiet = lived_since(*report.job, process, last->begin_ns) >= kSecond;
  if (!is_quiet || line.found_ns < last->begin_ns) line = {};
  const auto period_ns = static_cast<int64_t>(report.job->processes.size() / kLinesInOneReading) * kSecond;
  if (is_quiet && now_ns - line.found_ns >= period_ns && looks_left-- > 0)
    line = {now_ns, present_line(process, last->thread, report.locator)};
  return line.frame ? line.frame : report.locator.location(process, last->site);
}

Rows RankTable::rows(const Report& report) {
  int looks_left = kLinesInOneReading;
  Rows rows{{"rank", "GPU", "launches/s", "last collective", "line", "state"}};
  for (const auto& process : report.job->processes) {
    if (process->is_launcher) continue;
    const int64_t read_ns = process->provenance.read_ns;
    const auto [then_ns, launches] = std::exchange(launches_at_[process->id()], {read_ns, process->launch_count});
    const bool has_rate = then_ns != 0 && read_ns > then_ns && process->launch_count >= launches;
    const double seconds = static_cast<double>(read_ns - then_ns) / kSecond;
    const auto frame = current_line(report, *process, looks_left);
    rows.push_back(
        {process->rank && !process->among_worlds ? fmt::format("{}", *process->rank) : name_of(*process),
         gpus_of(*process),
         has_rate ? fmt::format("{:.0f}", static_cast<double>(process->launch_count - launches) / seconds) : "-",
         last_collective(*process), frame ? short_location(*process, *frame) : "-", activity(report, *process)});
  }
  return rows;
}

}  // namespace gputrace
