#include "tools/pack/redaction.hpp"

#include <algorithm>
#include <set>
#include <utility>

#include "analyzers/knowledge/knowledge.hpp"
#include "tracer/format/host.hpp"
#include "tracer/format/totals.hpp"

namespace gputrace {
namespace {

// In place, so that ids stay valid. What says whether code is installed stays, and so does each file's own name.
void blank_folders(std::span<char> path) {
  const std::string_view text(path.data(), path.size());
  size_t keep = text.rfind('/') + 1;
  for (const std::string_view marker : {"/lib/python3", "/site-packages/", "/dist-packages/"})
    keep = std::min(keep, text.find(marker));
  if (text.starts_with("/usr/") || text.starts_with("/lib")) return;
  for (char& letter : path.first(keep)) letter = letter == '/' ? '/' : '_';
}

}  // namespace

void redact(Trace& trace) {
  std::set<wire::Id> erased;
  for (const auto& command : trace.all<wire::Command>()) erased.insert(command.directory);
  for (const Span& span : trace.spans) {
    if (span.kind == wire::Kind::kOpenRange) erased.insert(span.name);
  }
  trace.for_each_definition([&](wire::Id id, wire::Type, std::span<char> body) {
    auto frame = trace.find<wire::PythonFrame>(id);
    if (!frame) return;
    // A report would show the blanked text as the source line.
    erased.insert(std::exchange(frame->source, 0));
    memcpy(body.data(), static_cast<wire::PythonFrame*>(&*frame), std::min(body.size(), sizeof(wire::PythonFrame)));
  });
  trace.for_each_definition([&](wire::Id id, wire::Type type, std::span<char> body) {
    if (erased.contains(id))
      std::fill(body.begin(), body.end(), '_');
    else if (type == wire::Type::kText)
      blank_folders(body);
    else if (type == wire::Type::kLibrary && body.size() > sizeof(wire::Library))
      blank_folders(body.subspan(sizeof(wire::Library)));
    else if (type == wire::Type::kCaughtExceptions && body.size() > sizeof(wire::CaughtExceptions))
      std::ranges::fill(body.subspan(sizeof(wire::CaughtExceptions)), '_');
    else if (type == wire::Type::kLink && body.size() >= sizeof(Link))
      std::ranges::fill(body.subspan(offsetof(Link, address), sizeof(Link::address)), 0);
  });
  for (Failure& failure : trace.failures) {
    failure.message = redacted_message(failure.message);
    failure.cell.clear();
  }
}

}  // namespace gputrace
