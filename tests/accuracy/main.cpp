// accuracy_jobs model|real FIRST_SEED COUNT [--programs]: prints one line of JSON for each generated job.
// A model job comes with the analysis's verdict. A real one comes with its programs, for real_jobs.py to run.
#include <charconv>
#include <iostream>

#include "tests/accuracy/generator/generator.hpp"
#include "tests/accuracy/model/executor.hpp"
#include "tests/accuracy/verdict.hpp"

namespace accuracy {
namespace {

std::optional<uint64_t> number_in(std::string_view text) {
  uint64_t number = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), number);
  return error == std::errc() && end == text.end() ? std::optional(number) : std::nullopt;
}

// An error that every rank is about to raise can be blamed only on those that lived to raise it.
void acquit_the_forestalled(Plan& plan, const History& history) {
  if (plan.truth.guilty.size() < 2) return;
  std::erase_if(plan.truth.guilty, [&](int process) {
    return std::ranges::count(history.processes[process].mishaps, Mishap::Kind::kRaised, &Mishap::kind) == 0;
  });
}

// Where each worker had come to, and what had become of its process.
Json outcome_json(const Plan& plan, const History& history) {
  Json workers = Json::array();
  for (size_t worker = 0; worker < plan.workers.size(); ++worker) {
    const ProcessHistory& process = history.processes[plan.workers[worker].process];
    std::string fate = "alive";
    if (process.exit_code) fate = "exit " + std::to_string(*process.exit_code);
    if (process.signal) fate = "signal " + std::to_string(*process.signal);
    if (process.ended != 0) fate += " at " + std::to_string((process.ended - kStartTime) / kMillisecond) + " ms";
    workers.push_back({{"steps_begun", history.workers[worker].visits.size()}, {"fate", fate}});
  }
  return workers;
}

Json job_json(uint64_t seed, Medium medium, bool with_programs) {
  Plan plan = generate(seed, medium);
  const History history = execute(plan);
  if (medium == Medium::kModel) acquit_the_forestalled(plan, history);
  Json json = summary_json(plan, history);
  json["seed"] = seed;
  if (medium == Medium::kModel) json["verdict"] = verdict_json(plan, history, seed);
  if (medium == Medium::kReal || with_programs) {
    json["plan"] = programs_json(plan);
    json["outcome"] = outcome_json(plan, history);
  }
  return json;
}

int run(const std::vector<std::string_view>& arguments) {
  const bool with_programs = arguments.size() == 4 && arguments[3] == "--programs";
  const bool has_form = (arguments.size() == 3 || with_programs) && (arguments[0] == "model" || arguments[0] == "real");
  const auto first = has_form ? number_in(arguments[1]) : std::nullopt;
  const auto count = has_form ? number_in(arguments[2]) : std::nullopt;
  if (!first || !count) {
    std::cerr << "usage: accuracy_jobs model|real FIRST_SEED COUNT [--programs]\n";
    return 2;
  }
  const Medium medium = arguments[0] == "model" ? Medium::kModel : Medium::kReal;
  for (uint64_t seed = *first; seed < *first + *count; ++seed) {
    // Flushed, so that the last line tells which seed a crash follows.
    std::cout << job_json(seed, medium, with_programs).dump() << '\n' << std::flush;
  }
  return 0;
}

}  // namespace
}  // namespace accuracy

int main(int count, char** arguments) {
  try {
    return accuracy::run({arguments + 1, arguments + count});
  } catch (const std::exception& error) {
    std::cerr << "accuracy_jobs: " << error.what() << '\n';
    return 1;
  }
}
