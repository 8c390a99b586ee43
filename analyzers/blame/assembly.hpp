// Builds a Job from the imported processes.
#pragma once

#include "analyzers/model/job.hpp"

namespace gputrace {

// Applies the knowledge tables, joins the processes, and decides which failures mattered and how each process ended.
Job assemble_job(std::vector<std::unique_ptr<Process>> processes);

}  // namespace gputrace
