#include "tools/commands/preload.hpp"

#include "tools/commands/commands.hpp"
#include "tools/report/terminal.hpp"

namespace gputrace {
namespace {

namespace fs = std::filesystem;

std::string with_entry(std::string_view name, std::string_view entry) {
  const std::string_view existing = variable_text(name);
  return fmt::format("{}{}{}", existing, existing.empty() ? "" : ":", entry);
}

}  // namespace

std::string shim_path() {
  const fs::path prefix = fs::read_symlink("/proc/self/exe").parent_path().parent_path();
  // The second is all that `pip install --target` keeps.
  for (const char* place : {"lib/libgputrace.so", "libexec/gputrace/libgputrace.so"}) {
    if (std::error_code error; fs::exists(prefix / place, error)) return prefix / place;
  }
  throw InputError(
      fmt::format("{} is missing; install gputrace again, and link to its commands instead of copying them",
                  (prefix / "lib/libgputrace.so").native()));
}

std::map<std::string, std::string> preload_variables() {
  const fs::path shim = shim_path();
  if (const std::string existing(variable_text("LD_PRELOAD")); contains(existing, "libgputrace.so"))
    return {{"LD_PRELOAD", existing}};
  if (contains(shim.native(), ":")) {
    throw InputError(
        fmt::format("the loader cannot preload {}; install gputrace in a folder without a colon", shim.native()));
  }
  if (!contains(shim.native(), " ")) return {{"LD_PRELOAD", with_entry("LD_PRELOAD", shim.native())}};
  // The loader splits LD_PRELOAD at spaces, but finds a bare name through its search path.
  return {{"LD_PRELOAD", with_entry("LD_PRELOAD", shim.filename().native())},
          {"LD_LIBRARY_PATH", with_entry("LD_LIBRARY_PATH", shim.parent_path().native())}};
}

// A shared AddressSanitizer runtime refuses to start unless it is the first library, in case an earlier one replaces
// the allocator. The shim does not.
std::string address_sanitizer_options() {
  constexpr std::string_view kAnyOrder = "verify_asan_link_order=0";
  const std::string_view own = variable_text("ASAN_OPTIONS");
  if (contains(own, kAnyOrder)) return std::string(own);
  return fmt::format("{}{}{}", kAnyOrder, own.empty() ? "" : ":", own);
}

std::string cupti_setting(bool requested) {
  const std::string_view value = variable_text("GPUTRACE_CUPTI");
  return std::string(requested && !contains(value, "/") ? "1" : value);
}

void print_preload_path() {
  const std::string shim = shim_path();
  write_output("", shim + '\n');
  if (contains(shim, " ")) fputs("gputrace: LD_PRELOAD cannot hold a path with a space; use `gputrace run`\n", stderr);
}

}  // namespace gputrace
