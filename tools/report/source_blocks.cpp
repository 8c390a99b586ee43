#include "tools/report/source_blocks.hpp"

#include <algorithm>
#include <optional>
#include <string>

#include "analyzers/describe/words.hpp"
#include "tracer/format/text.hpp"

namespace gputrace {
namespace {

using BlockKind = SourceBlock::Kind;

constexpr std::string_view kNameLetters = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_";

// With its continuation lines, and without comments or the insides of strings.
struct Statement {
  size_t indent;
  int first_line;
  int last_line;
  std::string code;

  std::string_view keyword() const {
    const std::string_view words = slice(code, code.starts_with("async ") ? strlen("async ") : 0);
    return slice(words, 0, words.find_first_not_of(kNameLetters));
  }
};

class StatementReader {
 public:
  explicit StatementReader(bool is_python) : is_python_(is_python) {}

  void take(std::string_view line, int number) {
    const bool continues = brackets_ > 0 || !quote_.empty() || ends_in_backslash_;
    const size_t indent = line.find_first_not_of(" \t\r\f");
    ends_in_backslash_ = line.ends_with('\\');
    std::string code = code_in(slice(line, indent));
    if (continues && !statements.empty()) {
      statements.back().code += ' ' + code;
      statements.back().last_line = number;
      return;
    }
    if (!is_python_) code.erase(0, code.find_first_not_of("{} "));
    if (!code.empty()) statements.push_back({indent, number, number, std::move(code)});
  }

  std::vector<Statement> statements;

 private:
  std::string code_in(std::string_view rest) {
    std::string code;
    while (!rest.empty()) {
      size_t taken = 1;
      if (!quote_.empty()) {
        if (rest.front() == '\\') taken = 2;
        if (rest.starts_with(quote_)) taken = std::exchange(quote_, {}).size();
      } else if (rest.starts_with(is_python_ ? "#" : "//")) {
        break;
      } else if (rest.front() == '"' || rest.front() == '\'') {
        quote_.assign(rest.starts_with(std::string(3, rest.front())) ? 3 : 1, rest.front());
        taken = quote_.size();
        code += '"';
      } else {
        if (contains(is_python_ ? "([{" : "([", rest.substr(0, 1))) ++brackets_;
        if (contains(is_python_ ? ")]}" : ")]", rest.substr(0, 1)) && brackets_ > 0) --brackets_;
        code += rest.front();
      }
      rest = slice(rest, taken);
    }
    if (quote_.size() == 1 && !ends_in_backslash_) quote_.clear();
    return code;
  }

  bool is_python_;
  int brackets_ = 0;
  std::string quote_;
  bool ends_in_backslash_ = false;
};

bool asks_for_rank(std::string_view condition) {
  if (mentions(condition, {"main_process", "is_main", "is_master", "master_process", "global_zero", "process_zero",
                           "process_index", "should_save", "is_primary", "is_chief", "is_leader", "is_root"}))
    return true;
  // The last three are the customs of MPI and SHMEM.
  return (mentions(condition, {"rank"}) && !mentions(condition, {"lora"})) || uses_name(condition, "me") ||
         uses_name(condition, "myid") || uses_name(condition, "mype");
}

class Outline {
 public:
  explicit Outline(std::vector<Statement> statements) : statements_(std::move(statements)), ends_(statements_.size()) {
    for (size_t index = statements_.size(); index-- > 0;) {
      size_t end = index + 1;
      while (end < statements_.size() && statements_[end].indent > statements_[index].indent) end = ends_[end];
      ends_[index] = end;
    }
  }

