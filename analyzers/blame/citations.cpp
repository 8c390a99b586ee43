#include "analyzers/blame/citations.hpp"

#include "analyzers/describe/words.hpp"

namespace gputrace {
namespace {

void drop_empty_columns(std::vector<std::vector<std::string>>& table) {
  for (size_t column = table.size() > 1 ? table.front().size() : 0; column-- > 0;) {
    const auto says_nothing = [&](const auto& row) { return row[column] == "?" || row[column] == "an unknown place"; };
    if (!std::all_of(table.begin() + 1, table.end(), says_nothing)) continue;
    for (std::vector<std::string>& row : table) row.erase(row.begin() + static_cast<ptrdiff_t>(column));
  }
}

}  // namespace

bool rests_on_logs(const Job& job, const Finding& finding) {
  const auto is_untraced = [](const Process* process) { return process != nullptr && !process->provenance.is_traced; };
  return !job.has_traces() || is_untraced(finding.place.process) ||
         std::ranges::any_of(finding.culprits, is_untraced, &Culprit::process);
}

void add_citations(Finding& finding) {
  constexpr size_t kMostCulprits = 3, kMostOfOne = 4;
  Processes cited;
  const auto cite = [&](const Process* process, size_t most) {
    if (process == nullptr || std::ranges::count(cited, process) != 0) return false;
    cited.push_back(process);
    std::vector<const Citation*> own;
    for (const Citation& citation : process->provenance.citations) own.push_back(&citation);
    std::erase_if(own, [&](const Citation* one) {
      return std::ranges::any_of(finding.citations, [&](const Citation* known) {
        return known->file == one->file && known->line == one->line;
      });
    });
    std::ranges::stable_sort(own, {}, &Citation::topic);
    own.resize(std::min(own.size(), most));
    std::ranges::copy(own, std::back_inserter(finding.citations));
    return !own.empty();
  };
  for (const Culprit& culprit : finding.culprits) {
    if (cited.size() < kMostCulprits) cite(culprit.process, cited.empty() ? kMostOfOne : 1);
  }
  cite(finding.place.process, finding.culprits.empty() ? kMostOfOne : 1);
  Processes others = finding.explains.standstills;
  std::ranges::copy(finding.victims, std::back_inserter(others));
  std::erase_if(others, [&](const Process* process) {
    return process->provenance.citations.empty() ||
           std::ranges::count(finding.culprits, process, &Culprit::process) != 0;
  });
  for (const Process* process : others) {
    if (cite(process, 1)) break;
  }
  if (!finding.citations.empty()) drop_empty_columns(finding.table);
  for (const Citation* citation : finding.citations) {
    const std::string line = citation->line != 0 ? fmt::format(":{}", citation->line) : "";
    finding.evidence.push_back(fmt::format("{}{}: {}", citation->file, line, first_line(citation->text, 240)));
  }
}

}  // namespace gputrace
