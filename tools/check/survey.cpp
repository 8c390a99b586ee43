#include "tools/check/survey.hpp"

#include <fmt/core.h>
#include <sys/stat.h>

#include <algorithm>
#include <set>

#include "analyzers/check/support.hpp"
#include "tools/check/binary.hpp"
#include "tools/check/frameworks.hpp"
#include "tools/check/owners.hpp"
#include "tools/check/wheel.hpp"
#include "tools/report/terminal.hpp"
#include "tracer/format/text.hpp"
#include "tracer/values/input_error.hpp"

namespace gputrace {
namespace {

namespace fs = std::filesystem;

// Files are chosen by name, since opening each one in an environment would take minutes on a network file system.
// Objects, static libraries and loose cubins are left out, since nothing runs them as they are.
bool is_library_name(std::string_view name) { return name.ends_with(".so") || contains(name, ".so."); }
bool is_program_name(std::string_view name) {
  return !contains(name, ".") || name.ends_with(".out") || name.ends_with(".x") || name.ends_with(".exe") ||
         name.ends_with(".bin");
}

FileTree tree_of(const Wheel& wheel) {
  return {[&wheel](const fs::path& folder) {
            const std::string prefix = folder.empty() ? "" : folder.native() + '/';
            std::vector<std::string> names;
            for (auto entry = wheel.entries().lower_bound(prefix);
                 entry != wheel.entries().end() && entry->first.starts_with(prefix); ++entry)
              names.push_back(entry->first.substr(prefix.size()));
            return names;
          },
          [&wheel](const fs::path& file) {
            const auto entry = wheel.entries().find(file);
            return entry == wheel.entries().end() ? "" : std::string(wheel.open(entry->second)->view(0, 8192));
          }};
}

class Surveyor {
 public:
  void add_path(const fs::path& path) {
    std::error_code error;
    if (fs::status(path, error).type() == fs::file_type::not_found)
      throw InputError(
          fmt::format("there is no {}; give a library, an executable, a wheel or a folder", path.native()));
    try {
      if (fs::is_directory(path, error))
        add_folder(path, path);
      else if (!add_file(path, {path.filename()}, false))
        throw InputError(
            "it is not a library, an executable or a wheel. For a script, check its environment: give no path");
    } catch (const InputError& problem) {
      throw InputError(fmt::format("cannot check {}: {}", path.native(), problem.what()));
    }
  }

  Survey finish() {
    std::stable_sort(found_.packages.begin(), found_.packages.end(),
                     [](const Package& a, const Package& b) { return a.name < b.name; });
    return std::move(found_);
  }

 private:
  bool is_new(const fs::path& path) {
    struct stat status {};
    return stat(path.c_str(), &status) != 0 || seen_.emplace(status.st_dev, status.st_ino).second;
  }

  template <class Work>
  void or_note_unreadable(const std::string& path, Work work) {
    try {
      work();
    } catch (const InputError& problem) {
      found_.unreadable.push_back(fmt::format("{}: {}", path, problem.what()));
    }
  }

  void add_framework(std::optional<CpuOnlyBuild> build) {
    // Several files identify one build, in conda even in two folders, so list each framework once.
    const auto is_same = [&](const CpuOnlyBuild& other) { return other.framework == build->framework; };
    if (build && std::none_of(found_.cpu_only.begin(), found_.cpu_only.end(), is_same))
      found_.cpu_only.push_back(*build);
  }

