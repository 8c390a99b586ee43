#include "tools/report/source_locator.hpp"

#include <sys/stat.h>

#include <algorithm>
#include <fstream>

#include "analyzers/knowledge/installed_code.hpp"
#include "analyzers/knowledge/purposes.hpp"
#include "tools/report/source_blocks.hpp"
#include "tracer/inspect/small_file.hpp"
#include "tracer/values/symbols.hpp"

namespace gputrace {
namespace {

namespace fs = std::filesystem;

fs::path resolved(const fs::path& path) {
  std::error_code error;
  return fs::weakly_canonical(fs::absolute(path.empty() ? "." : path, error), error);
}

bool lies_under(const fs::path& path, const fs::path& folder) {
  return !folder.empty() && std::mismatch(folder.begin(), folder.end(), path.begin(), path.end()).first == folder.end();
}

bool is_interpreter(std::string_view library) {
  return base_name(library).starts_with("python") || base_name(library).starts_with("libpython");
}

// A static runtime and nvcc's stubs lie in the user's own binary.
bool is_cuda_plumbing(const Frame& frame) {
  const std::string name = bare_function_name(frame.function);
  const bool api = name.size() > 4 && (name.starts_with("cuda") || name.starts_with("nccl")) &&
                   isupper(static_cast<unsigned char>(name[4])) != 0;
  return name.starts_with("__cuda") || name.starts_with("__device_stub_") ||
         name.starts_with("__wrapper__device_stub_") || (api && (frame.file.empty() || !frame.file.ends_with(".cu")));
}

// torch.compile rewrites a function so that it calls its compiled form, and gives all of that the function's first
// line.
void drop_compiled_frames(std::vector<Frame>& frames) {
  const auto is_dynamo = [](const Frame& frame) { return is_landmark(frame, Landmark::kCompiledCall); };
  const auto own = std::ranges::find_if_not(frames, is_installed, &Frame::file);
  if (own == frames.begin() || own == frames.end() || !is_dynamo(own[-1])) return;
  const auto compiled_call = std::find_if(own, frames.end(), is_dynamo);
  if (!std::all_of(compiled_call, frames.end(), [](const Frame& frame) { return is_installed(frame.file); }))
    frames.erase(own);
}

bool is_source_file(const fs::path& path) {
  for (const char* extension :
       {".py", ".cu", ".cuh", ".c", ".cc", ".cpp", ".cxx", ".h", ".hh", ".hpp", ".f90", ".rs"}) {
    if (path.extension() == extension) return true;
  }
  return false;
}

// With every link followed; empty if there is no such file.
fs::path true_path(const Process& process, const std::string& file) {
  const fs::path path = fs::path(process.directory) / file;
  std::error_code error;
  return contains(path.native(), {"\0", 1}) ? fs::path() : fs::canonical(path, error);
}

// The home folder and those above it are nobody's project, and hidden folders hold settings.
bool lies_in_working_folder(const fs::path& path) {
  const fs::path folder = resolved(".");
  const std::string_view home = variable_text("HOME");
  if (!lies_under(path, folder) || folder == "/") return false;
  if (!home.empty() && lies_under(resolved(home), folder))
    return path.parent_path() == folder && !path.filename().native().starts_with('.');
  return !contains(slice(path.native(), folder.native().size()), "/.");
}

// A snapshot of a live process is in no file, and the user's own.
bool is_by_user_or(const Process& process, uid_t other) {
  struct stat file {};
  if (stat(process.provenance.path.c_str(), &file) != 0) return !process.provenance.shows_calls;
  return file.st_uid == geteuid() || file.st_uid == other;
}

}  // namespace

SourceLocator::SourceLocator(const std::vector<std::string>& user_code) {
  for (const std::string& path : user_code) user_code_.push_back(resolved(path));
}

bool SourceLocator::is_users(std::string_view path) const {
  return !is_installed(path) || std::any_of(user_code_.begin(), user_code_.end(),
                                            [&](const fs::path& folder) { return lies_under(resolved(path), folder); });
}

// Unless it is to be complete, only the user's own libraries are opened: a framework's take seconds.
std::vector<Frame> SourceLocator::native_stack(const Process& process, uint32_t innermost, bool complete) {
  std::vector<Frame> frames;
  for (const auto& [library, address] : process.stacks.native(innermost)) {
    const std::string path = library != nullptr ? library->path : "";
    if (is_interpreter(path)) break;
    if (!complete && (path.empty() || is_system_library(path) || !is_users(path))) continue;
    // Without a build id, only the path says that the file here is the one that ran.
    if (library == nullptr || (library->build_id.empty() && !process.provenance.is_original))
      frames.push_back(Symbolizer::unresolved(path, address));
    else
      std::ranges::copy(symbolizer_.frames_at(path, library->build_id, address), std::back_inserter(frames));
  }
  if (complete) return frames;
  auto outermost = std::find_if(frames.rbegin(), frames.rend(), is_cuda_plumbing);
  auto first = outermost.base();
  // A kernel's host function carries the kernel's name and the line of its definition, not of the launch.
  if (outermost != frames.rend() && first != frames.end() && contains(outermost->function, "__device_stub_") &&
      contains(outermost->function, bare_function_name(first->function)))
    ++first;
  frames.erase(frames.begin(), first);
  return frames;
}

std::vector<Frame> SourceLocator::stack(const Process& process, Site site, bool complete) {
  std::vector<Frame> frames = native_stack(process, site.native, complete);
  for (Frame& frame : process.stacks.python(site.python)) frames.push_back(std::move(frame));
  return frames;
}

std::optional<Frame> SourceLocator::location(const Process& process, Site site) {
  std::vector<Frame> frames = stack(process, site, false);
  drop_compiled_frames(frames);
  const auto first = [&](auto predicate) {
    const auto found = std::find_if(frames.begin(), frames.end(), predicate);
    return found != frames.end() ? std::optional(*found) : std::nullopt;
  };
  if (auto own = first([&](const Frame& frame) { return !frame.file.empty() && is_users(frame.file); })) return own;
  if (auto outside = first([](const Frame& frame) { return frame.is_python && !is_framework(frame.file); }))
    return outside;
  if (auto python = first([](const Frame& frame) { return frame.is_python; })) return python;
  return first([](const Frame& frame) { return frame.file.empty(); });
}

// A stranger's trace may name any file. Only source files are shown, and only those where the user is working,
// unless the trace was made on this machine by the user or by the file's owner.
fs::path SourceLocator::readable_source(const Process& process, const std::string& file) const {
  constexpr off_t kLargestSource = 16 << 20;
  fs::path path = true_path(process, file);
  struct stat source {};
  if (!is_source_file(path) || stat(path.c_str(), &source) != 0 || !S_ISREG(source.st_mode) ||
      source.st_size > kLargestSource)
    return "";
  const bool made_here = process.provenance.is_original;
  const bool nearby =
      lies_in_working_folder(path) || std::any_of(user_code_.begin(), user_code_.end(),
                                                  [&](const fs::path& folder) { return lies_under(path, folder); });
  if (!nearby && !(made_here && is_by_user_or(process, source.st_uid))) return "";
  // A file that was edited since would show the wrong line.
  const double edited_ns = static_cast<double>(source.st_mtim.tv_sec) * kSecond + source.st_mtim.tv_nsec;
  if (made_here && edited_ns > static_cast<double>(process.last_seen_ns + kSecond)) return "";
  return path;
}

std::vector<SourceBlock> SourceLocator::blocks_around(const Process& process, const Frame& frame) {
  if (const auto packed = process.source_blocks.find(frame.file); packed != process.source_blocks.end())
    return blocks_holding(packed->second, frame.line);
  const fs::path path = frame.file.empty() ? fs::path() : readable_source(process, frame.file);
  const auto [known, is_new] = blocks_.try_emplace(path);
  if (std::ifstream file; is_new && !path.empty()) {
    file.open(path);
    known->second = read_blocks(file, path.extension() == ".py");
  }
  return blocks_holding(known->second, frame.line);
}

std::string SourceLocator::source_line(const Process& process, const Frame& frame) {
  if (!frame.source.empty() || frame.file.empty() || frame.line < 1) return frame.source;
  std::ifstream file(readable_source(process, frame.file));
  std::string line;
  for (int number = 0; number < frame.line; ++number) {
    if (!std::getline(file, line)) return "";
  }
  if (line.starts_with("\ufeff")) line.erase(0, 3);
  return line.substr(0, std::min<size_t>(line.find('\r'), 400));
}

}  // namespace gputrace
