#include "analyzers/sources/untraced.hpp"

#include <algorithm>
#include <csignal>

#include "analyzers/describe/words.hpp"
#include "analyzers/knowledge/knowledge.hpp"
#include "analyzers/sources/dumps/teams.hpp"
#include "analyzers/sources/logs/kernel_events.hpp"
#include "analyzers/sources/logs/logged_processes.hpp"
#include "tracer/format/text.hpp"

namespace gputrace {
namespace {

constexpr int64_t kMinute = 60 * kSecond;

std::string cited(const Said& said) {
  return fmt::format("{}:{}: {}", said.file->path, said.line, first_line(said.text, 160));
}

class Importer {
 public:
  Importer(const Logs& logs, std::vector<Recording> dumps, std::vector<std::unique_ptr<Process>>& processes)
      : logs_(logs), people_(identify_people(logs)), dumps_(std::move(dumps)), processes_(processes) {
    for (const auto& process : processes) {
      Process*& holder = by_rank_[process->is_wrapper ? -1 : process->declared.rank];
      if (holder == nullptr || !process->members.empty()) holder = process.get();
      first_ns_ = std::min(first_ns_, process->started_ns);
      last_ns_ = std::max(last_ns_, process->last_seen_ns);
    }
    by_rank_.erase(-1);
    if (!by_rank_.empty()) like_ = by_rank_.begin()->second->declared;
  }

  std::vector<Gap> run() {
    choose_dumps();
    const int64_t shift_ns = shift_of_logs();
    logged_ = logged_processes(logs_, people_, shift_ns);
    add_logged();
    for (Recording& dump : dumps_) add_dump(dump);
    const bool is_size_known = world_size_ != 0;
    if (!by_rank_.empty()) world_size_ = std::max(world_size_, by_rank_.rbegin()->first + 1);
    if (!has_traces_) add_silent_ranks();
    add_operations();
    for (const auto& process : processes_) {
      if (!process->provenance.is_traced) complete(*process, is_size_known);
    }
    add_kernel_events(logs_, shift_ns, processes_, gaps_);
    if (people_.met_memory_killer) add_memory_kill(logs_, processes_);
    if (!has_traces_) add_ending(shift_ns);
    add_gaps_of_files();
    return std::move(gaps_);
  }

 private:
  void choose_dumps() {
    std::vector<std::string> others = remove_left_overs(dumps_);
    std::erase_if(dumps_, [&](const Recording& dump) {
      const bool is_of_other_time = !dump.entries.empty() && (dump.last_call_ns() < first_ns_ - kMinute ||
                                                              dump.last_call_ns() > last_ns_ + kMinute);
      const bool has_other_size =
          like_.world_size > 0 && dump.world_size() != 0 && dump.world_size() != like_.world_size;
      if (has_traces_ && (is_of_other_time || has_other_size)) others.push_back(dump.path);
      return has_traces_ && (is_of_other_time || has_other_size);
    });
    world_size_ = std::max(like_.world_size, 0);
    for (const Recording& dump : dumps_) {
      world_size_ = std::max(world_size_, dump.world_size());
      if (!has_traces_) last_ns_ = std::max(last_ns_, dump.last_call_ns());
    }
    for (const Person& person : people_.all) {
      for (const Voice* voice : person.voices) {
        for (const auto& [address, communicator] : voice->communicators) {
          if (communicator.rank == person.rank && person.rank >= 0 && !has_traces_ && dumps_.empty())
            world_size_ = std::max(world_size_, communicator.size);
        }
      }
    }
    std::ranges::sort(others);
    if (!others.empty())
      gaps_.push_back(
          {"other-runs", {}, "these dumps are of another job, and were left out: " + join(others, ", ", 4)});
  }

