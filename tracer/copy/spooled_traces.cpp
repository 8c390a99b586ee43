#include "tracer/copy/spooled_traces.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <filesystem>

#include "tracer/copy/spool_folders.hpp"
#include "tracer/inspect/mounts.hpp"

namespace gputrace {
namespace {

namespace fs = std::filesystem;

fs::path resolved(const fs::path& path) {
  std::error_code error;
  const fs::path whole = fs::weakly_canonical(fs::absolute(path, error), error);
  return whole.has_filename() ? whole : whole.parent_path();
}

// Whether `path` covers the destination. As for ordinary traces, a folder covers those up to two levels below it.
bool is_bound_for(const std::string& destination, const std::string& path) {
  const fs::path wanted = resolved(path);
  // Another job's stalled file system must not hold up the reading of a local trace.
  if (const Mounts mounts; mounts.is_local(wanted.native()) && !mounts.is_local(destination)) return false;
  std::error_code error;
  const bool is_folder = destination.ends_with('/') || fs::is_directory(destination, error);
  fs::path place = is_folder ? resolved(destination) / "trace.bin" : resolved(destination);
  for (int level = 0; level <= 3; ++level, place = place.parent_path()) {
    if (place == wanted) return true;
  }
  return false;
}

}  // namespace

SpooledTraces::SpooledTraces() {
  for_each_spool_folder([&](const PathText& path) {
    const Descriptor folder(open_spool_folder(path.c_str()));
    if (!folder) return true;
    for_each_entry(folder.get(), [&](const char* name) {
      const Descriptor file(openat(folder.get(), name, O_RDONLY | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK));
      char start[sizeof(wire::Header)];
      wire::Header header{};
      wire::SpoolNote note{};
      if (!read_header(file.get(), header) || !read_spool_note(file.get(), note)) return true;
      memcpy(start, &header, sizeof start);
      const std::string file_path = fmt::format("{}/{}", path.view(), name);
      spooled_.push_back({{file_path, parse_header(file_path, {start, sizeof start})},
                          std::string(field_text(note.destination)),
                          note.published != 0});
      return true;
    });
    return true;
  });
}

bool SpooledTraces::any_for(const std::string& path) const {
  return std::any_of(spooled_.begin(), spooled_.end(), [&](const Spooled& spooled) {
    return !spooled.was_copied && is_bound_for(spooled.destination, path);
  });
}

void SpooledTraces::merge_into(std::vector<Source>& sources, const std::vector<std::string>& paths) const {
  for (const Spooled& spooled : spooled_) {
    const Source& original = spooled.source;
    bool has_copy = false;
    for (Source& source : sources) {
      const wire::Identity& identity = source.header.identity;
      if (identity.nonce != original.header.identity.nonce || identity.pid != original.header.identity.pid) continue;
      has_copy = true;
      if (source.pack_offset != 0 || source.make) continue;
      source.header = original.header;
      source.make = [original, copy = source](Tail tail) {
        try {
          return original.read(tail);
        } catch (const InputError&) {
          // The copier has finished meanwhile, and removed it.
          return copy.read(tail);
        }
      };
    }
    const auto is_wanted = [&](const std::string& path) { return is_bound_for(spooled.destination, path); };
    if (has_copy || spooled.was_copied || std::none_of(paths.begin(), paths.end(), is_wanted)) continue;
    // Held open, because by the time it is read the copier may have removed it.
    const auto file = std::make_shared<Descriptor>(open(original.path.c_str(), O_RDONLY | O_CLOEXEC));
    if (!*file) continue;
    sources.push_back(original);
    // The named file may still be an earlier run's.
    sources.back().named = std::any_of(paths.begin(), paths.end(), [&](const std::string& path) {
      std::error_code error;
      return !fs::is_directory(path, error) && is_wanted(path);
    });
    sources.back().make = [file, original](Tail tail) {
      Trace trace = Source{fmt::format("/proc/self/fd/{}", file->get()), original.header}.read(tail);
      trace.path = original.path;
      return trace;
    };
  }
}

}  // namespace gputrace
