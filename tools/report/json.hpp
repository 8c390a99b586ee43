// JSON as all commands write it.
#pragma once

#include <nlohmann/json.hpp>

#include "analyzers/finding.hpp"

namespace gputrace {

using Json = nlohmann::ordered_json;

Json to_json(const Facts& facts);
Json to_json(const wire::Device& device);

// Valid for any bytes, and pure ASCII, so that no terminal acts on it.
std::string json_text(const Json& value, int indent);

}  // namespace gputrace
