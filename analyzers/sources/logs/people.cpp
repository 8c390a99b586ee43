#include "analyzers/sources/logs/people.hpp"

#include <algorithm>
#include <csignal>
#include <set>
#include <utility>

#include "analyzers/knowledge/knowledge.hpp"
#include "analyzers/knowledge/printed_names.hpp"
#include "tracer/format/text.hpp"

namespace gputrace {
namespace {

constexpr uint64_t kLongestFarewell = 200;  // In lines.

Meanings meanings_of_error(const PrintedError& error) { return meanings_of(error.type, error.message); }

bool went_on_after(const Said& said) {
  return said.output_after().progress != 0 || said.output_after().lines > kLongestFarewell;
}

// Whether the traceback starts at the top level. That of a caught exception starts at its handler.
bool reached_the_top(const PrintedError& error) {
  if (error.frames.empty()) return true;
  const std::string_view function = error.frames.front().function;
  return function == "<module>" || function == "_run_module_as_main" || function.starts_with("_bootstrap");
}

bool failed_by_itself(const WorkerEnd& end) { return end.exit_code || (end.signal == SIGABRT && !end.was_stopped); }

std::vector<ErrorChain> chains_of(const Voice& voice) {
  std::vector<ErrorChain> chains;
  ErrorChain chain;
  for (const PrintedError& error : voice.errors) {
    chain.push_back(&error);
    if (error.how == Raised::kCause || error.how == Raised::kReported) continue;
    // A launcher's own exception says only that a worker has failed.
    const bool is_launchers = meanings_of_error(error).has(Meaning::kPassedOn) && error.rank < 0;
    // Exceptions raised after a sticky CUDA error or a child's death add nothing.
    const auto root = std::ranges::find_if(chain, [](const PrintedError* one) {
      return one->how == Raised::kCause &&
             (ends_all_gpu_work(one->message) || meanings_of_error(*one).has(Meaning::kChildDied));
    });
    if (root != chain.end()) chain.erase(root + 1, chain.end());
    if (is_current(*voice.stream, error.at) && !is_launchers) chains.push_back(chain);
    chain.clear();
  }
  return chains;
}

// A launcher names a worker several times, each time with a part of what it knows.
std::vector<WorkerEnd> merged_ends(const Stream& stream) {
  std::vector<WorkerEnd> merged;
  std::map<int, size_t> by_pid;
  for (const WorkerEnd& end : stream.ends) {
    if (!is_current(stream, end.at)) continue;
    const size_t index = end.pid != 0 ? by_pid.try_emplace(end.pid, merged.size()).first->second : merged.size();
    if (index == merged.size()) {
      merged.push_back(end);
      continue;
    }
    WorkerEnd& known = merged[index];
    const WorkerEnd earlier = std::exchange(known, end);
    known.was_stopped |= earlier.was_stopped;
    known.at = earlier.was_stopped && !end.exit_code && end.signal != SIGTERM ? end.at : earlier.at;
    known.local_rank = std::max(end.local_rank, earlier.local_rank);
  }
  return merged;
}

class Identifier {
 public:
  explicit Identifier(const Logs& logs) : logs_(logs) {}

  People identify() {
    survey();
    for (const Stream& stream : logs_.streams) add_ends(stream);
    for (const Stream& stream : logs_.streams) {
      for (const auto& [speaker, voice] : stream.voices) {
        if (speaker.rank >= 0 && speaker.pid != 0)
          ranks_by_pid_.emplace(speaker.pid, Holder{speaker.host, speaker.rank});
      }
    }
    for (const Stream& stream : logs_.streams) add_voices(stream);
    for (const auto& [voice, person] : nameless_) give_away_errors(*voice, *person);
    settle_nameless_ends();
    return std::move(people_);
  }

 private:
  struct Holder {
    std::string host;
    int rank;
  };

