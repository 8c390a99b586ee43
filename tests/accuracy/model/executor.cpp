// Time moves in rounds of a millisecond, in which everything takes its turn, and jumps over rounds in which nothing
// can.
#include "tests/accuracy/model/executor.hpp"

#include <csignal>
#include <limits>

#include "tests/accuracy/model/gpus.hpp"

namespace accuracy {
namespace {

constexpr Time kNever = std::numeric_limits<Time>::max();
constexpr Time kCallTime = 40'000;
constexpr Time kPollPeriod = 100 * kMillisecond;       // Of PyTorch's watchdog, and of torchrun.
constexpr Time kSocketDelay = 300 * kMillisecond;      // Until a broken connection is noticed.
constexpr Time kFarAway = 100'000'000 * kMillisecond;  // An event this far off comes after any report.

class Executor {
 public:
  explicit Executor(const Plan& plan)
      : plan_(plan),
        gpus_(plan, history_),
        threads_(plan.workers.size()),
        exits_(plan.processes.size()),
        gatherings_(plan.groups.size()) {
    history_.workers.resize(plan.workers.size());
    history_.processes.resize(plan.processes.size());
    for (int process = 0; process < process_count(); ++process) start_process(process);
  }

  History run() {
    while (round() && !is_cut()) now_ = next_;
    const Time standstill_end = std::max(now_ + kMillisecond, last_progress_ + plan_.patience_ms * kMillisecond);
    now_ = is_cut() ? cut_time_ : standstill_end;
    if (plan_.ender == Ender::kScheduler || plan_.ender == Ender::kHangTimeout) {
      stop_job();
      now_ += 10 * kPollPeriod;
    }
    history_.read = now_;
    return std::move(history_);
  }

 private:
  struct Thread {
    size_t next_step = 0;
    Time clock = 0;
    bool is_in_step = false;
    bool has_failed = false;
  };
  struct Exit {
    Time time = 0;
    int code = 0;
  };
  // How far a group's members have come in the calls that wait for all of them.
  struct Gathering {
    std::set<int> joined;
    std::map<int, int> splits;  // By worker, as is the next.
    std::map<int, int> host_barriers;
  };

  int process_count() const { return static_cast<int>(plan_.processes.size()); }
  int process_of(int worker) const { return plan_.workers[worker].process; }
  bool is_alive(int process) const { return history_.processes[process].ended == 0; }
  bool is_cut() const { return cut_time_ != 0 && next_ > cut_time_; }

  // True if that time has come. Otherwise there will be a round then.
  bool has_come(Time time) {
    if (time > now_ && time < now_ + kFarAway) next_ = std::min(next_, time);
    return time <= now_;
  }

  void note_change() { next_ = std::min(next_, now_ + kMillisecond); }
  void note_progress() {
    last_progress_ = now_;
    note_change();
  }

  // Each process polls at its own moments.
  Time next_poll(int process) const {
    const Time since_start = std::max<Time>(now_ - history_.processes[process].started, 0);
    return now_ + (kPollPeriod - since_start % kPollPeriod) % kPollPeriod;
  }

  void start_process(int process) {
    const ProcessPlan& planned = plan_.processes[process];
    history_.processes[process].started = kStartTime + (1000 + process * 37 % 400) * kMillisecond;
    for (const int worker : planned.workers)
      threads_[worker].clock = history_.processes[process].started + 3000 * kMillisecond;
    std::vector<LauncherHistory>& launchers = history_.launchers;
    if (launchers.empty() || launchers.back().world != planned.world || launchers.back().host != planned.host)
      launchers.push_back({planned.world, planned.host});
    launchers.back().processes.push_back(process);
  }

  // False if nothing more can happen.
  bool round() {
    next_ = kNever;
    for (int process = 0; process < process_count(); ++process) {
      for (const int worker : plan_.processes[process].workers) {
        run_host(worker);
        if (!is_alive(process)) break;
        if (gpus_.advance(worker, now_)) note_progress();
        if (const Time ends = gpus_.next_end(worker)) has_come(ends);
        if (plan_.has_watchdog) run_watchdog(worker);
      }
      const Exit& exit = exits_[process];
      if (is_alive(process) && exit.time != 0 && has_come(exit.time)) end(process).exit_code = exit.code;
    }
    for (LauncherHistory& launcher : history_.launchers) run_launcher(launcher);
    return next_ != kNever;
  }

  ProcessHistory& end(int process) {
    history_.processes[process].ended = now_ + kMillisecond;
    note_change();
    return history_.processes[process];
  }

