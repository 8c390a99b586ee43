// An incident is a failure that a process did not get past, with its exception, its C++ throw and its call joined.
#include <algorithm>
#include <csignal>

#include "analyzers/blame/detective.hpp"
#include "analyzers/blame/nccl_words.hpp"
#include "analyzers/blame/steps.hpp"
#include "analyzers/knowledge/installed_code.hpp"

namespace gputrace {
namespace {

constexpr size_t kMostIncidents = 8;

bool is_interruption(const Exception& exception) {
  return exception.means(Meaning::kInterrupted) || exception.means(Meaning::kExitRequest);
}

bool crashed(const Process& process) {
  const int signal = process.signal.value_or(0);
  return signal == SIGABRT || signal == SIGSEGV || signal == SIGBUS || signal == SIGILL || signal == SIGFPE ||
         signal == SIGTRAP;
}

// For a process that ended badly without an uncaught exception, finds the last error that it did not recover from.
Incident explain_bad_ending(const Process& process, const Detective& detective) {
  const auto last = [&](auto predicate) {
    const auto found = std::find_if(process.exceptions.rbegin(), process.exceptions.rend(), predicate);
    return found != process.exceptions.rend() && !detective.went_on_after(*found) ? &*found : nullptr;
  };
  const Exception* exception = last([](const Exception& one) { return one.is_python() && !is_interruption(one); });
  const Exception* thrown = last([](const Exception& one) { return one.how == Raised::kThrown; });
  if (exception != nullptr && (thrown == nullptr || thrown < exception)) return detective.from_exception(*exception);
  if (thrown != nullptr) return detective.from_throw(*thrown);
  if (const auto incident = detective.from_calls(true)) return *incident;
  if (auto incident = detective.from_unchecked_call()) {
    incident->survived = false;
    return *incident;
  }
  return {.thrown = last([](const Exception& one) { return one.how == Raised::kAbort; }),
          .time_ns = process.last_seen_ns};
}

// A notebook survives any exception, and a process can survive one in a thread other than its main thread.
void judge_survival(const Process& process, const Detective& detective, Incident& incident) {
  const Exception& outer = incident.wrapper != nullptr ? *incident.wrapper : *incident.exception;
  if (outer.how == Raised::kShown) incident.survived = true;
  if (outer.how != Raised::kUncaughtInThread) return;
  // With a thread for each GPU, the other threads go on only until they wait for this one, which is not survival.
  const bool leaves_a_communicator = std::ranges::any_of(process.members, [&](const Member& member) {
    return member.thread == outer.thread && member.closed_ns == 0 &&
           std::ranges::none_of(process.calls, [&](const Call& call) {
             return call.begin_ns > outer.time_ns && call.kind == CallKind::kLaunch &&
                    call.work_device == member.device;
           });
  });
  incident.survived = process.succeeded() || (detective.went_on_after(outer) && !leaves_a_communicator);
  // A library's background thread may die without harm to the job.
  const bool is_librarys = std::ranges::all_of(process.stacks.python(outer.site.python), is_installed, &Frame::file);
  if (is_librarys && incident.call == nullptr && (process.succeeded() || !process.ended()))
    incident.severity = Severity::kNote;
}

// Returns whether one of the uncaught exceptions was an interruption.
bool add_uncaught_exceptions(Process& process, const Detective& detective) {
  bool interrupted = false;
  for (auto exception = process.exceptions.rbegin();
       exception != process.exceptions.rend() && process.incidents.size() < kMostIncidents; ++exception) {
    if (!exception->is_python() || exception->how == Raised::kReported) continue;
    interrupted |= is_interruption(*exception);
    const bool is_known = std::ranges::any_of(process.incidents, [&](const Incident& known) {
      const Exception& other = known.wrapper != nullptr ? *known.wrapper : *known.exception;
      return other.message == exception->message && other.site.python == exception->site.python;
    });
    if (is_known || is_interruption(*exception)) continue;
    process.incidents.push_back(detective.from_exception(*exception));
    judge_survival(process, detective, process.incidents.back());
  }
  return interrupted;
}

// Adds a failed call of a process that hangs or was stopped. A live process may be about to recover from it, or may
// have handled it and be idle.
void add_failed_call(Process& process, Incident incident, bool interrupted) {
  const bool is_sticky = incident.call->failed_for_good();
  const bool is_fresh = !process.ended() && process.provenance.read_ns - incident.time_ns < kSecond / 5;
  if (!is_sticky && !incident.call->is_nccl() && (!process.ended() || interrupted))
    incident.severity = Severity::kWarning;
  if (is_sticky || !is_fresh) process.incidents.push_back(incident);
}

void find_own_incidents(Process& process) {
  const bool ended_badly = (process.exit_code.value_or(0) != 0 && !process.signal_from_parent) ||
                           (crashed(process) && process.signal_from_parent != process.signal);
  if (!ended_badly && process.exceptions.empty() && std::ranges::none_of(process.calls, &Call::failed)) return;
  const Detective detective(process);
  const bool interrupted = add_uncaught_exceptions(process, detective);
  const bool has_fatal = std::ranges::any_of(process.incidents, [](const Incident& known) { return !known.survived; });
  if (ended_badly && !interrupted && !has_fatal) {
    const Incident last = explain_bad_ending(process, detective);
    const bool is_new = std::ranges::none_of(process.incidents, [&](const Incident& known) {
      return last.exception != nullptr && known.exception == last.exception;
    });
    if (is_new) process.incidents.insert(process.incidents.begin(), last);
  }
  if (!process.incidents.empty()) return;
  const std::optional<Incident> failed = detective.from_calls(false);
  if (failed && (failed->call->failed_for_good() || !process.succeeded()))
    return add_failed_call(process, *failed, interrupted);
  if (const auto unchecked = process.succeeded() ? detective.from_unchecked_call() : std::nullopt)
    process.incidents.push_back(*unchecked);
  else if (const auto printed = detective.from_printed_error())
    process.incidents.push_back(*printed);
}

// If another process raised a worker's exception again, the incident is the worker's, and the copy is second-hand.
void adopt_relayed_failure(Process& worker, const Process& relayer, Incident& relayed) {
  const auto original = std::find_if(worker.exceptions.rbegin(), worker.exceptions.rend(), [&](const Exception& one) {
    return one.is_python() && quotes(*relayed.exception, one);
  });
  if (original != worker.exceptions.rend()) {
    const bool has_only_ending = worker.incidents.size() == 1 && worker.incidents.front().is_only_an_ending();
    if (worker.incidents.empty() || has_only_ending) worker.incidents = {Detective(worker).from_exception(*original)};
    worker.incidents.front().relayed = true;
    relayed.kind = Incident::Kind::kSecondHand;
  }
  const bool was_dismissed = worker.meanings.has(Meaning::kExitsOneWhenDismissed) && worker.exit_code == 1;
  const bool worker_failed =
      (!worker.incidents.empty() && !was_dismissed) || (worker.signal && !worker.signal_from_parent);
  if (worker_failed && relayed.call == nullptr && relayed.time_ns >= worker.last_seen_ns)
    relayed.kind = Incident::Kind::kSecondHand;
  if (!worker.incidents.empty() && worker.incidents.front().relayed && !relayer.is_launcher) {
    worker.incidents.front().relayed_by = &relayer;
    worker.incidents.front().relayed_as = relayed.exception;
  }
}

void adopt_relayed_failures(Job& job) {
  std::map<const Process*, std::vector<Process*>> children;
  std::vector<Process*> gpu_users;
  for (const auto& process : job.processes) {
    children[process->parent].push_back(process.get());
    if (process->called_gpu) gpu_users.push_back(process.get());
  }
  // The workers of a driver program, such as Ray's, need not be its children.
  constexpr int kMostDrivers = 8;
  int drivers = 0;
  for (const auto& process : job.processes) {
    for (Incident& incident : process->incidents) {
      if (incident.exception == nullptr) continue;
      const bool is_drivers =
          incident.means(Meaning::kPassedOn) && children[process.get()].empty() && ++drivers <= kMostDrivers;
      for (Process* worker : is_drivers ? gpu_users : children[process.get()]) {
        if (worker != process.get()) adopt_relayed_failure(*worker, *process, incident);
      }
    }
  }
}

bool is_nobodys_concern(const Process& process, const Incident& incident) {
  // A launcher's own exception is reported, unless the launcher raised it while ending its workers.
  if (process.is_launcher && incident.call == nullptr &&
      (incident.exception == nullptr || !process.child_events.empty()))
    return true;
  const bool is_helper = process.declared.rank >= 0 && !process.rank && !process.called_gpu;
  return is_helper && !incident.relayed;
}

}  // namespace

void find_incidents(Job& job) {
  for (const auto& process : job.processes) find_own_incidents(*process);
  adopt_relayed_failures(job);
  for (const auto& process : job.processes) {
    for (Incident& incident : process->incidents) {
      add_nccl_words(*process, incident);
      if (is_nobodys_concern(*process, incident)) incident.kind = Incident::Kind::kSecondHand;
    }
  }
}

}  // namespace gputrace
