#include "tracer/reader/pack.hpp"

#include <algorithm>

#include <sys/stat.h>
#include "analyzers/sources/trace.hpp"
#include "tools/commands/commands.hpp"
#include "tools/pack/embedding.hpp"
#include "tools/pack/redaction.hpp"
#include "tools/pack/slurm_stops.hpp"
#include "tools/report/other_runs.hpp"
#include "tools/report/terminal.hpp"
#include "tools/watch/sightings.hpp"
#include "tracer/writer/run_identity.hpp"
#include "tracer/writer/settings.hpp"
#include "tracer/writer/trace_folder.hpp"

namespace gputrace {
namespace {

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
void replace_file(const std::string& path, std::string_view content, std::string_view host, bool must_last) {
  // A pipe or a device is written to, never replaced.
  if (std::error_code error; std::filesystem::is_other(path, error)) {
    if (must_last) throw InputError(fmt::format("{} is no regular file, so --remove would lose the traces", path));
    return write_output(path, content);
  }
  const std::string unfinished =
      std::filesystem::path(path).replace_filename(fmt::format(".gputrace-pack-{}-{}", host, getpid()));
  unlink(unfinished.c_str());
  // In a shared folder, someone may have put a link there.
  const int created = open(unfinished.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
  // Some file systems have no modes, and the pack is still of use there.
  if (created >= 0) fchmod(created, pack_mode());
  FILE* file = created >= 0 ? fdopen(created, "wb") : nullptr;
  bool written = file != nullptr && fwrite(content.data(), 1, content.size(), file) == content.size();
  if (written && must_last) written = fflush(file) == 0 && fsync(created) == 0;
  if (file != nullptr && fclose(file) == 0 && written && rename(unfinished.c_str(), path.c_str()) == 0) return;
  const int error = errno;
  unlink(unfinished.c_str());
  throw InputError(fmt::format("cannot write {}: {}", path, strerror(error)));
}

bool is_long_enough(Trace end) { return !import_trace(std::move(end), {0, 0, 64, 0})->provenance.wants_earlier_calls; }

// A process that may be alive has more to record than the pack holds.
void remove_if_over(const Source& source, Liveness when_packed) {
  if (source.pack_offset != 0 || source.make || when_packed != Liveness::kEnded) return;
  const std::filesystem::path path(source.path);
  const Descriptor folder(
      open(path.has_parent_path() ? path.parent_path().c_str() : ".", O_PATH | O_DIRECTORY | O_CLOEXEC));
  // A new run may have taken the name since.
  if (wire::Header header; read_header_at(folder.get(), path.filename().c_str(), header) &&
                           header.identity.nonce == source.header.identity.nonce)
    remove_trace(folder.get(), path.filename().c_str(), header.identity.nonce);
}

std::vector<Source> sources_to_pack(const PackOptions& options) {
  if (!options.all_runs) {
    Selection selection = select(options.choice);
    mention_other_runs(selection);
    say_left_out(selection.unreadable);
    return std::move(options.choice.attempt ? selection.sources : selection.all_sources);
  }
  Catalogue catalogue = catalogue_of(options.choice);
  say_left_out(catalogue.unreadable);
  std::vector<Source> sources;
  for (Run& run : catalogue.runs) std::ranges::move(run.sources, std::back_inserter(sources));
  return sources;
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

  std::vector<std::string> paths;
  std::ranges::transform(sources, std::back_inserter(paths), &Source::path);
  const SlurmStops stops(options.slurm_output, sources);
  std::vector<std::string> entries(sources.size());
  std::vector<Liveness> liveness(sources.size(), Liveness::kUnknown);
  const std::vector<std::string> problems = read_in_parallel("packing", paths, [&](size_t index) {
    Trace trace = sources[index].read(sources[index].pack_offset != 0 ? Tail{} : kPackedTail);
    // A long hang can fill that much with a watchdog's polls.
    if (trace.has(wire::kIsShortened) && !outlasts_gpu_queue(trace)) trace = sources[index].read();
    add_sighting(trace, sources[index].path);
    stops.add_to(trace);
    embed_source_blocks(trace);
    if (options.redact)
      redact(trace);
    else
      embed_source_lines(trace);
    entries[index] = pack_entry(trace, is_long_enough);
    liveness[index] = trace.liveness;
  });
  std::erase(entries, "");
  if (entries.empty()) throw InputError(problems.front());
  std::string pack = pack_start(entries.size());
  for (const std::string& entry : entries) pack += entry;
  replace_file(path, pack, field_text(here.host), options.removes);
  for (size_t index = 0; options.removes && index < sources.size(); ++index)
    remove_if_over(sources[index], liveness[index]);
  say_left_out(problems);
  const std::string runs =
      options.all_runs ? "all runs" : fmt::format("run {}", field_text(sources.front().header.identity.run_id));
  return fmt::format("{}: {} of {}, {}", path, counted(entries.size(), "process", "processes"), runs,
                     byte_size(pack.size()));
}

int pack_command(const PackOptions& options) {
  wire::Identity here{};
  identify_machine(here);
  identify_rank(here);
  // Under srun or mpirun, one task on each node packs that node's traces, also where all nodes share the folder.
  const bool per_node = has_rank_variable() && here.world_size > 1;
  if (per_node && here.local_rank > 0) return kClean;
  std::vector<Source> sources = sources_to_pack(options);
  const std::string run(field_text(sources.front().header.identity.run_id));
  if (per_node)
    std::erase_if(sources, [&](const Source& source) {
      return field_text(source.header.identity.host) != field_text(here.host);
    });
  if (sources.empty()) throw InputError(fmt::format("run {} has no trace from {}", run, here.host));

  write_output("", printable("wrote " + write_pack(sources, options, per_node)) + '\n');
  return kClean;
}

}  // namespace gputrace