  void exit_later(int process, int code, Time delay) {
    // Python takes a moment to shut down.
    if (exits_[process].time == 0) exits_[process] = {now_ + delay + 20 * kMillisecond, code};
  }

  void note(Mishap::Kind kind, int worker, const Step& step) {
    const Time time = std::clamp(threads_[worker].clock, now_, now_ + kMillisecond - 1);
    history_.processes[process_of(worker)].mishaps.push_back({kind, worker, &step, time});
  }

  void fail(Mishap::Kind kind, int worker, const Step& step, Time exit_delay) {
    note(kind, worker, step);
    threads_[worker].has_failed = true;
    exit_later(process_of(worker), 1, exit_delay);
  }

  // The hosts.

  bool has_finished(int worker) const { return threads_[worker].next_step == plan_.workers[worker].steps.size(); }

  void run_host(int worker) {
    Thread& thread = threads_[worker];
    const int process = process_of(worker);
    while (is_alive(process) && !thread.has_failed && !has_finished(worker)) {
      if (thread.clock >= now_ + kMillisecond - kCallTime) {
        has_come(std::max(thread.clock, now_ + kMillisecond));
        return;
      }
      thread.clock = std::max(thread.clock, now_);
      std::vector<Visit>& visits = history_.workers[worker].visits;
      if (!thread.is_in_step) {
        visits.push_back({&plan_.workers[worker].steps[thread.next_step], thread.clock});
        thread.is_in_step = true;
        begin_step(worker, visits.back());
        note_progress();
      }
      if (!is_alive(process) || thread.has_failed || !try_to_end_step(worker, visits.back())) return;
      thread.clock += kCallTime;
      visits.back().ended = thread.clock - kCallTime / 2;
      thread.is_in_step = false;
      ++thread.next_step;
      note_progress();
      if (std::ranges::all_of(plan_.processes[process].workers, [&](int sibling) { return has_finished(sibling); }))
        exit_later(process, 0, 0);
    }
  }

  void begin_step(int worker, Visit& visit) {
    const Step& step = *visit.step;
    WorkerHistory& own = history_.workers[worker];
    switch (step.action) {
      case Action::kJoin:
        visit.is_in_store = true;
        break;
      case Action::kSplit:
        own.memberships[step.group] = {&step, visit.began};
        ++gatherings_[plan_.groups[step.group].parent].splits[worker];
        break;
      case Action::kDestroy:
        own.memberships[step.group].closed = visit.began;
        for (size_t task = 0; task < own.tasks.size(); ++task) {
          if (own.tasks[task].step->group == step.group) visit.awaited = {static_cast<int>(task)};
        }
        break;
      case Action::kAbort:
        abort_group(worker, visit);
        break;
      case Action::kLaunch:
        visit.task = gpus_.add_task(worker, step, nullptr, visit.began);
        gpus_.enqueue(worker, visit.task, visit.began);
        break;
      case Action::kCommunicate:
        visit.task = gpus_.add_task(worker, step, nullptr, visit.began);
        break;
      case Action::kAwait:
        gpus_.await(worker, step.group);
        break;
      case Action::kSynchronize:
        visit.awaited = gpus_.compute_tail(worker);
        break;
      case Action::kReplay:
        replay(worker, visit);
        break;
      case Action::kHostBarrier:
        ++gatherings_[step.group].host_barriers[worker];
        break;
      case Action::kCatch:
        note(Mishap::Kind::kCaught, worker, step);
        break;
      case Action::kMark:
        if (plan_.cut_ms > 0) cut_time_ = now_ + (plan_.cut_ms + 1) * kMillisecond;
        break;
      case Action::kRaise:
        fail(Mishap::Kind::kRaised, worker, step, step.milliseconds * kMillisecond);
        break;
      case Action::kSignal:
        if (step.number == SIGABRT) note(Mishap::Kind::kAbort, worker, step);
        end(process_of(worker)).signal = step.number;
        break;
      case Action::kExit:
        exit_later(process_of(worker), 0, 0);
        break;
      default:
        break;
    }
  }

  void replay(int worker, Visit& visit) {
    visit.task = static_cast<int>(history_.workers[worker].tasks.size());
    for (const Step& node : plan_.workers[worker].graph) {
      if (node.action != Action::kAwait)
        gpus_.enqueue(worker, gpus_.add_task(worker, node, visit.step, visit.began), visit.began);
    }
  }

