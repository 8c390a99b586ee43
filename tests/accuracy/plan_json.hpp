// A plan for the Python side, which runs real jobs and scores verdicts.
#pragma once

#include <nlohmann/json.hpp>

#include "tests/accuracy/model/history.hpp"

namespace accuracy {

using Json = nlohmann::json;

// What kind of job it is, and its truth.
Json summary_json(const Plan& plan, const History& history);
// All that it takes to run it.
Json programs_json(const Plan& plan);

}  // namespace accuracy