  void survey() {
    people_.met_memory_killer = logs_.memory_kill.has_value();
    std::set<uint64_t> unnamed;
    for (const Stream& stream : logs_.streams) {
      has_launcher_ |= stream.has_launcher;
      tasks_are_ranks_ &= !stream.has_launcher;
      for (const WorkerEnd& end : stream.ends) {
        people_.has_failure |= is_current(stream, end.at) && !end.was_stopped && !follows_stop(logs_, end.at);
        people_.met_memory_killer |= end.met_memory_killer;
      }
      for (const auto& [speaker, voice] : stream.voices) {
        tasks_are_ranks_ &= speaker.rank < 0 || stream.origin.task < 0 || speaker.rank == stream.origin.task;
        people_.has_failure |= voice.timed_out_at && is_current(stream, *voice.timed_out_at);
        for (const WatchedGroup& group : voice.groups) {
          if (group.name.empty() && group.timed_out_at) unnamed.insert(group.sequence);
        }
        for (const ErrorChain& chain : chains_of(voice)) people_.has_failure |= chain.back()->is_surely_fatal;
        for (const auto& [address, communicator] : voice.communicators)
          largest_size_ = std::max(largest_size_, communicator.size);
      }
    }
    people_.has_one_unnamed_group = unnamed.size() < 2;
  }

  Person& ranked(int rank) {
    Person*& person = by_rank_[rank];
    if (person == nullptr) person = &people_.all.emplace_back(Person{rank});
    return *person;
  }

  Person& unranked(std::string_view host, int pid) {
    Person*& person = by_pid_[{std::string(host), pid}];
    if (person == nullptr) person = &people_.all.emplace_back(Person{-1, pid, std::string(host)});
    return *person;
  }

  // The rank of the stream's first worker, if that is clear.
  static std::optional<int> first_rank_of(const Stream& stream) {
    constexpr int kUsualNode = 8;
    std::set<int> firsts;
    int highest = 0;
    for (const WorkerEnd& end : stream.ends) {
      if (end.rank >= 0 && end.local_rank >= 0) firsts.insert(end.rank - end.local_rank);
    }
    for (const auto& [speaker, voice] : stream.voices) {
      const int local_rank = std::max(speaker.local_rank, stream.file->local_rank);
      if (speaker.rank >= 0 && local_rank >= 0) firsts.insert(speaker.rank - local_rank);
      highest = std::max(highest, speaker.rank);
    }
    if (firsts.empty() && highest < kUsualNode && stream.origin.task <= 0) return 0;
    return firsts.size() == 1 && *firsts.begin() >= 0 ? std::optional(*firsts.begin()) : std::nullopt;
  }

  void add_ends(const Stream& stream) {
    const std::optional<int> first_rank = first_rank_of(stream);
    for (WorkerEnd& end : merged_ends(stream)) {
      if (end.rank < 0 && end.local_rank >= 0 && first_rank) end.rank = *first_rank + end.local_rank;
      if (end.is_of_task ? !tasks_are_ranks_ : end.rank < 0 && end.was_stopped) continue;
      Person& person = end.rank >= 0 ? ranked(end.rank) : unranked(end.host, end.pid);
      if (end.rank >= 0 && end.pid != 0) ranks_by_pid_.emplace(end.pid, Holder{end.host, end.rank});
      person.pid = std::max(person.pid, end.pid);
      if (!end.host.empty()) person.host = end.host;
      if (!person.end || end.met_memory_killer) person.end = std::move(end);
      workers_[&stream].push_back(&person);
    }
  }

  int rank_by_pid(const Voice& voice) const {
    const auto [first, last] = ranks_by_pid_.equal_range(voice.speaker.pid);
    for (auto holder = first; holder != last; ++holder) {
      const bool is_only_one = std::next(first) == last;
      if (is_only_one ? holder->second.host.empty() || holder->second.host == "localhost" ||
                            voice.speaker.host.empty() || are_one_host(holder->second.host, voice.speaker.host)
                      : are_one_host(holder->second.host, voice.speaker.host))
        return holder->second.rank;
    }
    // One process may drive several GPUs, and a job's largest communicators may be only groups within it.
    const auto is_largest = [&](const auto& entry) { return entry.second.size == largest_size_; };
    const auto world = std::ranges::find_if(voice.communicators, is_largest);
    const bool is_clear = std::ranges::all_of(voice.communicators, [&](const auto& entry) {
      return !is_largest(entry) || entry.second.rank == world->second.rank;
    });
    if (world == voice.communicators.end() || !is_clear || world->second.rank >= largest_size_) return -1;
    const auto taken = by_rank_.find(world->second.rank);
    const bool is_anothers =
        taken != by_rank_.end() && taken->second->pid != 0 && taken->second->pid != voice.speaker.pid;
    return is_anothers ? -1 : std::max(world->second.rank, -1);
  }