  void abort_group(int worker, const Visit& visit) {
    WorkerHistory& own = history_.workers[worker];
    Membership& membership = own.memberships[visit.step->group];
    if (membership.error != 0) membership.error_seen = visit.began;
    membership.closed = visit.began;
    membership.was_aborted = true;
    std::erase_if(own.watched, [&](int task) { return own.tasks[task].step->group == visit.step->group; });
  }

  bool try_to_end_step(int worker, Visit& visit) {
    const Step& step = *visit.step;
    switch (step.action) {
      case Action::kJoin:
        return try_to_join(worker, visit);
      case Action::kSplit: {
        const int parent = plan_.groups[step.group].parent;
        if (!all_have_caught_up(worker, parent, gatherings_[parent].splits)) return false;
        history_.workers[worker].memberships[step.group].created = threads_[worker].clock;
        return true;
      }
      case Action::kCommunicate:
        if (!gpus_.connect(worker, step)) return false;
        gpus_.enqueue(worker, visit.task, threads_[worker].clock);
        if (plan_.has_watchdog) history_.workers[worker].watched.push_back(visit.task);
        return true;
      case Action::kDestroy:
        return are_done(worker, visit.awaited);
      case Action::kSynchronize:
        if (!are_done(worker, visit.awaited)) return false;
        for (const int task : visit.awaited) see_done(worker, task);
        return true;
      case Action::kPause:
        return has_come(visit.began + step.milliseconds * kMillisecond);
      case Action::kHostBarrier:
        return try_host_barrier(worker, visit);
      case Action::kStick:
      case Action::kExit:
        return false;
      default:
        return true;
    }
  }

  bool all_have_caught_up(int worker, int group, std::map<int, int>& counts) const {
    return std::ranges::all_of(plan_.groups[group].workers,
                               [&](int member) { return counts[member] >= counts[worker]; });
  }

  // The group's first rank makes the id, and the others wait for it in the store.
  bool try_to_join(int worker, Visit& visit) {
    const Group& group = plan_.groups[visit.step->group];
    std::set<int>& joined = gatherings_[visit.step->group].joined;
    if (visit.is_in_store) {
      if (worker != group.workers[0] && !joined.contains(group.workers[0])) {
        time_out_on_host(worker, visit);
        return false;
      }
      visit.is_in_store = false;
      joined.insert(worker);
      history_.workers[worker].memberships[visit.step->group] = {visit.step, threads_[worker].clock};
      note_progress();
    }
    if (joined.size() < group.workers.size()) return false;
    history_.workers[worker].memberships[visit.step->group].created = threads_[worker].clock;
    return true;
  }

  bool try_host_barrier(int worker, const Visit& visit) {
    const int group = visit.step->group;
    if (all_have_caught_up(worker, group, gatherings_[group].host_barriers)) return true;
    const auto has_gone = [&](int member) { return is_known_dead(process_of(member)); };
    if (std::ranges::any_of(plan_.groups[group].workers, has_gone)) {
      fail(Mishap::Kind::kHostLostPeer, worker, *visit.step, 0);
    } else {
      time_out_on_host(worker, visit);
    }
    return false;
  }

  void time_out_on_host(int worker, const Visit& visit) {
    if (plan_.host_patience_ms > 0 && has_come(visit.began + plan_.host_patience_ms * kMillisecond))
      fail(Mishap::Kind::kHostTimeout, worker, *visit.step, 0);
  }

  bool is_known_dead(int process) {
    return !is_alive(process) && has_come(history_.processes[process].ended + kSocketDelay);
  }

  bool are_done(int worker, const std::vector<int>& tasks) const {
    return std::ranges::all_of(tasks, [&](int task) { return history_.workers[worker].tasks[task].is_done; });
  }

  // To see a task done is to know that all before it are.
  void see_done(int worker, int id) {
    Task& task = history_.workers[worker].tasks[id];
    if (task.was_seen_done) return;
    task.was_seen_done = true;
    for (const int earlier : task.after) see_done(worker, earlier);
  }

  // The watchdogs.

  // Only connections between hosts are sockets, which a death breaks.
  bool has_lost_peer(int worker, const Task& task) {
    if (!plan_.notices_lost_peers || task.started == 0 || task.ends != 0) return false;
    const Group& group = plan_.groups[task.step->group];
    const auto is_lost = [&](int rank) {
      const int process = process_of(group.workers[rank]);
      return plan_.processes[process].host != plan_.processes[process_of(worker)].host && is_known_dead(process);
    };
    if (task.step->is_collective()) {
      const int own_rank = group.rank_of(worker);
      return is_lost((own_rank + 1) % group.size()) || is_lost((own_rank + group.size() - 1) % group.size());
    }
    return std::ranges::any_of(task.step->messages, is_lost, &Message::peer);
  }

