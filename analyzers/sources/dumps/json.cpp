#include <fmt/core.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "analyzers/sources/dumps/plain_data.hpp"
#include "tracer/reader/limits.hpp"
#include "tracer/values/input_error.hpp"

namespace gputrace {
namespace {

class Builder : public nlohmann::json::json_sax_t {
 public:
  explicit Builder(PlainData& data) : data_(data) {}

  bool null() override { return add({}); }
  bool boolean(bool value) override { return add(Plain::of(value ? 1 : 0)); }
  bool number_integer(int64_t value) override { return add(Plain::of(value)); }
  bool number_unsigned(uint64_t value) override { return add(Plain::of(static_cast<int64_t>(value))); }
  bool number_float(double value, const std::string&) override {
    return add(Plain::of(static_cast<int64_t>(std::clamp(value, -0x1p62, 0x1p62))));
  }
  bool string(std::string& value) override { return add(data_.keep(value)); }
  bool key(std::string& value) override { return string(value); }
  bool binary(binary_t&) override { return false; }
  bool start_object(size_t) override { return open(); }
  bool start_array(size_t) override { return open(); }
  bool end_object() override { return close(Plain::Kind::kDictionary); }
  bool end_array() override { return close(Plain::Kind::kList); }
  bool parse_error(size_t position, const std::string&, const nlohmann::json::exception&) override {
    throw InputError(fmt::format("its JSON is cut off or damaged at byte {}", position));
  }

 private:
  bool add(Plain value) {
    if (pending_.size() > limits::kDumpValues)
      throw InputError(fmt::format("it holds over {} values, which is the limit", limits::kDumpValues));
    pending_.push_back(data_.root = value);
    return true;
  }
  bool open() {
    if (starts_.size() == limits::kDumpNesting)
      throw InputError(fmt::format("it nests over {} deep, which is the limit", limits::kDumpNesting));
    starts_.push_back(pending_.size());
    return true;
  }
  bool close(Plain::Kind kind) {
    const Plain container = data_.make(kind);
    data_.append(container, std::span(pending_).subspan(starts_.back()));
    pending_.resize(starts_.back());
    starts_.pop_back();
    return add(container);
  }

  PlainData& data_;
  std::vector<Plain> pending_;
  std::vector<size_t> starts_;
};

}  // namespace

PlainData PlainData::from_json(std::string_view text) {
  PlainData data;
  Builder builder(data);
  nlohmann::json::sax_parse(text, &builder);
  return data;
}

}  // namespace gputrace
