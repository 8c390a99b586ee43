#include "tools/pack/embedding.hpp"

#include "analyzers/knowledge/installed_code.hpp"
#include "analyzers/sources/trace_view.hpp"
#include "tools/attach/additions.hpp"
#include "tools/report/source_locator.hpp"
#include "tracer/format/names.hpp"
#include "tracer/format/snapshot.hpp"
#include "tracer/format/totals.hpp"

namespace gputrace {

void embed_source_lines(Trace& trace) {
  SourceLocator locator({});
  const Process process = TraceView(trace).process;
  std::string additions;
  std::map<std::pair<wire::Id, int>, wire::Id> ids;
  const size_t start = wire::align8(trace.definitions.size());
  trace.for_each_definition([&](wire::Id id, wire::Type, std::span<char> body) {
    auto frame = trace.find<wire::PythonFrame>(id);
    if (!frame || frame->source != 0 || !locator.is_users(trace.text(frame->file))) return;
    const auto [known, is_new] = ids.try_emplace({frame->file, frame->line}, 0);
    if (const std::string line =
            is_new ? locator.source_line(process, {.file = std::string(trace.text(frame->file)), .line = frame->line})
                   : "";
        !line.empty()) {
      known->second = (start + additions.size()) / 8;
      const wire::Definition head{static_cast<uint32_t>(sizeof head + line.size()), wire::Type::kText};
      additions.append(reinterpret_cast<const char*>(&head), sizeof head)
          .append(line)
          .resize(wire::align8(additions.size()));
    }
    frame->source = known->second;
    memcpy(body.data(), static_cast<wire::PythonFrame*>(&*frame), sizeof(wire::PythonFrame));
  });
  trace.add_definitions(additions);
}

void embed_source_blocks(Trace& trace) {
  if (!trace.all<wire::SourceBlock>().empty()) return;
  SourceLocator locator({});
  const Process process = TraceView(trace).process;
  std::set<wire::Id> stacks;
  for (const auto& total : trace.all<wire::CollectiveSite>()) stacks.insert(total.site.python);
  if (stacks.empty() && trace.collectives.empty()) return;
  for (const auto& total : trace.all<wire::CaughtExceptions>()) stacks.insert(total.traceback);
  for (const auto& thread : trace.all<wire::ThreadStack>()) stacks.insert(thread.site.python);
  for (const Event* event : trace.collectives) stacks.insert(event->site.python);
  for (const Event* event : std::span(trace.calls).last(std::min<size_t>(trace.calls.size(), 64)))
    stacks.insert(event->site.python);
  Additions additions(trace);
  for (const wire::Id stack : stacks) {
    for (const Frame& frame : process.stacks.python(stack)) {
      if (is_framework(frame.file)) continue;
      for (const SourceBlock& block : locator.blocks_around(process, frame))
        additions.define(wire::SourceBlock{{}, trace.find<wire::PythonFrame>(frame.id)->file, block});
    }
  }
  trace.add_definitions(additions.bytes);
}

}  // namespace gputrace
