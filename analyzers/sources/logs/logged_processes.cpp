#include "analyzers/sources/logs/logged_processes.hpp"

#include <algorithm>
#include <csignal>

#include "analyzers/knowledge/knowledge.hpp"
#include "analyzers/knowledge/printed_names.hpp"
#include "analyzers/sources/logs/logged_members.hpp"
#include "tracer/format/text.hpp"

namespace gputrace {
namespace {

using Topic = Citation::Topic;

class Builder {
 public:
  Builder(const Logs& logs, const People& people, const Person& person, int64_t shift_ns)
      : logs_(logs), people_(people), person_(person), shift_ns_(shift_ns) {}

  LoggedProcess build() {
    process_.pid = person_.pid;
    if (!person_.host.empty()) process_.host = person_.host;
    for (const Voice* voice : person_.voices) add_setting(*voice);
    add_error();
    for (const Voice* voice : person_.voices) add_watchdog(*voice);
    add_warning();
    std::ranges::stable_sort(process_.exceptions, {}, &Exception::time_ns);
    if (!process_.exceptions.empty()) process_.state = State::kKilled;
    if (person_.end) add_end(*person_.end);
    return std::move(made_);
  }

 private:
  int64_t time_of(const Said& said) {
    const int64_t time_ns = said.time_ns() + shift_ns_;
    process_.last_seen_ns = std::max(process_.last_seen_ns, time_ns);
    return time_ns;
  }

  Exception& raise(const Said& said, std::string_view type, std::string_view message, Raised how = Raised::kUncaught) {
    return process_.exceptions.emplace_back(Exception{.how = how,
                                                      .time_ns = time_of(said),
                                                      .type = std::string(type),
                                                      .message = std::string(message),
                                                      .printed_result = result_in(message)});
  }

  void cite(const Said& said, Topic topic) { process_.provenance.citations.push_back(said.cite(topic)); }

  void add_setting(const Voice& voice) {
    Device& device = process_.devices.front();
    if (voice.device != kNoDevice) device.ordinal = std::min(voice.device, kMostDevices - 1);
    if (!voice.pci_bus_id.empty()) device.pci_bus_id = voice.pci_bus_id;
    process_.variables.insert(voice.variables.begin(), voice.variables.end());
    const Stream& stream = *voice.stream;
    if (!stream.program.empty()) process_.program = stream.program;
    const std::string& label = stream.origin.label;
    const bool names_a_host = !label.empty() && !contains(label, ".") && !contains(label, "/") && !parse_integer(label);
    if (process_.host == kUnnamedHost && names_a_host) process_.host = label;
  }

  void add_error() {
    for (const PrintedError* error : person_.fatal_error) {
      const bool is_last = error == person_.fatal_error.back();
      Exception& exception = raise(error->at, error->type, error->message, is_last ? Raised::kUncaught : error->how);
      exception.site.python = process_.stacks.add_python_stack({error->frames.rbegin(), error->frames.rend()});
      // All exceptions of a chain get the same time, so that they keep the chain's order.
      exception.time_ns = time_of(person_.fatal_error.back()->at);
      if (!is_last) continue;
      cite(error->at, Topic::kFailure);
      if (process_.program.empty() && !error->frames.empty() && error->frames.front().function == "<module>")
        process_.program = error->frames.front().file;
      if (logs_.assertion && exception.printed_result == PrintedResult{Api::kRuntime, cuda_result::kAssert})
        cite(*logs_.assertion, Topic::kFailure);
    }
  }

  void add_watchdog(const Voice& voice) {
    if (voice.stuck_at && is_current(*voice.stream, *voice.stuck_at) && !voice.timed_out_at) {
      raise(*voice.stuck_at, "stuck watchdog", "");
      cite(*voice.stuck_at, Topic::kFailure);
    }
    for (const WatchedGroup& group : voice.groups) {
      const std::optional<Said>& said = group.timed_out_at ? group.timed_out_at : group.status_at;
      if (said && is_current(*voice.stream, *said) && person_.rank >= 0) add_group(group, *said);
    }
    if (!voice.timed_out_at || !is_current(*voice.stream, *voice.timed_out_at) || has_timed_out_) return;
    has_timed_out_ = true;
    const int64_t time_ns = raise(*voice.timed_out_at, "watchdog's timeout", "").time_ns;
    cite(*voice.timed_out_at, Topic::kWait);
    if (made_.recording && !made_.recording->entries.empty()) return;
    made_.wait = {
        .kind = WaitKind::kInLibrary, .since_ns = time_ns - voice.waited_ns, .seen_ns = time_ns, .is_open = false};
  }

