#include "tests/accuracy/generator/script.hpp"

namespace accuracy {

Lines lines_of(const Plan& plan) {
  constexpr int kFirstLine = 10;
  Lines lines;
  for (const std::vector<Worker>* workers : {&plan.workers, &plan.failed_attempt}) {
    for (const Worker& worker : *workers) {
      for (const Steps* steps : {&worker.steps, &worker.graph}) {
        for (const Step& step : *steps) lines.try_emplace(step.label, kFirstLine + static_cast<int>(lines.size()));
      }
    }
  }
  return lines;
}

}  // namespace accuracy
