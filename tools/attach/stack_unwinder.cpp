#include "tools/attach/stack_unwinder.hpp"

#include <dwarf.h>
#include <gelf.h>
#include <libunwind.h>

#include "tracer/arch/arch.hpp"
#include "tracer/arch/stopped_thread.hpp"
#include "tracer/format/text.hpp"

// libunwind exports this for callers that find the tables themselves, as perf does, but no header declares it.
extern "C" int UNW_OBJ(dwarf_search_unwind_table)(unw_addr_space_t, unw_word_t, unw_dyn_info_t*, unw_proc_info_t*, int,
                                                  void*);

namespace gputrace {
namespace {

constexpr size_t kDeepest = 256;

using Library = StackUnwinder::Library;

// What libunwind hands back to each callback.
struct Walk {
  const ThreadCapture& capture;
  const StackUnwinder::LibraryAt& library_at;
};

// The start of .eh_frame_hdr as linkers write it. A sorted table with two 32-bit offsets for each function follows.
struct TableHeader {
  uint8_t version;
  uint8_t frames_encoding;
  uint8_t count_encoding;
  uint8_t table_encoding;
  int32_t frames;
  uint32_t count;

  bool is_searchable() const {
    return version == 1 && frames_encoding == (DW_EH_PE_pcrel | DW_EH_PE_sdata4) && count_encoding == DW_EH_PE_udata4 &&
           table_encoding == (DW_EH_PE_datarel | DW_EH_PE_sdata4);
  }
};

template <class Predicate>
std::optional<GElf_Phdr> find_segment(const Library& library, Predicate is_wanted) {
  GElf_Phdr segment{};
  for (int index = 0; gelf_getphdr(library.file, index, &segment) != nullptr; ++index) {
    if (is_wanted(segment)) return segment;
  }
  return std::nullopt;
}

// The library file's bytes from the offset that is mapped at this address. Reading the process instead would make it
// fault the tables in, and hold up its other threads while a slow file system answers.
std::string_view bytes_at(const Library& library, uint64_t address) {
  const uint64_t place = address - library.base;
  const auto segment = find_segment(
      library, [&](const GElf_Phdr& one) { return one.p_type == PT_LOAD && place - one.p_vaddr < one.p_filesz; });
  size_t size = 0;
  const char* image = elf_rawfile(library.file, &size);
  if (!segment || image == nullptr) return {};
  return slice({image, size}, segment->p_offset + (place - segment->p_vaddr));
}

template <class T>
bool copy_from(std::string_view bytes, T& value) {
  return bytes.copy(reinterpret_cast<char*>(&value), sizeof value) == sizeof value;
}

int find_function(unw_addr_space_t space, unw_word_t address, unw_proc_info_t* function, int needs_rules, void* walk) {
  const std::optional<Library> library = static_cast<Walk*>(walk)->library_at(address);
  if (!library) return -UNW_ENOINFO;
  const auto segment = find_segment(*library, [](const GElf_Phdr& one) { return one.p_type == PT_GNU_EH_FRAME; });
  if (!segment) return -UNW_ENOINFO;
  const uint64_t start = library->base + segment->p_vaddr;
  TableHeader header{};
  if (!copy_from(bytes_at(*library, start), header) || !header.is_searchable()) return -UNW_ENOINFO;
  unw_dyn_info_t table{};
  table.format = UNW_INFO_FORMAT_REMOTE_TABLE;
  table.start_ip = address;
  table.end_ip = address + 1;
  table.u.rti.segbase = start;
  table.u.rti.table_data = start + sizeof header;
  table.u.rti.table_len = header.count * (2 * sizeof(int32_t)) / sizeof(unw_word_t);
  return UNW_OBJ(dwarf_search_unwind_table)(space, address, &table, function, needs_rules, walk);
}

// The stack is read from the copy, since the thread has long moved on.
int read_memory(unw_addr_space_t, unw_word_t address, unw_word_t* value, int writes, void* walk) {
  const auto& [capture, library_at] = *static_cast<Walk*>(walk);
  if (writes != 0) return -UNW_EINVAL;
  if (copy_from(slice(capture.stack, address - capture.stack_pointer), *value)) return 0;
  const std::optional<Library> library = library_at(address);
  return library && copy_from(bytes_at(*library, address), *value) ? 0 : -UNW_EINVAL;
}

// Of a thread that was not stopped, only two registers are known.
int read_register(unw_addr_space_t, unw_regnum_t number, unw_word_t* value, int writes, void* walk) {
  const ThreadCapture& capture = static_cast<Walk*>(walk)->capture;
  if (writes != 0) return -UNW_EREADONLYREG;
  if (number == arch::kProgramCounterRegister)
    *value = capture.program_counter;
  else if (number == arch::kStackPointerRegister)
    *value = capture.stack_pointer;
  else if (static_cast<size_t>(number) < capture.registers.size())
    *value = capture.registers[number];
  else
    return -UNW_EBADREG;
  return 0;
}

unw_addr_space_t create_space() {
  unw_accessors_t accessors{};
  accessors.find_proc_info = find_function;
  accessors.put_unwind_info = [](unw_addr_space_t, unw_proc_info_t*, void*) {};
  accessors.get_dyn_info_list_addr = [](unw_addr_space_t, unw_word_t*, void*) -> int { return -UNW_ENOINFO; };
  accessors.access_mem = read_memory;
  accessors.access_reg = read_register;
  accessors.access_fpreg = [](unw_addr_space_t, unw_regnum_t, unw_fpreg_t*, int, void*) -> int { return -UNW_EBADREG; };
  return unw_create_addr_space(&accessors, 0);
}

}  // namespace

StackUnwinder::StackUnwinder(LibraryAt library_at) : library_at_(std::move(library_at)), space_(create_space()) {
  if (space_ == nullptr) throw std::bad_alloc();
  // The threads of a process share most of their frames.
  unw_set_caching_policy(space_, UNW_CACHE_GLOBAL);
}

StackUnwinder::~StackUnwinder() { unw_destroy_addr_space(space_); }

std::vector<uint64_t> StackUnwinder::unwind(const ThreadCapture& capture) const {
  Walk walk{capture, library_at_};
  unw_cursor_t cursor;
  if (capture.program_counter == 0 || unw_init_remote(&cursor, space_, &walk) != 0) return {};
  // Readers subtract one from a return address to find its call, so an exact address is stored one too high.
  std::vector<uint64_t> addresses{capture.program_counter + 1};
  while (addresses.size() < kDeepest && unw_step(&cursor) > 0) {
    unw_word_t address = 0;
    if (unw_get_reg(&cursor, UNW_REG_IP, &address) != 0 || address == 0) break;
    const bool was_interrupted = unw_is_signal_frame(&cursor) > 0;
    addresses.push_back(arch::return_address_in(address) + (was_interrupted ? 1 : 0));
  }
  return addresses;
}

}  // namespace gputrace
