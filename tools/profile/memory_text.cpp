#include "tools/profile/bars.hpp"
#include "tools/profile/memory.hpp"
#include "tools/report/terminal.hpp"

namespace gputrace {
namespace {

using Rows = std::vector<std::vector<std::string>>;

// Memory that never changed needs no chart.
std::string chart_text(const Json& series, double full) {
  const size_t spans_in_row = (series.size() + kMostChartRows - 1) / kMostChartRows;
  Rows rows{{"from step", "at most", ""}};
  uint64_t shown = 0;
  for (size_t first = 0; first < series.size(); first += spans_in_row) {
    uint64_t most = 0;
    for (size_t index = first; index < std::min(first + spans_in_row, series.size()); ++index)
      most = std::max(most, series[index]["peak_bytes"].get<uint64_t>());
    if (std::exchange(shown, most) != most)
      rows.push_back({with_commas(series[first]["step"]), byte_size(most), bar(static_cast<double>(most), full)});
  }
  return rows.size() > 2 ? table_text(rows, "    ") : "";
}

std::string libraries_text(const Json& libraries) {
  constexpr size_t kMostLines = 5;
  Rows rows;
  for (const Json& library : libraries) {
    rows.push_back({byte_size(library["peak_bytes"]),
                    library["name"].get<std::string>() +
                        (library["caches"] ? ", whose cache grew at these lines; other lines may use it now" : "")});
    for (size_t index = 0; index < std::min(library["lines"].size(), kMostLines); ++index) {
      const Json& line = library["lines"][index];
      if (line["place"].is_null()) continue;
      const Json& source = line["location"]["source"];
      rows.push_back(
          {"",
           fmt::format(
               "  {:>9}  {}{}{}", byte_size(line["peak_bytes"]), line["place"].get<std::string>(),
               line["grown_bytes"] != 0 ? fmt::format(" ({} after the warm-up)", byte_size(line["grown_bytes"])) : "",
               source.is_null() ? "" : ":  " + first_line(source.get<std::string>(), 60))});
    }
  }
  return table_text(rows, "    ");
}

std::string gpu_text(const Json& gpu) {
  std::string text =
      printable(fmt::format("{} on {}, {}: the job's peak is {} of {}", gpu["title"].get<std::string>(),
                            gpu["host"].get<std::string>(), gpu["name"].is_null() ? "" : gpu["name"].get<std::string>(),
                            byte_size(gpu["peak_bytes"]), byte_size(gpu["total_bytes"]))) +
      '\n';
  for (const Json& user : gpu["processes"]) {
    const Json& growth = user["growth_bytes_per_step"];
    text += fmt::format("  {}: {} at its peak{}, {} at the end{}\n", printable(user["name"].get<std::string>()),
                        byte_size(user["peak_bytes"]),
                        user["peak_step"].is_null() ? "" : at_step(user["peak_step"].get<uint64_t>()),
                        byte_size(user["bytes"]),
                        growth.is_null() ? "" : fmt::format("; it grows by {} in each step", byte_size(growth)));
    text += libraries_text(user["libraries"]) + chart_text(user["series"], user["peak_bytes"]);
  }
  for (const Json& other : gpu["other_processes"])
    text += fmt::format("  process {}, outside the job: {}\n", other["pid"].get<int64_t>(), byte_size(other["bytes"]));
  return text + '\n';
}

}  // namespace

std::string memory_text(const Json& memory) {
  const Json& gpus = memory["gpus"];
  if (gpus.empty()) return "no GPU memory was allocated, as far as the traces show\n";
  std::string text;
  size_t shown = 0;
  for (; shown < gpus.size() && gpus[shown]["processes"].front().contains("libraries"); ++shown)
    text += gpu_text(gpus[shown]);
  if (shown < gpus.size()) {
    text += fmt::format("{} had peaks from {} to {}; --rank shows one, and --format json all\n",
                        counted(gpus.size() - shown, "more GPU"), byte_size(gpus.back()["peak_bytes"]),
                        byte_size(gpus[shown]["peak_bytes"]));
  }
  return text + "these are allocations; each process's context and code take several hundred MiB more\n";
}

}  // namespace gputrace
