#include "analyzers/profile/step_view.hpp"
#include "tools/profile/bars.hpp"
#include "tools/profile/steps.hpp"
#include "tools/report/terminal.hpp"

namespace gputrace {
namespace {

using Rows = std::vector<std::vector<std::string>>;

std::string time_of(const Json& milliseconds) { return fine_duration(milliseconds.get<double>() * 1e6); }

std::string chart_text(const Json& series) {
  struct Row {
    uint64_t first;
    uint64_t last;
    double ms;
    bool is_warm_up;
  };
  std::vector<Row> rows;
  const size_t spans_in_row = (series.size() + kMostChartRows - 1) / kMostChartRows;
  for (size_t index = 0, taken = 0; index < series.size(); ++index, ++taken) {
    const Json& span = series[index];
    const uint64_t first = span["step"], steps = span["steps"];
    if (rows.empty() || taken == spans_in_row || rows.back().is_warm_up != span["is_warm_up"].get<bool>()) {
      rows.push_back({first, first, 0, span["is_warm_up"]});
      taken = 0;
    }
    Row& row = rows.back();
    row.last = first + steps - 1;
    row.ms += (span["ms"].get<double>() - row.ms) * static_cast<double>(steps) /
              static_cast<double>(row.last - row.first + 1);
  }
  double full = 0;
  for (const Row& row : rows) full = std::max(full, row.is_warm_up ? 0 : row.ms);
  Rows table{{"steps", "each", ""}};
  for (const Row& row : rows) {
    table.push_back({row.first == row.last ? with_commas(row.first)
                                           : fmt::format("{}-{}", with_commas(row.first), with_commas(row.last)),
                     fine_duration(row.ms * 1e6), row.is_warm_up ? "(warm-up)" : bar(row.ms, full)});
  }
  return table_text(table, "  ");
}

std::string view_text(const std::string& title, const Json& view, bool names_process) {
  constexpr size_t kMostLines = 4;
  const double all = view["ms"];
  Rows rows;
  for (size_t heading = 0; heading < std::size(kHeadingNames); ++heading) {
    const Json& part = view[fmt::format("{}_ms", kHeadingNames[heading])];
    if (part == 0 && static_cast<Heading>(heading) == Heading::kRanks && !names_process) continue;
    rows.push_back(
        {time_of(part), percent(all > 0 ? part.get<double>() / all : 0), std::string(kHeadingWords[heading])});
    size_t shown = 0;
    for (const Json& line : view["lines"]) {
      if (line["heading"] != kHeadingNames[heading] || line["ms"].get<double>() < all / 50 || ++shown > kMostLines)
        continue;
      std::vector<std::string> words;
      if (line["what"] != kHeadingWords[heading]) words.push_back(line["what"]);
      words.push_back(line["place"].is_null() ? "elsewhere" : line["place"].get<std::string>());
      if (line["calls"] >= 2) words.push_back(fmt::format("({:.0f} times)", line["calls"].get<double>()));
      const bool has_source =
          line["after"].is_null() && !line["location"].is_null() && !line["location"]["source"].is_null();
      rows.push_back(
          {"", "",
           fmt::format("  {:>8}  {}{}", time_of(line["ms"]), join(words, " "),
                       has_source ? ":  " + first_line(line["location"]["source"].get<std::string>(), 60) : "")});
    }
  }
  return fmt::format("\n{}{}: {}{}\n{}", title,
                     names_process ? ", on " + printable(view["name"].get<std::string>()) : "", time_of(view["ms"]),
                     view["kernel_ms"].is_null() ? "" : ", with kernels running for " + time_of(view["kernel_ms"]),
                     table_text(rows, "  "));
}

// If there are too many ranks, shows those that wait least for the others, and the one that waits most.
std::string ranks_text(const Json& processes) {
  std::vector<const Json*> order;
  for (const Json& process : processes) order.push_back(&process);
  if (order.size() > kMostChartRows)
    std::ranges::stable_sort(order, {}, [](const Json* process) { return (*process)["ranks_ms"].get<double>(); });
  const bool has_kernels = !processes.front()["kernel_ms"].is_null();
  Rows rows{{"", "step", "data", "host", "GPU", "other ranks", has_kernels ? "kernels" : ""}};
  for (size_t index = 0; index < order.size(); ++index) {
    const bool is_left_out = order.size() > kMostChartRows && index >= kMostChartRows - 2 && index + 1 != order.size();
    if (is_left_out && index == kMostChartRows - 2)
      rows.push_back({fmt::format("{} more", with_commas(order.size() - kMostChartRows + 1))});
    if (is_left_out) continue;
    const Json& process = *order[index];
    rows.push_back({process["name"]});
    for (const char* field : {"ms", "data_ms", "host_ms", "gpu_ms", "ranks_ms", "kernel_ms"})
      rows.back().push_back(process[field].is_null() ? "" : time_of(process[field]));
  }
  return "\na typical step of each\n" + table_text(rows, "  ");
}

}  // namespace

std::string steps_text(const Json& steps) {
  std::string text;
  if (!steps["typical"].is_null()) {
    const bool are_several = steps["processes"].size() > 1;
    text = chart_text(steps["series"]);
    if (const Json& slowdown = steps["slowdown"]; !slowdown.is_null()) {
      text += fmt::format("  at about step {}, a step went from {} to {}\n", with_commas(slowdown["step"]),
                          time_of(slowdown["before_ms"]), time_of(slowdown["after_ms"]));
    }
    text += view_text(steps["slowdown"].is_null() ? "a typical step" : "a typical step since then", steps["typical"],
                      are_several);
    text += view_text("the slowest, step " + with_commas(steps["slowest"]["step"]), steps["slowest"], are_several);
    if (are_several) text += ranks_text(steps["processes"]);
    if (!steps["remarks"].empty()) text += '\n';
  }
  for (const Json& remark : steps["remarks"]) text += remark.get<std::string>() + '\n';
  return text;
}

}  // namespace gputrace