  void add_voices(const Stream& stream) {
    const std::optional<int> first_rank = first_rank_of(stream);
    std::set<int> heard;
    for (const auto& [speaker, voice] : stream.voices) {
      if (speaker.rank >= 0) heard.insert(speaker.rank);
    }
    int own_rank = stream.file->rank;
    if (stream.origin.task >= 0 && tasks_are_ranks_) own_rank = stream.origin.task;
    if (stream.file->local_rank >= 0 && first_rank) own_rank = *first_rank + stream.file->local_rank;
    if (heard.size() > 1 || stream.has_launcher) own_rank = -1;
    if (heard.size() == 1 && own_rank >= 0) own_rank = *heard.begin();

    for (const auto& [speaker, voice] : stream.voices) {
      int rank = speaker.rank;
      if (rank < 0 && speaker.local_rank >= 0 && first_rank) rank = *first_rank + speaker.local_rank;
      if (rank < 0 && speaker.pid != 0) rank = rank_by_pid(voice);
      if (rank < 0) rank = own_rank;
      const bool is_nameless = rank < 0 && speaker.pid == 0;
      Person& person = rank >= 0      ? ranked(rank)
                       : !is_nameless ? unranked(speaker.host, speaker.pid)
                                      : people_.all.emplace_back();
      person.voices.push_back(&voice);
      if (person.pid == 0) person.pid = speaker.pid;
      if (person.host.empty()) person.host = speaker.host;
      if (voice.crash && !person.end && !(is_nameless && !workers_[&stream].empty())) person.end = voice.crash;
      if (is_nameless) nameless_.emplace_back(&voice, &person);
      for (ErrorChain& chain : chains_of(voice)) {
        const int owner = chain.back()->rank;
        if (owner >= 0 || !is_nameless) judge(std::move(chain), owner >= 0 ? ranked(owner) : person);
      }
    }
  }

  bool is_fatal(const PrintedError& error, bool ended_badly) {
    // Other ranks may get a line or two in before they notice.
    constexpr uint64_t kLastSteps = 8;
    const LogFile::Output after = error.at.output_after();
    if (follows_stop(logs_, error.at)) return false;
    if (error.is_surely_fatal || error.at.file->is_error_file ||
        (!error.frames.empty() && ends_all_gpu_work(error.message)))
      return true;
    if (ended_badly && after.progress <= kLastSteps && (reached_the_top(error) || after.progress == 0)) return true;
    const bool may_be_fatal = error.how != Raised::kUncaughtInThread ? reached_the_top(error) || after.lines == 0
                                                                     : people_.has_failure || after.lines == 0;
    // If the program has already printed a caught error from its top level, this may be another.
    const bool has_habit = people_.doubtful != nullptr && people_.doubtful->at.file == error.at.file &&
                           !people_.doubtful->frames.empty() && reached_the_top(*people_.doubtful);
    // If there is a launcher, it would have reported a fatal error.
    const bool is_unconfirmed = !people_.has_failure && (has_habit || has_launcher_);
    if (may_be_fatal && !went_on_after(error.at) && !is_unconfirmed) return true;
    people_.doubtful = &error;
    return false;
  }

  // What a process raises while it goes down follows from its first failure.
  void judge(ErrorChain chain, Person& person) {
    const PrintedError& error = *chain.back();
    if (!is_fatal(error, person.end && failed_by_itself(*person.end))) return;
    const PrintedError* known = person.fatal_error.empty() ? nullptr : person.fatal_error.back();
    const bool is_after_restart =
        known != nullptr && known->at.file == error.at.file && error.at.before.progress > known->at.before.progress + 1;
    const bool has_more_frames = known != nullptr && known->frames.empty() && !error.frames.empty() &&
                                 !meanings_of_error(error).has(Meaning::kBetweenRanks);
    if (known == nullptr || is_after_restart || has_more_frames) person.fatal_error = std::move(chain);
  }

