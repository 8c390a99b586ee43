#include "tools/commands/kernel.hpp"

#include "tools/check/python_environment.hpp"
#include "tools/commands/preload.hpp"
#include "tools/report/json.hpp"
#include "tools/report/report.hpp"
#include "tools/report/terminal.hpp"

namespace gputrace {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kMagicSource =
#include "notebook_magic.inc"
    ;
constexpr const char* kMagicFile = "gputrace_magic.py";

fs::path jupyter_folder(const std::string& prefix) {
  if (!prefix.empty()) return fs::path(prefix) / "share/jupyter";
  if (fs::path folder = variable_text("JUPYTER_DATA_DIR"); !folder.empty()) return folder;
  if (const fs::path data = variable_text("XDG_DATA_HOME"); !data.empty()) return data / "jupyter";
  if (const fs::path home = variable_text("HOME"); !home.empty()) return home / ".local/share/jupyter";
  throw InputError("HOME is not set; say where the kernel goes with --prefix");
}

struct Interpreter {
  std::string executable;
  std::string version;
};

Interpreter interpreter_with_ipykernel(const std::string& python) {
  if (python.empty()) throw InputError("no Python environment is active; activate one, or give --python");
  const std::string output = python_output(python, R"(
import importlib.util, sys
print('\n%s\n%d.%d\n%s' % (sys.executable, *sys.version_info[:2], bool(importlib.util.find_spec('ipykernel'))), end='')
)");
  // From the end, since a site's start-up code may print too.
  std::string_view rest = output;
  const auto last_line = [&] {
    const size_t start = rest.rfind('\n');
    return std::string(slice(std::exchange(rest, slice(rest, 0, start)), start + 1));
  };
  const std::string has_ipykernel = last_line(), version = last_line(), executable = last_line();
  if (has_ipykernel == "False")
    throw InputError(fmt::format("{0} has no ipykernel; install it with: {0} -m pip install ipykernel", executable));
  if (has_ipykernel != "True") throw InputError(fmt::format("{} does not run as a Python 3 interpreter", python));
  return {executable, version};
}

Json kernel_spec(const Interpreter& python, const fs::path& folder, const std::string& display_name) {
  Json environment = Json::object();
  for (const auto& [name, value] : preload_variables()) environment[name] = value;
  // Unlike an extension, this needs no change to the kernel's import path. A JSON string is a Python string too.
  const std::string load_magic = fmt::format(
      "--IPKernelApp.code_to_run=__import__('runpy').run_path({})['load_ipython_extension'](get_ipython(), {})",
      Json((folder / kMagicFile).native()).dump(), Json(fs::read_symlink("/proc/self/exe").native()).dump());
  return {{"argv", {python.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}", load_magic}},
          {"display_name", display_name},
          {"language", "python"},
          {"env", environment},
          {"metadata", {{"debugger", true}}}};
}

}  // namespace

int kernel_install_command(const KernelOptions& options) {
  const std::string& name = options.name;
  if (name.empty() || name[0] == '.' ||
      name.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789._-") != std::string::npos) {
    throw InputError(fmt::format(
        "`{}` cannot name a kernel: use lower-case letters, digits and ._-, and --display-name for the menu", name));
  }
  const Interpreter python = interpreter_with_ipykernel(options.python.empty() ? active_python() : options.python);
  const fs::path folder = fs::absolute(jupyter_folder(options.prefix)) / "kernels" / name;
  const std::string display_name =
      options.display_name.empty() ? fmt::format("Python {} (gputrace)", python.version) : options.display_name;
  const std::string spec = json_text(kernel_spec(python, folder, display_name), 1);

  std::error_code error;
  const bool replaces = fs::exists(folder / "kernel.json", error);
  if (replaces && !fs::exists(folder / kMagicFile, error))
    throw InputError(fmt::format("{} is a kernel that gputrace did not make; choose another --name", folder.native()));
  fs::create_directories(folder, error);
  if (error) throw InputError(fmt::format("cannot make {}: {}", folder.native(), error.message()));
  write_output(folder / kMagicFile, kMagicSource);
  write_output(folder / "kernel.json", spec);
  write_output(
      "", fmt::format("{} {}, which runs {}\nChoose \"{}\" in Jupyter. When a cell fails, run %gputrace in the "
                      "next one.\n",
                      replaces ? "replaced" : "installed", printable(folder.native()), printable(python.executable),
                      printable(display_name)));
  return kClean;
}

}  // namespace gputrace
