// What the analyzers hand to the renderers.
#pragma once

#include <variant>

#include "analyzers/model/job.hpp"

namespace gputrace {

enum class Confidence { kProven, kProbable };
enum class Category { kCode, kConfig, kHardware, kNetwork, kUnknown };

struct Fact;
using Facts = std::vector<Fact>;

// One field of a finding's `data`.
struct Fact {
  using Value = std::variant<std::monostate, bool, int64_t, std::string, std::vector<int>, std::vector<std::string>,
                             std::vector<Facts>>;

  Fact(std::string name, Value value) : name(std::move(name)), value(std::move(value)) {}
  Fact(std::string name, std::string_view text) : Fact(std::move(name), Value(std::string(text))) {}
  Fact(std::string name, const std::string& text) : Fact(std::move(name), Value(text)) {}
  Fact(std::string name, const char* text) : Fact(std::move(name), std::string_view(text)) {}
  Fact(std::string name, bool flag) : Fact(std::move(name), Value(flag)) {}
  Fact(std::string name, std::integral auto number) : Fact(std::move(name), Value(static_cast<int64_t>(number))) {}

  std::string name;
  Value value;
};

struct Culprit {
  const Process* process;
  int ordinal = wire::kNoDevice;
};

struct Place {
  const Process* process = nullptr;
  wire::Site site{};
};

struct Finding {
  Severity severity = Severity::kError;
  Confidence confidence = Confidence::kProven;
  Category category = Category::kCode;
  std::string summary;
  std::vector<std::string> evidence;
  std::vector<std::vector<std::string>> table;  // The first row is the heading.
  std::string fix;
  Facts data;
  std::vector<Culprit> culprits;
  Place place;
  // One process's finding merges with others' of the same rule, place and key, and is then headed by all their ranks.
  std::optional<std::string> merge_key;

  // For an exception that a notebook showed: when, and the text of its cell.
  int64_t shown_ns = 0;
  std::string cell;

  std::string_view rule;
  std::optional<Frame> location;
  std::string fingerprint;
  bool suppressed = false;
};

// Something that the traces cannot show.
struct Gap {
  std::string kind;
  std::vector<int> ranks;
  std::string message;
  bool hides_ranks = false;  // Whole ranks are missing or unreadable.
};

}  // namespace gputrace
