// Reads a job's traces into the model: as much of each as there is time for, and more where a verdict needs it.
#pragma once

#include "analyzers/model/process.hpp"
#include "tools/report/selection.hpp"
#include "tools/watch/sightings.hpp"

namespace gputrace {

enum class Effort {
  kGlance,  // For those who read again and again, or read many runs.
  kBySize,  // A small job is read whole, and a large one in about the same time.
  kWhole,
};

struct Reading {
  std::vector<std::unique_ptr<Process>> processes;
  std::vector<std::string> problems;  // Why each of the others could not be read.
};

// Whether its calls, polls apart, are too many to be all unfinished: a GPU's queue holds about a thousand launches.
bool outlasts_gpu_queue(const Trace& trace);

Reading read_processes(const std::vector<Source>& sources, Effort effort, SightingCache* cache);

}  // namespace gputrace
