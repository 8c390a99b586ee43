#include <algorithm>

#include "tools/commands/commands.hpp"
#include "tools/report/terminal.hpp"

namespace gputrace {
namespace {

// Text of several lines is code, and is only indented.
std::string wrapped(std::string_view text, std::string_view indent, size_t width) {
  const bool is_code = contains(text, "\n");
  std::string lines, line;
  while (!text.empty()) {
    const std::string_view piece = take_until(text, is_code ? '\n' : ' ');
    if (!line.empty() && (is_code || indent.size() + line.size() + piece.size() >= width))
      lines += fmt::format("{}{}\n", indent, std::exchange(line, ""));
    line += fmt::format("{}{}", line.empty() ? "" : " ", piece);
  }
  return lines + fmt::format("{}{}\n", indent, line);
}

std::string manual_page() {
  constexpr size_t kWidth = 120;
  std::string text =
      "# Rules\n\nThe rules are listed from causes to symptoms. Of two that explain the same failure or wait, only the "
      "earlier is reported.\n"
      "`gputrace explain --markdown` writes this page. \"Data\" lists the fields of a finding's `data` in the JSON "
      "report.\n";
  for (const Rule* rule : all_rules()) {
    text += fmt::format("\n## {}\n\n{}\n", rule->name, wrapped(rule->meaning, "", kWidth));
    text += contains(rule->example, "\n") ? fmt::format("Example:\n\n{}\n", wrapped(rule->example, "    ", kWidth))
                                          : wrapped(fmt::format("Example: {}", rule->example), "", kWidth) + '\n';
    text += fmt::format("{}\n{}", wrapped(fmt::format("Fix: {}", rule->fix), "", kWidth),
                        wrapped(fmt::format("Data: {}.", rule->data), "", kWidth));
  }
  return text;
}

}  // namespace

int explain_command(const ExplainOptions& options) {
  const std::string& name = options.rule;
  constexpr size_t kWidth = 80;
  if (options.as_markdown) return write_output("", manual_page()), kClean;
  if (name.empty()) {
    std::vector<std::vector<std::string>> rows;
    for (const Rule* rule : all_rules())
      rows.push_back(
          {std::string(rule->name),
           first_line(slice(rule->meaning, 0, std::min(rule->meaning.find(". "), rule->meaning.find(": "))), 90)});
    std::sort(rows.begin(), rows.end());
    return write_output("", table_text(rows, "")), kClean;
  }
  // People paste "error[no-kernel-image]:" or type no_kernel_image.
  std::string wanted(slice(name, name.find('[') + 1));
  wanted.resize(std::min(wanted.size(), wanted.find(']')));
  for (char& letter : wanted)
    letter = letter == '_' ? '-' : static_cast<char>(tolower(static_cast<unsigned char>(letter)));
  const Rule* rule = rule_named(wanted);
  if (rule == nullptr) {
    std::vector<std::string> similar;
    for (const Rule* other : all_rules()) {
      if (contains(other->name, wanted) || other->name.starts_with(slice(wanted, 0, 5)))
        similar.emplace_back(other->name);
    }
    throw InputError(fmt::format(
        "there is no rule `{}`; {}", name,
        similar.empty() ? "`gputrace explain` lists them" : fmt::format("did you mean {}?", join(similar, " or "))));
  }
  write_output(
      "", fmt::format("{}\n\n{}\nExample:\n{}\nFix:\n{}", painted(rule->name, Ink::kBold, wants_colour(STDOUT_FILENO)),
                      wrapped(rule->meaning, "", kWidth), wrapped(rule->example, "    ", kWidth),
                      wrapped(rule->fix, "    ", kWidth)));
  return kClean;
}

}  // namespace gputrace