  // Until a rank joins its process group, its tracebacks have no rank prefix. Assign them to the workers that the
  // launcher reports as failed.
  void give_away_errors(const Voice& voice, Person& nameless) {
    std::vector<Person*> claimants = workers_[voice.stream];
    const bool any_failed =
        std::ranges::any_of(claimants, [](const Person* one) { return failed_by_itself(*one->end); });
    std::erase_if(claimants,
                  [](const Person* one) { return !failed_by_itself(*one->end) || !one->fatal_error.empty(); });
    std::vector<ErrorChain> chains = chains_of(voice);
    std::erase_if(chains, [&](const ErrorChain& chain) {
      const PrintedError& error = *chain.back();
      const bool is_repeated = std::ranges::any_of(workers_[voice.stream], [&](const Person* one) {
        return !one->fatal_error.empty() && one->fatal_error.back()->type == error.type;
      });
      const bool is_launchers = voice.stream->has_launcher && meanings_of_error(error).has(Meaning::kInterrupted);
      return error.rank >= 0 || is_repeated || is_launchers || (any_failed && claimants.empty()) ||
             !is_fatal(error, any_failed);
    });
    const auto is_victims = [](const ErrorChain& chain) {
      return meanings_of_error(*chain.back()).has(Meaning::kBetweenRanks);
    };
    if (!std::ranges::all_of(chains, is_victims)) std::erase_if(chains, is_victims);
    if (chains.empty()) return;
    const bool are_alike = std::ranges::all_of(
        chains, [&](const ErrorChain& chain) { return chain.back()->type == chains.front().back()->type; });
    if (chains.size() != claimants.size() || !are_alike) {
      nameless.fatal_error = chains.front();
      return;
    }
    for (size_t i = 0; i < chains.size(); ++i) claimants[i]->fatal_error = chains[i];
  }

  // An exit status without a rank is dropped if some error already explains it. A launcher's own error shows at least
  // that something failed.
  void settle_nameless_ends() {
    const bool has_error = std::ranges::any_of(people_.all, [](const Person& one) { return !one.fatal_error.empty(); });
    bool has_end = false;
    for (Person& person : people_.all) {
      if (has_error && person.rank < 0 && person.fatal_error.empty() && person.end && failed_by_itself(*person.end))
        person.end.reset();
      has_end |= person.end.has_value();
    }
    for (const auto& [voice, person] : nameless_) {
      const PrintedError* last = voice->errors.empty() ? nullptr : &voice->errors.back();
      if (!has_error && !has_end && last != nullptr && is_current(*voice->stream, last->at) &&
          meanings_of_error(*last).has(Meaning::kPassedOn))
        person->end = WorkerEnd{.at = last->at, .exit_code = 1};
    }
  }

  const Logs& logs_;
  People people_;
  bool tasks_are_ranks_ = true;
  bool has_launcher_ = false;
  int largest_size_ = 0;
  std::map<int, Person*> by_rank_;
  std::map<std::pair<std::string, int>, Person*> by_pid_;
  std::multimap<int, Holder> ranks_by_pid_;
  std::map<const Stream*, std::vector<Person*>> workers_;
  std::vector<std::pair<const Voice*, Person*>> nameless_;
};

}  // namespace

People identify_people(const Logs& logs) { return Identifier(logs).identify(); }

bool follows_stop(const Logs& logs, const Said& said) {
  // A job that is requeued may write on in the same file.
  constexpr int64_t kGrace = 300 * kSecond;
  const std::optional<Said>& stop = logs.stop;
  return stop && contains(stop->text, "DUE") && stop->file == said.file && stop->line < said.line &&
         said.time_ns() < stop->time_ns() + kGrace;
}

bool are_one_host(std::string_view one, std::string_view other) {
  if (one.size() > other.size()) std::swap(one, other);
  return other.starts_with(one) && (one.size() == other.size() || other[one.size()] == '.');
}

}  // namespace gputrace