  // A log gives neither its zone nor its year. Zones differ by quarters of an hour, and the log ends after the job.
  int64_t shift_of_logs() const {
    constexpr int64_t kQuarter = 15 * kMinute;
    int64_t end_ns = 0;
    for (const Stream& stream : logs_.streams) {
      const LogFile& file = *stream.file;
      if (!stream.voices.empty() || !stream.ends.empty())
        end_ns = std::max(end_ns, file.stamps.empty() ? file.written_ns : file.stamps.back().second);
    }
    if (end_ns == 0 || last_ns_ == 0) return 0;
    const int64_t behind_ns = last_ns_ - kMinute - end_ns;
    return (behind_ns / kQuarter + (behind_ns > 0 ? 1 : 0)) * kQuarter;
  }

  // A trace knows all that a log can say of its process.
  void add_logged() {
    for (LoggedProcess& logged : logged_) {
      const int rank = logged.process->declared.rank;
      if (const auto traced = by_rank_.find(rank); traced != by_rank_.end())
        traced->second->met_memory_killer |= logged.process->met_memory_killer;
      if (by_rank_.contains(rank) || (has_traces_ && (rank < 0 || rank >= like_.world_size))) continue;
      Process& process = *processes_.emplace_back(std::move(logged.process));
      from_logs_[&process] = &logged;
      if (rank >= 0) by_rank_[rank] = &process;
      if (logged.recording) recordings_[&process] = &*logged.recording;
    }
  }

  Process& process_of(int rank) {
    Process*& process = by_rank_[rank];
    if (process == nullptr) process = processes_.emplace_back(untraced_process(rank)).get();
    return *process;
  }

  void add_dump(Recording& dump) {
    Process& process = process_of(dump.rank);
    if (process.provenance.is_traced) return;
    process.provenance.has_dump = true;
    process.provenance.path = dump.path;
    process.provenance.shows_all_operations = dump.is_whole;
    if (!dump.nccl_version.empty()) process.packages["nccl"] = dump.nccl_version;
    // The dump has far more frames than the log, so the log's are the ones to copy.
    for (Exception& exception : process.exceptions)
      exception.site.python = dump.stacks.add_python_stack(process.stacks.python(exception.site.python));
    process.stacks = std::move(dump.stacks);
    recordings_[&process] = &dump;
  }

  // If only a few ranks left no evidence, those are suspects. If most did not, files are missing.
  void add_silent_ranks() {
    const auto heard = static_cast<int>(by_rank_.size());
    const bool any_waited = !recordings_.empty() || std::ranges::any_of(logged_, [](const LoggedProcess& logged) {
      return logged.wait.has_value();
    });
    const int silent = world_size_ - heard;
    for (int rank = 0; any_waited && (silent == 1 || silent <= world_size_ / 4) && rank < world_size_; ++rank) {
      if (by_rank_.contains(rank)) continue;
      process_of(rank).provenance.blind_spots.push_back(
          {"missing-ranks", "no dump or line of a log is from there", true});
    }
  }

  void add_operations() {
    std::vector<RecordedRank> ranks;
    for (const auto& [rank, process] : by_rank_) {
      const auto recording = recordings_.find(process);
      if (recording != recordings_.end()) ranks.push_back({process, recording->second});
      if (process->provenance.is_traced) ranks.push_back({process, nullptr});
    }
    if (!recordings_.empty()) add_members(ranks, world_size_);
    add_recorded_waits(ranks);
    for (const auto& [process, logged] : from_logs_) {
      if (logged->wait && process->waits.empty() && !process->provenance.has_dump) process->waits = {*logged->wait};
      for (Member& member : logged->logged_members) {
        member.id = process->members.size() + 1;
        process->collective_count = std::max(process->collective_count, member.collective_count);
        process->members.push_back(std::move(member));
      }
    }
  }

  void complete(Process& process, bool is_size_known) const {
    process.provenance.is_world_size_a_guess = !is_size_known;
    if (process.declared.rank >= 0)
      process.declared = {process.declared.rank, process.declared.local_rank, world_size_, like_.rendezvous, like_.run};
    if (logs_.nccl_version != 0) process.packages.emplace("nccl", nccl_version(logs_.nccl_version));
    const auto named =
        std::ranges::find_if(logs_.streams, [](const Stream& stream) { return !stream.program.empty(); });
    if (named != logs_.streams.end()) process.program = named->program;
  }

