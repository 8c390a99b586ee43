// Launchers that start their workers without the preload, and what to do about each.
#pragma once

#include <span>
#include <string>

#include "analyzers/model/job.hpp"

namespace gputrace {

// For a command that left no trace. Empty if it is none of these launchers.
std::string_view recipe_for_command(std::span<const std::string> words);
// For a job that lacks some traces, going by the processes that it has. Empty if nothing points to a launcher.
std::string_view recipe_for_job(const Job& job);

}  // namespace gputrace
