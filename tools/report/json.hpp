// JSON as all commands write it.
#pragma once

#include <nlohmann/json.hpp>

#include "tools/report/verdict.hpp"

namespace gputrace {

using Json = nlohmann::ordered_json;

Json to_json(const Facts& facts);
Json to_json(const Device& device);
// Null if there is no frame.
Json location_json(const Process& process, const std::optional<Frame>& frame, Locator& locator);
// The fields that every document starts with.
Json document_head();

template <class T>
Json or_null(const std::optional<T>& value) {
  return value ? Json(*value) : Json();
}
inline Json or_null(std::string_view text) { return text.empty() ? Json() : Json(text); }

// The frame that all reports share, around the fields of `subject`. Findings that have a place need a locator.
Json document_json(const Verdict& verdict, const Json& subject, Locator* locator = nullptr, bool full_stacks = false);

// Valid for any bytes, and pure ASCII, so that no terminal acts on it.
std::string json_text(const Json& value, int indent);

}  // namespace gputrace
