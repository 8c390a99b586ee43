// What traces would show of a history, as the processes that the analysis takes.
#pragma once

#include <memory>

#include "analyzers/model/process.hpp"
#include "tests/accuracy/generator/dice.hpp"
#include "tests/accuracy/model/history.hpp"

namespace accuracy {

std::vector<std::unique_ptr<gputrace::Process>> evidence_of(const Plan& plan, const History& history, Dice& dice);

// Pids are unique across hosts. Launchers give -1.
int process_with_pid(int pid);

// The ways in which the evidence is not full.
std::vector<std::string> losses_of(const Plan& plan, const History& history);

}  // namespace accuracy