  void run_watchdog(int worker) {
    WorkerHistory& own = history_.workers[worker];
    const Time poll = next_poll(process_of(worker));
    // While the job moves, there is no need to look between two polls.
    if (last_progress_ == now_ && poll >= now_ + kMillisecond) return;
    const auto polls_now = [&] { return poll < now_ + kMillisecond || has_come(poll); };
    std::erase_if(own.watched, [&](int id) {
      if (!own.tasks[id].is_done || !polls_now()) return false;
      see_done(worker, id);
      return true;
    });
    for (const int id : own.watched) {
      const Task& task = own.tasks[id];
      if (task.is_done || plan_.groups[task.step->group].is_patient) continue;
      Membership& membership = own.memberships[task.step->group];
      if (membership.error == 0 && has_lost_peer(worker, task)) membership.error = kRemoteError;
      const bool is_late =
          plan_.ender == Ender::kWatchdog && has_come(task.enqueued + plan_.patience_ms * kMillisecond);
      if ((membership.error == 0 && !is_late) || !polls_now()) continue;
      if (membership.error != 0) membership.error_seen = now_;
      note(membership.error != 0 ? Mishap::Kind::kWatchdogError : Mishap::Kind::kWatchdogTimeout, worker, *task.step);
      end(process_of(worker)).signal = SIGABRT;
      return;
    }
  }

  // The launchers, and who stops them.

  void terminate_children(const LauncherHistory& launcher) {
    for (const int process : launcher.processes) {
      if (!is_alive(process)) continue;
      ProcessHistory& child = end(process);
      child.signalled = child.ended;
      child.ended += kMillisecond;
      child.reaped = child.ended + 30 * kMillisecond;
      child.signal = SIGTERM;
    }
  }

  void run_launcher(LauncherHistory& launcher) {
    if (launcher.ended != 0) return;
    bool has_children = false;
    for (const int process : launcher.processes) {
      ProcessHistory& child = history_.processes[process];
      if (child.ended != 0 && child.reaped == 0 && has_come((child.ended / kPollPeriod + 1) * kPollPeriod)) {
        child.reaped = now_;
        launcher.saw_failure = launcher.saw_failure || child.exit_code != 0;
      }
      has_children = has_children || child.reaped == 0;
    }
    if (launcher.saw_failure && !plan_.launcher_is_tolerant) {
      terminate_children(launcher);
      has_children = false;
    }
    if (has_children) return;
    launcher.ended = now_ + kPollPeriod;
    for (const int process : launcher.processes) {
      if (history_.processes[process].reaped == 0) history_.processes[process].reaped = now_ + kMillisecond;
    }
  }

  bool waits_for_nccl(int process) const {
    return is_alive(process) && std::ranges::any_of(plan_.processes[process].workers, [&](int worker) {
             const WorkerHistory& own = history_.workers[worker];
             if (own.visits.empty() || own.visits.back().ended != 0 || own.visits.back().is_in_store) return false;
             const Action action = own.visits.back().step->action;
             if (action == Action::kJoin || action == Action::kSplit || action == Action::kCommunicate) return true;
             const auto is_pending = [](const Task& task) { return task.communicates() && !task.is_done; };
             return action == Action::kSynchronize && std::ranges::any_of(own.tasks, is_pending);
           });
  }

  void stop_job() {
    for (LauncherHistory& launcher : history_.launchers) {
      if (launcher.ended != 0) continue;
      const bool is_waiting =
          std::ranges::any_of(launcher.processes, [&](int process) { return waits_for_nccl(process); });
      if (plan_.ender == Ender::kHangTimeout && !is_waiting) continue;
      launcher.stopped = now_;
      launcher.ended = now_ + kPollPeriod;
      if (!plan_.losses.kills_all_at_once) terminate_children(launcher);
      for (const int process : launcher.processes) {
        ProcessHistory& child = history_.processes[process];
        if (is_alive(process)) end(process).signal = SIGKILL;
        if (child.reaped == 0 && !plan_.losses.kills_all_at_once) child.reaped = now_ + kMillisecond;
      }
    }
  }

  const Plan& plan_;
  History history_;
  Gpus gpus_;
  std::vector<Thread> threads_;
  std::vector<Exit> exits_;
  std::vector<Gathering> gatherings_;
  Time now_ = kStartTime;
  Time next_ = kNever;
  Time last_progress_ = 0;
  Time cut_time_ = 0;
};

}  // namespace

History execute(const Plan& plan) { return Executor(plan).run(); }

}  // namespace accuracy
