// Jobs built as models, so that a rule is tested in microseconds, with any timing and without a process.
#pragma once

#include <algorithm>
#include <csignal>

#include "analyzers/blame/assembly.hpp"
#include "analyzers/diagnose.hpp"

namespace gputrace {

// Ranks of one host in one communicator. They start at second 100, and are all running when read at second 200.
class BuiltJob : public Locator {
 public:
  static constexpr int kLauncherPid = 99;
  static constexpr int kWatchdog = 7777;

  static int64_t at(double second) { return static_cast<int64_t>(second * kSecond); }

  explicit BuiltJob(int size) {
    for (int number = 0; number < size; ++number) {
      Process& process = add_process(100 + number, kLauncherPid);
      process.declared = {number, number, size};
      process.called_gpu = true;
      process.members.push_back({.id = 1,
                                 .identity = 1,
                                 .rank = number,
                                 .size = size,
                                 .device = number,
                                 .thread = process.pid,
                                 .began_ns = at(100),
                                 .created_ns = at(101)});
    }
    add_process(kLauncherPid, 1).program = "launch.py";
  }

  Process& rank(int number) { return *processes_[number]; }
  Process& launcher() { return *processes_.back(); }

  // The rank calls it, and does not see it finish.
  void call(int number, double second, OperationKind kind = OperationKind::kAllReduce, uint64_t count = 10,
            int peer = -1) {
    Process& process = rank(number);
    Member& member = process.members.front();
    std::vector<Operation>& earlier = is_transfer(kind) ? member.transfers[{kind, peer}] : member.collectives;
    const uint32_t digest = (earlier.empty() ? 0 : earlier.back().digest * 31) + count;
    earlier.push_back({earlier.size() + 1, count, at(second), {}, digest, peer, kind});
    ++(is_transfer(kind) ? member.transfer_count : member.collective_count);
    Batch batch{{{member.id, earlier.back()}}};
    if (!process.batches.empty()) batch.behind = {process.batches.size() - 1};
    process.batches.push_back(batch);
    process.last_seen_ns = process.progress_ns[process.pid] = at(second);
  }

  void launch(int number, double second, const std::string& kernel) {
    Process& process = rank(number);
    const uint32_t id = process.kernels.size() + 1;
    process.kernels[id] = {.name = kernel, .launches = 1};
    launched_[number].push_back({id, {}, at(second)});
  }

  // Its main thread blocks behind all that it has called and launched.
  Wait& synchronise(int number, double second) {
    Process& process = rank(number);
    Wait wait{.thread = process.pid,
              .device = number,
              .since_ns = at(second),
              .seen_ns = at(second),
              .kernels = launched_[number]};
    if (!process.batches.empty()) wait.batches = {process.batches.size() - 1};
    process.last_seen_ns = process.progress_ns[process.pid] = at(second);
    return process.waits.emplace_back(wait);
  }

  void abort(int number, double second, int thread) {
    Process& process = rank(number);
    process.exceptions.push_back({Raised::kAbort, thread, at(second)});
    process.last_seen_ns = at(second);
    process.ended_ns = at(second);
    die(number, second, SIGABRT);
  }

  void raise(int number, double second, const std::string& type, const std::string& message) {
    rank(number).exceptions.push_back({Raised::kUncaught, rank(number).pid, at(second), {}, type, message});
    exit(number, second, 1);
  }

  void exit(int number, double second, int status) {
    Process& process = rank(number);
    process.state = State::kExited;
    process.exit_code = status;
    process.ended_ns = process.last_seen_ns = at(second);
  }

  void die(int number, double second, int signal) {
    rank(number).state = State::kKilled;
    launcher().child_events.push_back({ChildEvent::Kind::kDiedOfSignal, rank(number).pid, signal, at(second)});
  }

  void launcher_stops_the_rest(double second) {
    for (int number = 0; number + 1 < std::ssize(processes_); ++number) {
      if (rank(number).ended()) continue;
      launcher().child_events.push_back({ChildEvent::Kind::kSignalled, rank(number).pid, SIGTERM, at(second)});
      die(number, second + 0.01, SIGTERM);
    }
  }

  void lose(int number) { processes_.erase(processes_.begin() + number); }

  // "missing-rank error proven: 1 over 0, 2; hung", for the first error or warning; "nothing; running" without one.
  std::string verdict() {
    constexpr const char* kEndings[] = {"running", "succeeded", "failed", "hung", "interrupted", "unknown"};
    const Job job = assemble_job(std::move(processes_));
    const Diagnosis diagnosis = diagnose(job, *this);
    std::string text = std::ranges::any_of(diagnosis.gaps, &Gap::is_decisive) ? "inconclusive" : "nothing";
    if (!diagnosis.findings.empty() && diagnosis.findings.front().severity != Severity::kNote) {
      const Finding& first = diagnosis.findings.front();
      text = fmt::format("{} {} {}: {} over {}", first.rule, first.severity == Severity::kError ? "error" : "warning",
                         first.confidence == Confidence::kProven ? "proven" : "probable",
                         listed(first.culprit_processes()), listed(first.victims));
    }
    return fmt::format("{}; {}", text, kEndings[static_cast<size_t>(diagnosis.ending)]);
  }

  std::optional<Frame> location(const Process&, Site) override { return std::nullopt; }
  std::vector<Frame> stack(const Process&, Site, bool) override { return {}; }
  std::string source_line(const Process&, const Frame&) override { return ""; }

 private:
  static std::string listed(const Processes& processes) {
    return processes.empty() ? "nobody" : ranges(ranks_of(processes));
  }

  Process& add_process(int pid, int parent_pid) {
    Process& process = *processes_.emplace_back(std::make_unique<Process>());
    process.host = "node";
    process.pid = pid;
    process.parent_pid = parent_pid;
    process.started_ns = process.last_seen_ns = at(100);
    process.state = State::kRunning;
    process.provenance = {.read_ns = at(200), .read_on_own_host = true};
    return process;
  }

  std::vector<std::unique_ptr<Process>> processes_;
  std::map<int, std::vector<Work>> launched_;
};

}  // namespace gputrace
