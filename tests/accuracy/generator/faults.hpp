// What can be planted in a healthy job: a fault, or something that only looks like one.
#pragma once

#include "tests/accuracy/generator/workload.hpp"

namespace accuracy {

struct Plant {
  const char* name;
  int weight;
  // Changes the programs and writes the truth. False if the chosen worker has no place for it.
  bool (*apply)(Plan& plan, int worker, Dice& dice);
  Needs needs;
};

const Plant& choose_plant(Dice& dice);

// Gives the job an earlier attempt, in which a rank was killed.
void add_failed_attempt(Plan& plan, Dice& dice);

}  // namespace accuracy
