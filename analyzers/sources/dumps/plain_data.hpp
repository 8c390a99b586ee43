// Numbers, texts, lists and dictionaries, as a pickle or JSON holds them. Nothing else can be built.
#pragma once

#include <cstdint>
#include <deque>
#include <span>
#include <string>
#include <vector>

namespace gputrace {

struct Plain {
  enum class Kind : uint8_t { kNone, kInteger, kText, kList, kDictionary };

  Kind kind = Kind::kNone;
  uint32_t size = 0;  // Of a text.
  union {
    int64_t integer = 0;  // Also of a boolean, or a float without its fraction.
    const char* letters;
    uint32_t container;  // Equal where a pickle shares one.
  };

  static Plain of(int64_t number) { return {Kind::kInteger, 0, {number}}; }
  static Plain of(std::string_view text) {
    Plain value{Kind::kText, static_cast<uint32_t>(text.size())};
    value.letters = text.data();
    return value;
  }
  bool is_container() const { return kind == Kind::kList || kind == Kind::kDictionary; }
  // Empty if the value is not a text.
  std::string_view text() const { return kind == Kind::kText ? std::string_view(letters, size) : ""; }
  // JSON dumps write some numbers as texts.
  int64_t number(int64_t otherwise = 0) const;
};

class PlainData {
 public:
  // These two throw InputError, which says what is wrong. A pickle's texts point into `bytes`.
  static PlainData from_pickle(std::string_view bytes);
  static PlainData from_json(std::string_view text);

  Plain root;

  // Those of a list, or the keys and values of a dictionary in turn. Anything else has none.
  std::span<const Plain> items(Plain value) const;
  Plain find(Plain dictionary, std::string_view key) const;
  template <class Visit>
  void for_each_field(Plain dictionary, Visit visit) const {
    const std::span<const Plain> both = items(dictionary);
    for (size_t i = 0; dictionary.kind == Plain::Kind::kDictionary && i + 1 < both.size(); i += 2)
      visit(both[i], both[i + 1]);
  }

  // For the readers.
  Plain make(Plain::Kind kind);
  void append(Plain container, std::span<const Plain> more);
  Plain keep(std::string text) { return Plain::of(texts_.emplace_back(std::move(text))); }

 private:
  struct Container {
    uint32_t start = 0;
    uint32_t size = 0;
    uint32_t room = 0;
  };

  std::vector<Container> containers_;
  std::vector<Plain> items_;
  std::deque<std::string> texts_;
};

}  // namespace gputrace
