#include "tools/run/last_report.hpp"

#include <thread>

#include "analyzers/knowledge/launchers.hpp"
#include "tools/check/this_machine.hpp"
#include "tools/report/report.hpp"
#include "tools/report/terminal.hpp"
#include "tracer/format/hash.hpp"
#include "tracer/writer/settings.hpp"

namespace gputrace {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;

// A job on a CPU-only build of its framework is healthy, but on a machine with a GPU its owner would want to know.
bool note_cpu_only(const std::optional<CpuOnlyBuild>& build) {
  const char* mask = variable("CUDA_VISIBLE_DEVICES");
  const bool hides_gpus = mask != nullptr && (*mask == '\0' || *mask == '-');
  if (!build || !build->other_vendor.empty() || hides_gpus || targets_here().gpus.empty()) return false;
  const Finding finding = cpu_only_finding(*build);
  const std::string title = painted(fmt::format("note[{}]", finding.rule), Ink::kCyan, wants_colour(STDERR_FILENO));
  fputs(fmt::format("{}: {}; `gputrace check` gives the fix\n", title, finding.summary).c_str(), stderr);
  return true;
}

// Why no file can be made in the folder, or in the nearest one above it that exists. Zero if one can.
int obstacle_in(const fs::path& folder) {
  if (access((folder / ".").c_str(), W_OK | X_OK) == 0) return 0;
  if (errno != ENOENT || !folder.has_relative_path()) return errno;
  return obstacle_in(folder.parent_path());
}

// A job that could not record looks the same from here as one that had nothing to record.
void explain_missing_trace(const fs::path& folder) {
  const int obstacle = obstacle_in(folder);
  const std::string cause =
      obstacle != 0 ? fmt::format(", and none can be written in {}: {}. Set GPUTRACE_OUTPUT to another folder",
                                  printable(folder.native()), strerror(obstacle))
                    : ": either it never called CUDA or NCCL, or it could not record, and then its stderr says why";
  fputs(fmt::format("gputrace: the command left no trace{}\n", cause).c_str(), stderr);
}

// Workers that a launcher starts elsewhere do not get this run's id. Empty if there are none.
std::string run_recorded_meanwhile(const fs::path& folder) try {
  wire::Identity own{};
  identify_process(own);
  const Selection newest = select({{folder}});
  const auto is_new = [&](const Source& source) { return source.header.clock.origin_ns >= own.run_started_ns; };
  return std::ranges::any_of(newest.sources, is_new) ? newest.run : "";
} catch (const InputError&) {
  return "";
}

}  // namespace

bool is_first_to_report(const fs::path& folder, const std::string& subject) {
  std::error_code error;
  for (fs::directory_iterator entry(folder, error), end; !error && entry != end; entry.increment(error)) {
    std::error_code ignored;
    const bool is_marker = entry->path().filename().string().starts_with(".gputrace-reported-");
    if (is_marker && fs::file_time_type::clock::now() - entry->last_write_time(ignored) > 1min)
      fs::remove(entry->path(), ignored);
  }
  const fs::path marker =
      folder / fmt::format(".gputrace-reported-{:016x}",
                           hash_text(variable_text("TORCHELASTIC_RESTART_COUNT"), hash_text(subject)));
  // Where no marker can be made, several reports are better than none.
  return Descriptor(open(marker.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600)) || errno != EEXIST;
}

bool is_one_of_many(const wire::Identity& self) { return self.world_size > 1 && self.rank >= 0; }

void report_if_wrong(const std::string& run, std::span<const std::string> command, bool failed,
                     const std::optional<CpuOnlyBuild>& cpu_only) {
  wire::Identity self{};
  identify_rank(self);
  const bool one_of_many = is_one_of_many(self);
  const fs::path folder = trace_folder();
  if (one_of_many && (failed ? !is_first_to_report(folder, run) : self.rank != 0)) return;
  const ReportOptions options{.choice = {{folder}, run}};
  try {
    auto report = std::make_unique<Report>(options);
    for (int tries = 0; one_of_many && !failed && !report->job->all_ended && tries < 5; ++tries) {
      std::this_thread::sleep_for(200ms);
      report = std::make_unique<Report>(options);
    }
    if (!report->has_problems() || (one_of_many && !failed && !is_first_to_report(folder, run))) return;
    fputs(fmt::format("\n{}", render_text(*report, wants_colour(STDERR_FILENO))).c_str(), stderr);
  } catch (const InputError&) {
    if (recording_disabled() || note_cpu_only(cpu_only) || one_of_many) return;
    const std::string_view recipe = recipe_for_command(command);
    if (const std::string other = recipe.empty() ? "" : run_recorded_meanwhile(folder); !other.empty()) {
      fputs(fmt::format("gputrace: workers were recorded as run {}; `gputrace report` shows it\n", printable(other))
                .c_str(),
            stderr);
      return;
    }
    if (failed) explain_missing_trace(folder);
    if (!recipe.empty())
      fputs(fmt::format("gputrace: nothing was recorded here. Note that {}\n", recipe).c_str(), stderr);
  }
}

}  // namespace gputrace
