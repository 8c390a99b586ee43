#include "tests/accuracy/plan_json.hpp"

#include "tests/accuracy/generator/script.hpp"
#include "tests/accuracy/model/evidence.hpp"

namespace accuracy {
namespace {

// In the order of their enumerations.
constexpr const char* kActions[] = {
    "join",   "split", "destroy",      "abort", "launch", "flood", "communicate", "await",  "synchronize", "capture",
    "replay", "pause", "host_barrier", "catch", "mark",   "stick", "raise",       "signal", "exit"};
constexpr const char* kOperations[] = {"all_reduce", "reduce", "reduce_scatter", "broadcast", "all_gather",
                                       "all_to_all", "gather", "scatter",        "send",      "receive"};
constexpr const char* kSabotages[] = {"hang", "slow", "system", "remote"};
constexpr const char* kEnders[] = {"nobody", "watchdog", "scheduler", "hang-timeout"};

template <class Enumeration, size_t count>
const char* name_in(const char* const (&names)[count], Enumeration value) {
  return names[static_cast<size_t>(value)];
}

Json steps_json(const Steps& steps, const Lines& lines) {
  Json list = Json::array();
  for (const Step& step : steps) {
    Json messages = Json::array();
    for (const Message& message : step.messages)
      messages.push_back(Json::array({name_in(kOperations, message.kind), message.count, message.peer}));
    list.push_back({{"action", name_in(kActions, step.action)},
                    {"label", step.label},
                    {"line", lines.at(step.label)},
                    {"group", step.group},
                    {"messages", messages},
                    {"is_async", step.is_async},
                    {"milliseconds", step.milliseconds},
                    {"number", step.number},
                    {"iteration", step.iteration}});
  }
  return list;
}

Json workers_json(const std::vector<Worker>& workers, const Lines& lines) {
  Json list = Json::array();
  for (const Worker& worker : workers) {
    list.push_back({{"process", worker.process},
                    {"device", worker.device},
                    {"steps", steps_json(worker.steps, lines)},
                    {"graph", steps_json(worker.graph, lines)}});
  }
  return list;
}

}  // namespace

Json summary_json(const Plan& plan, const History& history) {
  const Truth& truth = plan.truth;
  return {{"kind", truth.kind},
          {"features", plan.features},
          {"gpus", plan.workers.size()},
          {"ender", name_in(kEnders, plan.ender)},
          {"losses", losses_of(plan, history)},
          {"truth",
           {{"is_healthy", truth.is_healthy},
            {"rules", truth.rules},
            {"guilty", truth.guilty},
            {"also_right", truth.also_right},
            {"is_tie", truth.is_tie},
            {"has_open_wait", truth.has_open_wait},
            {"awaited", truth.awaited},
            {"recovered_from", truth.recovered_from}}}};
}

Json programs_json(const Plan& plan) {
  const Lines lines = lines_of(plan);
  Json json = {{"workers", workers_json(plan.workers, lines)},
               {"failed_attempt", workers_json(plan.failed_attempt, lines)},
               {"sabotage", Json::array()},
               {"ender", name_in(kEnders, plan.ender)},
               {"patience_ms", plan.patience_ms},
               {"host_patience_ms", plan.host_patience_ms},
               {"cut_ms", plan.cut_ms},
               {"has_watchdog", plan.has_watchdog},
               {"polls_streams", plan.polls_streams},
               {"connects_lazily", plan.connects_lazily},
               {"finishes_mismatches", plan.finishes_mismatches},
               {"notices_lost_peers", plan.notices_lost_peers},
               {"launcher_is_tolerant", plan.launcher_is_tolerant},
               {"is_under_run", plan.is_under_run},
               {"counts_restarts", plan.counts_restarts},
               {"wraps_rings", plan.losses.wraps_rings},
               {"hides_launchers", plan.losses.hides_launchers},
               {"kills_all_at_once", plan.losses.kills_all_at_once},
               {"missing_files", plan.losses.missing_files}};
  for (const ProcessPlan& process : plan.processes) {
    json["processes"].push_back({{"world", process.world},
                                 {"rank", process.rank},
                                 {"world_size", process.world_size},
                                 {"host", process.host},
                                 {"workers", process.workers}});
  }
  for (const Group& group : plan.groups) {
    json["groups"].push_back({{"name", group.name},
                              {"workers", group.workers},
                              {"has_own_stream", group.has_own_stream},
                              {"is_patient", group.is_patient},
                              {"parent", group.parent}});
  }
  for (const Sabotage& sabotage : plan.sabotage) {
    json["sabotage"].push_back({{"kind", name_in(kSabotages, sabotage.kind)},
                                {"worker", sabotage.worker},
                                {"kernel", sabotage.kernel},
                                {"nth", sabotage.nth},
                                {"group", sabotage.group},
                                {"milliseconds", sabotage.milliseconds}});
  }
  return json;
}

}  // namespace accuracy
