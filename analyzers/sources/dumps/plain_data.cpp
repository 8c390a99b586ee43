#include "analyzers/sources/dumps/plain_data.hpp"

#include <fmt/core.h>

#include "tracer/format/text.hpp"
#include "tracer/reader/limits.hpp"
#include "tracer/values/input_error.hpp"

namespace gputrace {
namespace {

void require_room(size_t values) {
  if (values > limits::kDumpValues)
    throw InputError(fmt::format("it holds over {} values, which is the limit", limits::kDumpValues));
}

}  // namespace

int64_t Plain::number(int64_t otherwise) const {
  return kind == Kind::kInteger ? integer : parse_integer<int64_t>(text()).value_or(otherwise);
}

std::span<const Plain> PlainData::items(Plain value) const {
  if (!value.is_container()) return {};
  const Container& container = containers_[value.container];
  return std::span(items_).subspan(container.start, container.size);
}

Plain PlainData::find(Plain dictionary, std::string_view key) const {
  Plain found;
  for_each_field(dictionary, [&](Plain name, Plain value) {
    if (name.text() == key) found = value;
  });
  return found;
}

Plain PlainData::make(Plain::Kind kind) {
  require_room(containers_.size());
  Plain value{kind};
  value.container = containers_.size();
  containers_.emplace_back();
  return value;
}

// Most containers are filled at once. One that grows later moves to the end, with room to spare.
void PlainData::append(Plain container, std::span<const Plain> more) {
  Container& own = containers_[container.container];
  if (own.size + more.size() > own.room) {
    const size_t start = items_.size(), room = 2 * size_t{own.size} + more.size();
    require_room(start + room);
    items_.resize(start + room);
    std::copy_n(items_.data() + own.start, own.size, items_.data() + start);
    own.start = start;
    own.room = room;
  }
  std::ranges::copy(more, items_.data() + own.start + own.size);
  own.size += more.size();
}

}  // namespace gputrace
