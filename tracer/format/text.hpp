// Text without allocation, for code that runs inside the job.
#pragma once

#include <algorithm>
#include <charconv>
#include <cstdint>
#include <cstring>
#include <optional>
#include <string_view>

namespace gputrace {

// Unlike substr, never throws.
constexpr std::string_view slice(std::string_view text, size_t start, size_t length = std::string_view::npos) {
  start = std::min(start, text.size());
  return {text.data() + start, std::min(length, text.size() - start)};
}

constexpr bool contains(std::string_view text, std::string_view part) {
  return text.find(part) != std::string_view::npos;
}

constexpr std::string_view base_name(std::string_view path) { return slice(path, path.rfind('/') + 1); }

// Removes and returns everything before the separator, and removes that too.
constexpr std::string_view take_until(std::string_view& text, char separator) {
  const std::string_view head = slice(text, 0, text.find(separator));
  text = slice(text, head.size() + 1);
  return head;
}

template <class Integer = int>
std::optional<Integer> parse_integer(std::string_view text, int base = 10) {
  Integer value{};
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value, base);
  if (error != std::errc{} || end != text.data() + text.size()) return std::nullopt;
  return value;
}

// A fixed field of a record, which a damaged file may have left without its NUL.
template <size_t N>
std::string_view field_text(const char (&field)[N]) {
  return {field, strnlen(field, N)};
}

template <size_t N>
void set_field(char (&field)[N], std::string_view text) {
  memset(field, 0, N);
  std::copy_n(text.data(), std::min(text.size(), N - 1), field);
}

// Keeps the first N - 1 bytes of what is appended.
template <size_t N>
class FixedText {
 public:
  constexpr FixedText() {
    data_[0] = '\0';
    if (std::is_constant_evaluated()) std::fill_n(data_, N, 0);
  }

  FixedText& operator<<(std::string_view text) {
    const size_t length = std::min(text.size(), N - 1 - size_);
    std::copy_n(text.data(), length, data_ + size_);
    size_ += length;
    data_[size_] = '\0';
    return *this;
  }
  FixedText& operator<<(char character) { return *this << std::string_view(&character, 1); }
  FixedText& operator<<(std::integral auto number) {
    if (number < 0) *this << '-';
    return append_digits(number < 0 ? 0 - static_cast<uint64_t>(number) : number, 10, 1);
  }

  FixedText& append_digits(uint64_t number, unsigned base, size_t least_digits) {
    char digits[24];
    size_t start = sizeof digits;
    for (; number != 0 || sizeof digits - start < least_digits; number /= base) {
      digits[--start] = "0123456789abcdef"[number % base];
    }
    return *this << std::string_view(digits + start, sizeof digits - start);
  }

  void shorten(size_t size) { data_[size_ = std::min(size, size_)] = '\0'; }
  bool full() const { return size_ == N - 1; }
  bool empty() const { return size_ == 0; }
  size_t size() const { return size_; }
  const char* c_str() const { return data_; }
  std::string_view view() const { return {data_, size_}; }

 private:
  size_t size_ = 0;
  char data_[N];
};

}  // namespace gputrace
