// What `gputrace run` says once its job has ended, and which of a job's many wrappers says it.
#pragma once

#include <filesystem>
#include <optional>
#include <span>
#include <string>

#include "analyzers/describe/cpu_builds.hpp"
#include "tracer/writer/run_identity.hpp"

namespace gputrace {

// Whether each rank has a `gputrace run` of its own.
bool is_one_of_many(const wire::Identity& self);

// Whether this is the first of the job's wrappers to report on `subject`.
bool is_first_to_report(const std::filesystem::path& folder, const std::string& subject);

// With one `gputrace run` for each rank, the first whose command fails reports; if none does, rank 0's.
void report_if_wrong(const std::string& run, std::span<const std::string> command, bool failed,
                     const std::optional<CpuOnlyBuild>& cpu_only);

}  // namespace gputrace