  std::vector<SourceBlock> blocks() const {
    std::vector<SourceBlock> found;
    std::vector<bool> follows_rank_branch(statements_.size() + 1);
    for (size_t index = 0; index < statements_.size(); ++index) {
      const std::optional<BlockKind> kind = kind_of(index, follows_rank_branch[index]);
      if (!kind) continue;
      found.push_back({*kind, statements_[index].first_line, statements_[ends_[index] - 1].last_line});
      if (kind != BlockKind::kBranchOnRank) continue;
      if (has_next_sibling(index)) follows_rank_branch[ends_[index]] = true;
      // What follows an early return is under its condition too.
      if (jumps(index) && has_next_sibling(index))
        found.push_back({*kind, statements_[index].last_line, statements_[end_of_siblings(index) - 1].last_line});
    }
    return found;
  }

 private:
  bool has_next_sibling(size_t index) const {
    return ends_[index] < statements_.size() && statements_[ends_[index]].indent == statements_[index].indent;
  }

  size_t end_of_siblings(size_t index) const {
    while (has_next_sibling(index)) index = ends_[index];
    return ends_[index];
  }

  bool body_uses(size_t index, std::initializer_list<std::string_view> names) const {
    return std::ranges::any_of(
        std::span(statements_).subspan(index, ends_[index] - index), [&](const Statement& statement) {
          return std::ranges::any_of(names, [&](std::string_view name) { return uses_name(statement.code, name); });
        });
  }

  bool jumps(size_t index) const { return body_uses(index, {"continue", "break", "return"}); }

  // A `try` that only has a `finally` catches nothing.
  std::optional<BlockKind> kind_of_try(size_t index) const {
    std::optional<BlockKind> kind;
    for (; has_next_sibling(index) && statements_[ends_[index]].keyword() == "except"; index = ends_[index])
      kind = jumps(ends_[index]) ? BlockKind::kSkippingTry : kind.value_or(BlockKind::kTry);
    const bool has_else = has_next_sibling(index) && statements_[ends_[index]].keyword() == "else";
    return kind && has_else ? BlockKind::kSkippingTry : kind;
  }

  std::optional<BlockKind> kind_of(size_t index, bool follows_rank_branch) const {
    const Statement& statement = statements_[index];
    const std::string_view keyword = statement.keyword();
    if (keyword == "def") return BlockKind::kFunction;
    if (keyword == "for" || keyword == "while") return BlockKind::kLoop;
    if (keyword == "try") return kind_of_try(index);
    if (keyword == "with" && uses_name(statement.code, "suppress")) return BlockKind::kTry;
    if (keyword == "finally") return BlockKind::kCleanUp;
    if (keyword == "except" && body_uses(index, {"raise", "exit"}) && !jumps(index)) return BlockKind::kCleanUp;
    if (keyword != "if" && keyword != "elif" && keyword != "else") return std::nullopt;
    const bool is_on_rank = (keyword != "if" && follows_rank_branch) || asks_for_rank(statement.code);
    return is_on_rank ? BlockKind::kBranchOnRank : BlockKind::kBranch;
  }

  std::vector<Statement> statements_;
  std::vector<size_t> ends_;  // For each statement, the first after its body.
};

}  // namespace

std::vector<SourceBlock> read_blocks(std::istream& source, bool is_python) {
  StatementReader reader(is_python);
  int number = 0;
  for (std::string line; std::getline(source, line);) {
    if (++number == 1 && line.starts_with("\ufeff")) line.erase(0, 3);
    reader.take(slice(line, 0, line.find('\r')), number);
  }
  return Outline(std::move(reader.statements)).blocks();
}

std::vector<SourceBlock> blocks_holding(std::span<const SourceBlock> blocks, int line) {
  std::vector<SourceBlock> holding;
  std::ranges::copy_if(blocks, std::back_inserter(holding),
                       [&](const SourceBlock& block) { return block.holds(line); });
  std::ranges::sort(holding, {},
                    [](const SourceBlock& block) { return std::pair(-int64_t{block.first_line}, block.last_line); });
  const auto function = std::ranges::find(holding, BlockKind::kFunction, &SourceBlock::kind);
  if (function != holding.end()) holding.erase(function + 1, holding.end());
  return holding;
}

}  // namespace gputrace
