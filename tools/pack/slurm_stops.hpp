// When Slurm ends a job, nothing in the job lives to record it. Only a line in the job's output tells.
#pragma once

#include "tracer/reader/catalogue.hpp"

namespace gputrace {

class SlurmStops {
 public:
  // A file that cannot be read tells of no stop.
  SlurmStops(const std::string& output_file, const std::vector<Source>& sources);

  // If the process ended unseen and Slurm stopped its step, records that it lived until then.
  void add_to(Trace& trace) const;

 private:
  std::map<std::string, int64_t, std::less<>> stopped_ns_;  // By "JOB" for a batch script, or "JOB.STEP".
  std::vector<wire::Identity> traced_;
};

}  // namespace gputrace
