#include "tracer/reader/symbolizer.hpp"

#include <dwarf.h>
#include <elfutils/libdwfl.h>
#include <fmt/core.h>

#include <filesystem>

#include "tracer/format/text.hpp"
#include "tracer/inspect/small_file.hpp"
#include "tracer/values/symbols.hpp"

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

// Traces keep only the start of a long id.
bool is_same_build(Dwfl_Module* module, std::string_view build_id) {
  constexpr size_t kKept = 20;
  const unsigned char* bytes = nullptr;
  GElf_Addr address = 0;
  const int size = std::max(dwfl_module_build_id(module, &bytes, &address), 0);
  return slice({reinterpret_cast<const char*>(bytes), static_cast<size_t>(size)}, 0, kKept) == build_id;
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

// libdw looks only in .debug_aranges, which Clang does not write. In a library of mixed objects it may then return a
// neighbouring unit.
Dwarf_Die* unit_at(Dwfl_Module* module, uint64_t address, Dwarf_Addr& bias) {
  Dwarf_Die* unit = dwfl_module_addrdie(module, address, &bias);
  if (unit != nullptr && dwarf_haspc(unit, address - bias) > 0) return unit;
  for (unit = dwfl_module_nextcu(module, nullptr, &bias); unit != nullptr;
       unit = dwfl_module_nextcu(module, unit, &bias)) {
    if (dwarf_haspc(unit, address - bias) > 0) break;
  }
  return unit;
}

// Appends the inlined calls that hold the address, innermost first. dwarf_getscopes would miss the functions that Clang
// describes inside their namespace.
bool find_inlined_calls(Dwarf_Die* scope, Dwarf_Addr address, int depth_left, std::vector<Dwarf_Die>& calls) {
  Dwarf_Die child;
  if (depth_left == 0 || dwarf_child(scope, &child) != 0) return false;
  do {
    const int tag = dwarf_tag(&child);
    if (tag == DW_TAG_namespace && find_inlined_calls(&child, address, depth_left - 1, calls)) return true;
    if (dwarf_haspc(&child, address) <= 0) continue;
    find_inlined_calls(&child, address, depth_left - 1, calls);
    if (tag == DW_TAG_inlined_subroutine) calls.push_back(child);
    return true;
  } while (dwarf_siblingof(&child, &child) == 0);
  return false;
}

std::vector<Frame> resolve(Dwfl_Module* module, uint64_t address, Frame frame) {
  constexpr int kDeepestScope = 256;
  if (const char* name = dwfl_module_addrname(module, address)) frame.function = demangle(name);
  Dwarf_Addr bias = 0;
  Dwarf_Die* unit = unit_at(module, address, bias);
  if (unit == nullptr) return {frame};
  if (Dwarf_Line* line = dwarf_getsrc_die(unit, address - bias)) {
    frame.file = absolute(dwarf_linesrc(line, nullptr, nullptr), unit);
    dwarf_lineno(line, &frame.line);
  }
  std::vector<Dwarf_Die> calls;
  Dwarf_Files* files = nullptr;
  if (dwarf_getsrcfiles(unit, &files, nullptr) == 0) find_inlined_calls(unit, address - bias, kDeepestScope, calls);
  std::vector<Frame> frames;
  for (Dwarf_Die& call : calls) {
    frames.push_back(frame);
    const char* name = dwarf_diename(&call);
    frames.back().function = name != nullptr ? name : "";
    frame.file = absolute(dwarf_filesrc(files, number_of(&call, DW_AT_call_file), nullptr, nullptr), unit);
    frame.line = static_cast<int>(number_of(&call, DW_AT_call_line));
  }
  frames.push_back(frame);
  return frames;
}

}  // namespace

Frame Symbolizer::unresolved(const std::string& library, uint64_t address) {
  return {.function = fmt::format("{:#x}", address), .library = library};
}

std::vector<Frame> Symbolizer::frames_at(const std::string& library, const std::string& build_id, uint64_t address) {
  auto [known, is_new] = known_.try_emplace({library + build_id, address}, 1, unresolved(library, address));
  if (!is_new) return known->second;

  auto [session, unopened] = libraries_.try_emplace(library);
  if (unopened) session->second = open_library(library);
  // The call is the instruction before the return address.
  Dwfl_Module* module = session->second ? dwfl_addrmodule(session->second.get(), address - 1) : nullptr;
  if (module != nullptr && is_same_build(module, build_id))
    known->second = resolve(module, address - 1, unresolved(library, address));
  return known->second;
}

}  // namespace gputrace