  void add_ending(int64_t shift_ns) {
    const bool has_succeeded = std::ranges::any_of(logs_.streams, &Stream::has_succeeded) && !people_.has_failure;
    if (has_succeeded && processes_.empty()) processes_.push_back(untraced_process(-1));
    for (const auto& process : processes_) {
      if (!has_succeeded || process->ended() || process->provenance.is_only_its_gpu) continue;
      std::tie(process->state, process->exit_code) = std::pair(State::kExited, 0);
      // The launcher vouches for the ranks that printed nothing too.
      if (std::ssize(by_rank_) < world_size_) process->declared = {};
    }
    if (!logs_.stop || has_succeeded) return;
    Process& launcher = *processes_.emplace_back(untraced_process(-1));
    std::tie(launcher.is_launcher, launcher.called_gpu) = std::pair(true, false);
    std::tie(launcher.state, launcher.signal) = std::pair(State::kKilled, SIGTERM);
    launcher.last_seen_ns = logs_.stop->time_ns() + shift_ns;
    launcher.provenance.citations = {logs_.stop->cite(Citation::Topic::kFailure)};
    if (meanings_of("", logs_.stop->text).has(Meaning::kNodeFailed))
      launcher.exceptions = {{.time_ns = launcher.last_seen_ns, .type = "Slurm", .message = logs_.stop->text}};
    else if (!people_.has_failure || contains(logs_.stop->text, "DUE"))
      gaps_.push_back({"stopped",
                       {},
                       "the job was stopped from outside, and may have been working or stuck: " + cited(*logs_.stop),
                       true});
  }

  void add_gaps_of_files() {
    std::vector<std::string> unknown, cut_off;
    for (const LogFile& file : logs_.files) {
      if (!file.is_recognised && (file.output.lines != 0 || processes_.empty())) unknown.push_back(file.path);
      if (file.is_cut_off) cut_off.push_back(file.path);
    }
    if (!cut_off.empty())
      gaps_.push_back({"unreadable", {}, "cut off or damaged, and read up to there: " + join(cut_off, ", ", 4), true});
    if (!unknown.empty()) {
      gaps_.push_back({"nothing-recognised",
                       {},
                       fmt::format("there is no traceback, and no line of PyTorch, NCCL, a launcher or the kernel that "
                                   "gputrace knows, in {}",
                                   join(unknown, ", ", 4)),
                       processes_.empty()});
    }
    if (people_.doubtful != nullptr && !people_.has_failure && !has_traces_)
      gaps_.push_back({"passed-error",
                       {},
                       "the log goes on after this error, which may have been caught: " + cited(people_.doubtful->at),
                       !std::ranges::any_of(logs_.streams, &Stream::has_succeeded)});
    if (std::ranges::any_of(logs_.streams, [](const Stream& stream) { return stream.attempt_line != 0; }) &&
        !has_traces_)
      gaps_.push_back({"other-attempts", {}, "the job was restarted, and only its last attempt was judged"});
  }

  const Logs& logs_;
  People people_;
  std::vector<Recording> dumps_;
  std::vector<std::unique_ptr<Process>>& processes_;
  bool has_traces_ = !processes_.empty();
  int64_t first_ns_ = INT64_MAX, last_ns_ = 0;
  Declared like_;  // A traced rank's.
  int world_size_ = 0;
  std::vector<LoggedProcess> logged_;
  std::map<int, Process*> by_rank_;
  std::map<Process*, LoggedProcess*> from_logs_;
  std::map<const Process*, Recording*> recordings_;
  std::vector<Gap> gaps_;
};

}  // namespace

std::vector<Gap> add_untraced(const Logs& logs, std::vector<Recording> dumps,
                              std::vector<std::unique_ptr<Process>>& processes) {
  return Importer(logs, std::move(dumps), processes).run();
}

}  // namespace gputrace