  void add_folder(const fs::path& folder, const fs::path& top) {
    if (!is_new(folder)) return;
    std::error_code error, ignored;
    std::vector<fs::directory_entry> entries;
    for (fs::directory_iterator entry(folder, error), end; !error && entry != end; entry.increment(error))
      entries.push_back(*entry);
    if (error) throw InputError(error.message());
    // Real files first, so that a library is known by its own name.
    std::sort(entries.begin(), entries.end(), [&](const auto& a, const auto& b) {
      return a.is_symlink(ignored) != b.is_symlink(ignored) ? b.is_symlink(ignored) : a < b;
    });
    for (const fs::directory_entry& entry : entries) {
      const fs::path& path = entry.path();
      const std::string name = path.filename();
      or_note_unreadable(path, [&] {
        if (entry.is_directory(ignored)) {
          // conda's base environment contains the other environments and the package cache, which are skipped.
          const bool is_foreign = (name == "envs" || name == "pkgs") && fs::exists(folder / "conda-meta", ignored);
          if (!entry.is_symlink(ignored) && !is_foreign && name != "__pycache__" && name != ".git")
            add_folder(path, top);
        } else if (is_library_name(name) || name.ends_with(".whl") ||
                   (is_program_name(name) && access(path.c_str(), X_OK) == 0)) {
          if (entry.is_regular_file(ignored)) add_file(path, {path.lexically_relative(top)}, true);
        } else if (marks_framework(path.native())) {
          add_framework(cpu_only_build_of(path, disk()));
        }
      });
    }
  }

  // False if it is of no kind that holds device code. `package` is what it is called if it has no owner.
  bool add_file(const fs::path& path, const Package& package, bool look_for_owner) {
    if (!is_new(path)) return true;
    FileBytes bytes(path);
    if (is_zip(bytes) && (!look_for_owner || path.extension() == ".whl")) return add_wheel(path, Wheel(bytes)), true;
    if (path.extension() == ".whl") throw InputError("it is not a zip archive; download it again");
    if (marks_framework(path.native())) {
      std::error_code error;
      add_framework(cpu_only_build_of(fs::weakly_canonical(path, error), disk()));
    }
    std::optional<Binary> binary = read_binary(path, bytes);
    if (!binary || modules_with_kernels(*binary) == 0) return binary.has_value();
    const std::optional<Package> owner = look_for_owner ? owners_.owner_of(path) : std::nullopt;
    const size_t next = found_.packages.size();
    const size_t index =
        owner ? installed_.try_emplace(owner->label() + '@' + installation_of(path), next).first->second : next;
    if (index == next) found_.packages.push_back(owner.value_or(package));
    found_.packages[index].binaries.push_back(std::move(*binary));
    return true;
  }

  // Two environments may hold different builds of one version.
  static std::string installation_of(const fs::path& path) {
    const size_t end = path.native().rfind("-packages/");
    return end == std::string::npos ? "" : path.native().substr(0, end);
  }

  void add_wheel(const fs::path& path, const Wheel& wheel) {
    Package package = package_named(path.filename().native());
    ProgressLine progress("unpacking file", wheel.entries().size());
    size_t done = 0;
    for (const auto& item : wheel.entries()) {
      const std::string& name = item.first;
      const Wheel::Entry& entry = item.second;
      progress.show(++done);
      const std::string inside = fmt::format("{}/{}", path.native(), name);
      or_note_unreadable(inside, [&] {
        if (auto build = marks_framework(name) ? cpu_only_build_of(name, tree_of(wheel)) : std::nullopt) {
          build->folder = path;
          add_framework(build);
        }
        if (!is_library_name(base_name(name)) && !(is_program_name(base_name(name)) && entry.is_executable)) return;
        std::optional<Binary> binary = read_binary(inside, *wheel.open(entry));
        if (binary && modules_with_kernels(*binary) != 0) package.binaries.push_back(std::move(*binary));
      });
    }
    if (!package.binaries.empty()) found_.packages.push_back(std::move(package));
  }

  Survey found_;
  Owners owners_;
  std::set<std::pair<dev_t, ino_t>> seen_;
  std::map<std::string, size_t> installed_;  // Index into the packages.
};

}  // namespace

Survey survey(const std::vector<std::string>& paths) {
  Surveyor surveyor;
  for (const std::string& path : paths) surveyor.add_path(path);
  return surveyor.finish();
}

}  // namespace gputrace
