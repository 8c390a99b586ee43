#include "tests/fuzz/reports.hpp"

#include <sys/mman.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <mutex>

#include "analyzers/compare/differences.hpp"
#include "tests/fuzz/require.hpp"
#include "tools/html/html.hpp"
#include "tools/profile/memory.hpp"
#include "tools/profile/steps.hpp"
#include "tools/report/json.hpp"
#include "tools/report/report.hpp"
#include "tools/report/terminal.hpp"
#include "tracer/reader/limits.hpp"

namespace gputrace::fuzz {
namespace {

// A million missing ranks take seconds to list, and reach no other code than a thousand.
constexpr int kLargestJob = 1000;

void check_text(std::string text) {
  std::replace(text.begin(), text.end(), '\n', ' ');
  require(printable(text) == text, "a report is printable text");
}

}  // namespace

bool is_too_large(const Trace& trace) {
  const auto is_slow = [](int size) { return size > kLargestJob && size <= limits::kRanks; };
  const auto communicators = trace.all<wire::Communicator>();
  return is_slow(trace.header.identity.world_size) ||
         std::any_of(communicators.begin(), communicators.end(), [&](const auto& one) { return is_slow(one.size); });
}

void check_reports(Selection selection) {
  std::set<uint64_t> damaged;
  std::mutex mutex;
  for (Source& source : selection.sources) {
    source.make = [&, plain = source](Tail tail) {
      Trace trace = plain.read(tail);
      if (trace.damaged || trace.missing_bytes != 0) {
        const std::lock_guard lock(mutex);
        damaged.insert(trace.header.identity.nonce);
      }
      if (is_too_large(trace)) throw InputError("too slow to fuzz");
      return trace;
    };
  }
  const uint64_t nonce = selection.sources.front().header.identity.nonce;
  const bool full_stacks = (nonce & 1) != 0, with_page = (nonce >> 4 & 1) != 0;
  const Effort effort = (nonce >> 5 & 1) != 0 ? Effort::kGlance : Effort::kBySize;
  try {
    const Report report({.full_stacks = full_stacks, .effort = effort}, std::move(selection));
    check_text(render_text(report, false));
    check_text(render_brief(report));
    const std::string json = render_json(report);
    check_text(json);
    require(Json::accept(json), "the JSON report is valid");
    check_text(steps_text(steps_json(report, std::nullopt, true)));
    check_text(memory_text(memory_json(report, std::nullopt, 2)));
    const Side side{*report.job, report.locator};
    require(std::ranges::none_of(compare(side, side).differences, &Difference::matters), "a run is like itself");
    if (with_page) require(!contains(render_html(report), {"\0", 1}), "the page is text");
    const bool lost = std::any_of(report.job->processes.begin(), report.job->processes.end(),
                                  [&](const auto& process) { return damaged.contains(process->provenance.token); });
    require(!lost || !report.gaps.empty(), "damage is reported as a gap");
  } catch (const InputError&) {
    return;
  }
}

void check_untraced(std::string_view input, std::vector<std::string> Selection::*kind) {
  constexpr std::string_view kBreak = "\n@@\n";
  constexpr int kMostFiles = 4;
  // A dump's rank is in its name.
  static const std::filesystem::path folder =
      std::filesystem::temp_directory_path() / fmt::format("gputrace-fuzz-{}", getpid());
  std::filesystem::create_directory(folder);
  Selection selection;
  for (int rank = 0; rank < kMostFiles && !input.empty(); ++rank) {
    const std::string_view part = slice(input, 0, input.find(kBreak));
    input = slice(input, part.size() + kBreak.size());
    std::ofstream((selection.*kind).emplace_back(folder / fmt::format("part_{}", rank))) << part;
  }
  try {
    const Report report({}, std::move(selection));
    check_text(render_text(report, false));
    const std::string json = render_json(report);
    check_text(json);
    require(Json::accept(json), "the JSON report is valid");
    require(std::ranges::count(report.findings, Confidence::kProven, &Finding::confidence) == 0,
            "a log proves nothing");
    require(report.has_problems() || report.is_inconclusive() || report.ending == Ending::kSucceeded,
            "only success is clean");
    if (json.size() % 16 == 0) require(!contains(render_html(report), {"\0", 1}), "the page is text");
  } catch (const InputError& error) {
    require(*error.what() != '\0', "an error says why");
  }
  std::filesystem::remove_all(folder);
}

std::string as_file(std::string_view bytes) {
  static const Descriptor file(memfd_create("input", 0));
  require(ftruncate(file.get(), 0) == 0 &&
              pwrite(file.get(), bytes.data(), bytes.size(), 0) == static_cast<ssize_t>(bytes.size()),
          "the input can be stored");
  return fmt::format("/proc/self/fd/{}", file.get());
}

}  // namespace gputrace::fuzz
