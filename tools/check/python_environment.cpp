#include "tools/check/python_environment.hpp"

#include <spawn.h>
#include <sys/wait.h>

#include <filesystem>

#include "tracer/reader/trace.hpp"

namespace gputrace {
namespace {

namespace fs = std::filesystem;

std::string python_in(const fs::path& folder) {
  for (const char* name : {"python", "python3"}) {
    if (access((folder / name).c_str(), X_OK) == 0) return fs::absolute(folder / name);
  }
  return "";
}

std::string python_on_path() {
  for (std::string_view search = variable_text("PATH"); !search.empty();) {
    const std::string_view folder = take_until(search, ':');
    if (std::string python = python_in(folder.empty() ? "." : folder); !python.empty()) return python;
  }
  return "";
}

// Empty for the system's Python.
fs::path active_prefix() {
  std::error_code error;
  for (const char* name : {"VIRTUAL_ENV", "CONDA_PREFIX"}) {
    if (fs::is_directory(variable_text(name), error)) return variable_text(name);
  }
  for (const fs::path& program : {fs::path(python_on_path()), fs::read_symlink("/proc/self/exe", error)}) {
    fs::path prefix = program.parent_path().parent_path();
    const auto has = [&](const char* name) { return !prefix.empty() && fs::exists(prefix / name, error); };
    // pipx and uv give a tool an environment of its own, which is not the user's.
    if (has("pyvenv.cfg") && !has("pipx_metadata.json") && !has("uv-receipt.toml")) return prefix;
  }
  return {};
}

}  // namespace

std::string active_python() {
  const fs::path prefix = active_prefix();
  return prefix.empty() ? python_on_path() : python_in(prefix / "bin");
}

std::string python_output(const std::string& python, const char* program) {
  int ends[2];
  if (pipe2(ends, O_CLOEXEC) != 0) return "";
  const Descriptor reader(ends[0]);
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, ends[1], STDOUT_FILENO);
  const char* arguments[] = {python.c_str(), "-c", program, nullptr};
  pid_t child = 0;
  const int error = posix_spawnp(&child, python.c_str(), &actions, nullptr, const_cast<char**>(arguments), environ);
  posix_spawn_file_actions_destroy(&actions);
  close(ends[1]);
  if (error != 0) return "";
  std::string output;
  char buffer[4096];
  for (ssize_t size = 0; (size = read(reader.get(), buffer, sizeof buffer)) > 0;) output.append(buffer, size);
  int status = 0;
  waitpid(child, &status, 0);
  return status == 0 ? output : "";
}

std::vector<std::string> active_folders() {
  std::vector<std::string> folders;
  if (const fs::path prefix = active_prefix(); !prefix.empty()) folders.push_back(prefix);
  // Only the interpreter knows about user, system and editable packages. The standard library has no device code.
  const std::string listing = python_output(active_python(), R"(
import sys
del sys.path[:sys.path[0] == '']
import os
standard = os.path.dirname(os.__file__)
print('\n'.join(p for p in sys.path if p not in (standard, os.path.join(standard, 'lib-dynload'))))
)");
  for (std::string_view lines = listing; !lines.empty();) {
    const fs::path folder = take_until(lines, '\n');
    if (std::error_code error; folder.is_absolute() && fs::is_directory(folder, error)) folders.push_back(folder);
  }
  if (folders.empty()) {
    throw InputError(
        "no Python environment is active; activate one, or give a library, an executable, a wheel or a folder");
  }
  return folders;
}

}  // namespace gputrace
