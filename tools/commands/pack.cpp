#include "tracer/reader/pack.hpp"

#include <algorithm>

#include <sys/stat.h>
#include "analyzers/knowledge/installed_code.hpp"
#include "analyzers/knowledge/knowledge.hpp"
#include "analyzers/sources/trace_view.hpp"
#include "tools/attach/additions.hpp"
#include "tools/commands/commands.hpp"
#include "tools/report/other_runs.hpp"
#include "tools/report/terminal.hpp"
#include "tools/watch/sightings.hpp"
#include "tracer/format/host.hpp"
#include "tracer/format/names.hpp"
#include "tracer/format/snapshot.hpp"
#include "tracer/format/totals.hpp"
#include "tracer/writer/run_identity.hpp"
#include "tracer/writer/settings.hpp"

namespace gputrace {
namespace {

// The reader of a pack may not have the sources, so the user's own lines travel with it.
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

// So do the loops and branches around the frames that say why ranks part. These hold no text.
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

// In place, so that ids stay valid. What says whether code is installed stays, and so does each file's own name.
void blank_folders(std::span<char> path) {
  const std::string_view text(path.data(), path.size());
  size_t keep = text.rfind('/') + 1;
  for (const std::string_view marker : {"/lib/python3", "/site-packages/", "/dist-packages/"})
    keep = std::min(keep, text.find(marker));
  if (text.starts_with("/usr/") || text.starts_with("/lib")) return;
  for (char& letter : path.first(keep)) letter = letter == '/' ? '/' : '_';
}

void redact(Trace& trace) {
  std::set<wire::Id> erased;
  for (const auto& command : trace.all<wire::Command>()) erased.insert(command.directory);
  for (const Span& span : trace.spans) {
    if (span.kind == wire::Kind::kOpenRange) erased.insert(span.name);
  }
  trace.for_each_definition([&](wire::Id id, wire::Type, std::span<char>) {
    if (const auto frame = trace.find<wire::PythonFrame>(id)) erased.insert(frame->source);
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

void say_left_out(const std::vector<std::string>& problems) {
  for (const std::string& problem : problems)
    fputs(fmt::format("gputrace: left out: {}\n", printable(problem)).c_str(), stderr);
}

// A pack holds the same messages and source lines as its traces, so it is as private as they are.
mode_t pack_mode() {
  const Settings settings = read_settings();
  if (contains(settings.complaint.view(), "GPUTRACE_MODE"))
    fputs(fmt::format("gputrace: {}\n", printable(settings.complaint.view())).c_str(), stderr);
  return settings.file_mode;
}

// The old pack may be the input, so it is replaced only by a whole new one.
void replace_file(const std::string& path, std::string_view content, std::string_view host) {
  // A pipe or a device is written to, never replaced.
  if (std::error_code error; std::filesystem::is_other(path, error)) return write_output(path, content);
  const std::string unfinished =
      std::filesystem::path(path).replace_filename(fmt::format(".gputrace-pack-{}-{}", host, getpid()));
  unlink(unfinished.c_str());
  // In a shared folder, someone may have put a link there.
  const int created = open(unfinished.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
  // Some file systems have no modes, and the pack is still of use there.
  if (created >= 0) fchmod(created, pack_mode());
  FILE* file = created >= 0 ? fdopen(created, "wb") : nullptr;
  const bool written = file != nullptr && fwrite(content.data(), 1, content.size(), file) == content.size();
  if (file != nullptr && fclose(file) == 0 && written && rename(unfinished.c_str(), path.c_str()) == 0) return;
  const int error = errno;
  unlink(unfinished.c_str());
  throw InputError(fmt::format("cannot write {}: {}", path, strerror(error)));
}

}  // namespace

std::string write_pack(const std::vector<Source>& sources, const PackOptions& options, bool per_node) {
  wire::Identity here{};
  identify_machine(here);
  std::string path = options.output.empty() ? "." : options.output;
  if (std::error_code error; path.ends_with('/') || std::filesystem::is_directory(path, error)) {
    std::filesystem::create_directories(path, error);
    path = std::filesystem::path(path) / (per_node ? "trace.%h.pack" : "trace.pack");
  }
  if (per_node && !contains(path, "%h"))
    throw InputError("each node writes its own pack, so --output must be a folder or contain %h");
  if (const size_t at = path.find("%h"); at != std::string::npos) path.replace(at, 2, field_text(here.host));
  refuse_to_overwrite_trace(path, true);

  std::vector<std::string> entries(sources.size());
  const std::vector<std::string> problems = read_each(sources, [&](size_t index, Trace trace) {
    add_sighting(trace, sources[index].path);
    embed_source_blocks(trace);
    if (options.redact)
      redact(trace);
    else
      embed_source_lines(trace);
    entries[index] = pack_entry(trace);
  });
  std::erase(entries, "");
  if (entries.empty()) throw InputError(problems.front());
  std::string pack = pack_start(entries.size());
  for (const std::string& entry : entries) pack += entry;
  replace_file(path, pack, field_text(here.host));
  say_left_out(problems);
  return fmt::format("{}: {} of run {}, {}", path, counted(entries.size(), "process", "processes"),
                     field_text(sources.front().header.identity.run_id), byte_size(pack.size()));
}

int pack_command(const PackOptions& options) {
  wire::Identity here{};
  identify_machine(here);
  identify_rank(here);
  // Under srun or mpirun, one task on each node packs that node's traces, also where all nodes share the folder.
  const bool per_node = has_rank_variable() && here.world_size > 1;
  if (per_node && here.local_rank > 0) return kClean;
  Selection selection = select(options.choice);
  mention_other_runs(selection);
  std::vector<Source>& sources = options.choice.attempt ? selection.sources : selection.all_sources;
  if (per_node)
    std::erase_if(sources, [&](const Source& source) {
      return field_text(source.header.identity.host) != field_text(here.host);
    });
  if (sources.empty()) throw InputError(fmt::format("run {} has no trace from {}", selection.run, here.host));

  say_left_out(selection.unreadable);
  write_output("", printable("wrote " + write_pack(sources, options, per_node)) + '\n');
  return kClean;
}

}  // namespace gputrace
