// Python's pickle, protocols 2 to 5, as far as it describes plain values. Opcodes that import or call are refused.
#include <fmt/core.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

#include "analyzers/sources/dumps/plain_data.hpp"
#include "tracer/reader/limits.hpp"
#include "tracer/values/input_error.hpp"

namespace gputrace {
namespace {

using Kind = Plain::Kind;

enum Opcode : uint8_t {
  kMark = '(',
  kEmptyTuple = ')',
  kStop = '.',
  kFloat = 'G',
  kInteger4 = 'J',
  kInteger1 = 'K',
  kInteger2 = 'M',
  kNone = 'N',
  kText4 = 'X',
  kEmptyList = ']',
  kAppend = 'a',
  kAppends = 'e',
  kGet1 = 'h',
  kGet4 = 'j',
  kPut1 = 'q',
  kPut4 = 'r',
  kSetItem = 's',
  kTuple = 't',
  kSetItems = 'u',
  kEmptyDictionary = '}',
  kProtocol = 0x80,
  kTuple1 = 0x85,
  kTuple2 = 0x86,
  kTuple3 = 0x87,
  kTrue = 0x88,
  kFalse = 0x89,
  kLong = 0x8a,
  kText1 = 0x8c,
  kMemoize = 0x94,
  kFrame = 0x95,
};

[[noreturn]] void damaged() { throw InputError("its pickle is damaged"); }

class Unpickler {
 public:
  Unpickler(std::string_view bytes, PlainData& data) : rest_(bytes), data_(data) {}

  Plain run() {
    for (auto opcode = read<uint8_t>(); opcode != kStop; opcode = read<uint8_t>()) step(opcode);
    return top();
  }

 private:
  void step(uint8_t opcode) {
    switch (opcode) {
      case kGet1:
        return recall(read<uint8_t>());
      case kGet4:
        return recall(read<uint32_t>());
      case kPut1:
        return remember(read<uint8_t>());
      case kPut4:
        return remember(read<uint32_t>());
      case kMemoize:
        return remember(memo_.size());
      case kInteger1:
        return push(Plain::of(read<uint8_t>()));
      case kInteger2:
        return push(Plain::of(read<uint16_t>()));
      case kInteger4:
        return push(Plain::of(read<int32_t>()));
      case kLong:
        return push(Plain::of(long_integer()));
      case kFloat:
        return push(Plain::of(whole_part_of_float()));
      case kTrue:
      case kFalse:
        return push(Plain::of(opcode == kTrue ? 1 : 0));
      case kNone:
        return push({});
      case kText1:
        return push(Plain::of(take(read<uint8_t>())));
      case kText4:
        return push(Plain::of(take(read<uint32_t>())));
      case kEmptyList:
      case kEmptyTuple:
        return push(data_.make(Kind::kList));
      case kEmptyDictionary:
        return push(data_.make(Kind::kDictionary));
      case kMark:
        return mark();
      case kAppend:
        return fill(Kind::kList, 1);
      case kAppends:
        return fill(Kind::kList, count_since_mark());
      case kSetItem:
        return fill(Kind::kDictionary, 2);
      case kSetItems:
        return fill(Kind::kDictionary, count_since_mark());
      case kTuple1:
      case kTuple2:
      case kTuple3:
        return make_tuple(opcode - kTuple1 + 1);
      case kTuple:
        return make_tuple(count_since_mark());
      case kProtocol:
      case kFrame:
        return static_cast<void>(take(opcode == kFrame ? 8 : 1));
      default:
        throw InputError(fmt::format("its pickle holds more than plain values (opcode {:#04x})", opcode));
    }
  }

  std::string_view take(size_t count) {
    if (count > rest_.size()) throw InputError("its pickle is cut off");
    const std::string_view taken(rest_.data(), count);
    rest_.remove_prefix(count);
    return taken;
  }

  template <class Number>
  Number read() {
    Number number;
    memcpy(&number, take(sizeof number).data(), sizeof number);
    return number;
  }

  // An integer of more than 64 bits, as a thread's id may be, is cut to its low bytes.
  int64_t long_integer() {
    const std::string_view bytes = take(read<uint8_t>());
    int64_t number = !bytes.empty() && (bytes.back() & 0x80) != 0 ? -1 : 0;
    memcpy(&number, bytes.data(), std::min(bytes.size(), sizeof number));
    return number;
  }

  int64_t whole_part_of_float() {
    const auto number = std::bit_cast<double>(__builtin_bswap64(read<uint64_t>()));
    return std::isnan(number) ? 0 : static_cast<int64_t>(std::clamp(number, -0x1p62, 0x1p62));
  }

  void push(Plain value) {
    if (stack_.size() == limits::kDumpValues)
      throw InputError(fmt::format("it holds over {} values, which is the limit", limits::kDumpValues));
    stack_.push_back(value);
  }

  Plain top() const {
    if (stack_.empty()) damaged();
    return stack_.back();
  }

  // Picklers number what they remember in order, from 0 or 1.
  void remember(size_t index) {
    if (index > memo_.size() + 1 || index > limits::kDumpValues) damaged();
    if (index >= memo_.size()) memo_.resize(index + 1);
    memo_[index] = top();
  }

  void recall(size_t index) {
    if (index >= memo_.size()) damaged();
    push(memo_[index]);
  }

  void mark() {
    if (marks_.size() == limits::kDumpNesting)
      throw InputError(fmt::format("it nests over {} deep, which is the limit", limits::kDumpNesting));
    marks_.push_back(stack_.size());
  }

  size_t count_since_mark() {
    if (marks_.empty() || marks_.back() > stack_.size()) damaged();
    const size_t count = stack_.size() - marks_.back();
    marks_.pop_back();
    return count;
  }

  void fill(Kind kind, size_t count) {
    if (count >= stack_.size() || stack_[stack_.size() - count - 1].kind != kind) damaged();
    data_.append(stack_[stack_.size() - count - 1], std::span(stack_).last(count));
    stack_.resize(stack_.size() - count);
  }

  void make_tuple(size_t count) {
    if (count > stack_.size()) damaged();
    const Plain tuple = data_.make(Kind::kList);
    data_.append(tuple, std::span(stack_).last(count));
    stack_.resize(stack_.size() - count);
    push(tuple);
  }

  std::string_view rest_;
  PlainData& data_;
  std::vector<Plain> stack_;
  std::vector<Plain> memo_;
  std::vector<size_t> marks_;
};

}  // namespace

PlainData PlainData::from_pickle(std::string_view bytes) {
  PlainData data;
  data.items_.reserve(std::min(bytes.size() / 2, limits::kDumpValues));
  data.root = Unpickler(bytes, data).run();
  return data;
}

}  // namespace gputrace