  void add_group(const WatchedGroup& watched, const Said& said) {
    Recording& recording = made_.recording ? *made_.recording : made_.recording.emplace();
    recording.rank = person_.rank;
    recording.is_dump = false;
    recording.written_ns = std::max(recording.written_ns, time_of(said));
    // The name is such as "3", "3(tp)" or "0 (default_pg)".
    std::string_view name = watched.name;
    Recording::Group group{.name = std::string(slice(name, 0, name.find_first_of(" ("))),
                           .backend = "nccl",
                           .own_rank = watched.member,
                           .local_id = std::ssize(recording.groups)};
    take_until(name, '(');
    group.description = take_until(name, ')');
    if (group.name.empty())
      group.name = watched.member == person_.rank && people_.has_one_unnamed_group ? "0" : "unknown";
    // Sends and receives are counted apart, and their lines name no peer.
    const bool is_of_transfer = watched.operation && is_transfer(watched.operation->kind);
    if (watched.status_at && !is_of_transfer)
      recording.statuses[group.local_id] = {watched.enqueued, watched.completed};
    if (!watched.timed_out_at) cite(said, Topic::kWait);
    if (watched.timed_out_at) {
      Recording::Entry entry{.operation = watched.operation.value_or(Operation{}),
                             .group = static_cast<uint32_t>(recording.groups.size()),
                             .is_understood = watched.operation && !is_of_transfer && group.name != "unknown",
                             .timeout_ns = watched.ran_ns};
      entry.operation.sequence = is_of_transfer || group.name == "unknown" ? 0 : watched.sequence;
      entry.operation.called_ns = time_of(said) - watched.ran_ns;
      entry.operation.site.python = process_.stacks.add_python_stack(watched.frames);
      recording.entries.push_back(entry);
    }
    recording.groups.push_back(std::move(group));
  }

  const Said* first_fatal_warning() const {
    for (const Voice* voice : person_.voices) {
      for (const Said& warning : voice->warnings) {
        const bool is_of_a_port = meanings_of("", warning.text).has(Meaning::kAdapterEvent);
        const uint64_t steps_after = warning.output_after().progress;
        const bool is_fatal = people_.has_failure ? steps_after <= 2 : steps_after == 0 && !is_of_a_port;
        if (is_fatal && is_current(*voice->stream, warning)) return &warning;
      }
    }
    return nullptr;
  }

  // A framework quotes at most NCCL's last warning, which is often the end of a cascade. So add the first one.
  void add_warning() {
    const Said* warning = first_fatal_warning();
    if (warning == nullptr) return;
    if (!person_.fatal_error.empty()) {
      const PrintedError& error = *person_.fatal_error.back();
      if (!meanings_of(error.type, error.message).has(Meaning::kAboutNccl) || contains(error.message, warning->text))
        return;
      std::string& message = process_.exceptions[person_.fatal_error.size() - 1].message;
      message = message.substr(0, message.find("\nLast error:")) + "\nLast error:\n" + warning->text;
    } else {
      const auto quotes_it = [&](const Person& other) {
        return !other.fatal_error.empty() && contains(other.fatal_error.back()->message, warning->text);
      };
      if (person_.rank < 0 && std::ranges::any_of(people_.all, quotes_it)) return;
      raise(*warning, "NCCL WARN", warning->text);
    }
    cite(*warning, Topic::kFailure);
  }

  void add_end(const WorkerEnd& end) {
    process_.ended_ns = time_of(end.at);
    process_.declared.local_rank = end.local_rank;
    process_.state = end.exit_code ? State::kExited : State::kKilled;
    process_.exit_code = end.exit_code;
    if (end.signal != 0) process_.signal = end.signal;
    // srun ends the other tasks when one has failed, and kills those that linger.
    const bool is_after_stop = logs_.stop && logs_.stop->time_ns() <= end.at.time_ns();
    const bool is_sruns = end.is_of_task && (end.signal == SIGTERM || (end.signal == SIGKILL && is_after_stop));
    const bool is_launchers =
        end.was_stopped || follows_stop(logs_, end.at) || (end.signal == SIGTERM && end.local_rank >= 0);
    if ((is_sruns || is_launchers) && !end.met_memory_killer) {
      process_.signal_from_parent = SIGTERM;
      process_.signalled_ns = process_.ended_ns;
    }
    process_.met_memory_killer = end.met_memory_killer;
    cite(end.at, Topic::kEnding);
  }

  const Logs& logs_;
  const People& people_;
  const Person& person_;
  int64_t shift_ns_;
  LoggedProcess made_{untraced_process(person_.rank)};
  Process& process_ = *made_.process;
  bool has_timed_out_ = false;
};

}  // namespace

std::unique_ptr<Process> untraced_process(int rank) {
  auto process = std::make_unique<Process>();
  process->host = kUnnamedHost;
  // A log does not show parents and children, so each process gets a pid space of its own.
  process->pid_space = reinterpret_cast<uintptr_t>(process.get());
  process->declared.rank = rank;
  process->called_gpu = true;
  process->devices.emplace_back();
  process->provenance.is_traced = process->provenance.shows_calls = false;
  return process;
}

std::vector<LoggedProcess> logged_processes(const Logs& logs, const People& people, int64_t shift_ns) {
  std::vector<LoggedProcess> made;
  std::vector<std::vector<LoggedMember>> members = logged_members(people);
  for (size_t i = 0; i < people.all.size(); ++i) {
    LoggedProcess logged = Builder(logs, people, people.all[i], shift_ns).build();
    Process& process = *logged.process;
    for (LoggedMember& member : members[i]) {
      member.member.device = process.devices.front().ordinal;
      logged.logged_members.push_back(std::move(member.member));
      if (&member == &members[i].back()) process.provenance.citations.push_back(member.last->cite(Topic::kCall));
    }
    const bool says_something = process.declared.rank >= 0 || process.pid != 0 || process.ended();
    if (says_something) made.push_back(std::move(logged));
  }
  return made;
}

}  // namespace gputrace
