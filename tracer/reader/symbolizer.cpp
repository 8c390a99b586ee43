#include "tracer/reader/symbolizer.hpp"

#include <dwarf.h>
#include <elfutils/libdwfl.h>
#include <fmt/core.h>

#include <filesystem>

namespace gputrace {
namespace {

// A trace may name anything. Files of /proc have no size and may block, and libdw would unpack a compressed file.
bool is_elf_file(const std::string& path) {
  std::error_code error;
  char start[SELFMAG];
  return std::filesystem::is_regular_file(path, error) && std::filesystem::file_size(path, error) >= sizeof start &&
         read_small_file(path.c_str(), start) == ELFMAG;
}

std::shared_ptr<Dwfl> open_library(const std::string& path) {
  // Looks for separate debug files on this machine only: the standard callback would ask debuginfod servers.
  static const Dwfl_Callbacks callbacks{dwfl_build_id_find_elf, dwfl_build_id_find_debuginfo,
                                        dwfl_offline_section_address, nullptr};
  if (!is_elf_file(path)) return nullptr;
  std::shared_ptr<Dwfl> session(dwfl_begin(&callbacks), dwfl_end);
  if (!session || dwfl_report_elf(session.get(), path.c_str(), path.c_str(), -1, 0, true) == nullptr) return nullptr;
  dwfl_report_end(session.get(), nullptr, nullptr);
  return session;
}

std::string_view recorded_build_id(const wire::Library& library) {
  return slice({reinterpret_cast<const char*>(library.build_id), sizeof library.build_id}, 0, library.build_id_size);
}

bool is_same_build(Dwfl_Module* module, const wire::Library& library) {
  const unsigned char* bytes = nullptr;
  GElf_Addr address = 0;
  const int size = std::max(dwfl_module_build_id(module, &bytes, &address), 0);
  return slice({reinterpret_cast<const char*>(bytes), static_cast<size_t>(size)}, 0, sizeof library.build_id) ==
         recorded_build_id(library);
}

std::string absolute(const char* file, Dwarf_Die* unit) {
  Dwarf_Attribute attribute;
  const char* directory = unit != nullptr ? dwarf_formstring(dwarf_attr(unit, DW_AT_comp_dir, &attribute)) : nullptr;
  return file == nullptr
             ? ""
             : (std::filesystem::path(directory != nullptr ? directory : "") / file).lexically_normal().string();
}

Dwarf_Word number_of(Dwarf_Die* scope, unsigned name) {
  Dwarf_Attribute attribute;
  Dwarf_Word value = 0;
  dwarf_formudata(dwarf_attr(scope, name, &attribute), &value);
  return value;
}

std::vector<Frame> resolve(Dwfl_Module* module, uint64_t address, Frame frame) {
  if (const char* name = dwfl_module_addrname(module, address)) frame.function = demangle(name);
  Dwarf_Addr bias = 0;
  Dwarf_Die* unit = dwfl_module_addrdie(module, address, &bias);
  if (Dwfl_Line* line = dwfl_module_getsrc(module, address)) {
    frame.file = absolute(dwfl_lineinfo(line, nullptr, &frame.line, nullptr, nullptr, nullptr), unit);
  }
  std::vector<Frame> frames;
  Dwarf_Die* innermost = nullptr;
  Dwarf_Die* scopes = nullptr;
  Dwarf_Files* files = nullptr;
  const bool has_scopes = unit != nullptr && dwarf_getscopes(unit, address - bias, &innermost) > 0 &&
                          dwarf_getsrcfiles(unit, &files, nullptr) == 0;
  const int count = has_scopes ? dwarf_getscopes_die(innermost, &scopes) : 0;
  for (int i = 0; i < count; ++i) {
    if (dwarf_tag(&scopes[i]) != DW_TAG_inlined_subroutine) continue;
    frames.push_back(frame);
    const char* name = dwarf_diename(&scopes[i]);
    frames.back().function = name != nullptr ? name : "";
    frame.file = absolute(dwarf_filesrc(files, number_of(&scopes[i], DW_AT_call_file), nullptr, nullptr), unit);
    frame.line = static_cast<int>(number_of(&scopes[i], DW_AT_call_line));
  }
  free(innermost);
  free(scopes);
  frames.push_back(frame);
  return frames;
}

}  // namespace

std::vector<Frame> Symbolizer::frames_at(const Trace& trace, const wire::NativeFrame& frame) {
  const auto library = trace.find<wire::Library>(frame.library);
  const Frame unresolved{.function = fmt::format("{:#x}", frame.address),
                         .library = std::string(library_path(trace, frame.library))};
  // Without a build id, only the path says that the file here is the one that ran.
  if (!library || (library->build_id_size == 0 && (!trace.read_on_own_host || trace.header.packed_ns != 0)))
    return {unresolved};
  auto [known, is_new] =
      known_.try_emplace({unresolved.library + std::string(recorded_build_id(*library)), frame.address}, 1, unresolved);
  if (!is_new) return known->second;

  auto [session, unopened] = libraries_.try_emplace(unresolved.library);
  if (unopened) session->second = open_library(unresolved.library);
  // The call is the instruction before the return address.
  Dwfl_Module* module = session->second ? dwfl_addrmodule(session->second.get(), frame.address - 1) : nullptr;
  if (module != nullptr && is_same_build(module, *library))
    known->second = resolve(module, frame.address - 1, unresolved);
  return known->second;
}

}  // namespace gputrace
