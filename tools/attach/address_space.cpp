#include "tools/attach/address_space.hpp"

#include <elfutils/libdwfl.h>

namespace gputrace {

struct AddressSpace::Callbacks {
  static int find_elf(Dwfl_Module*, void** owner, const char*, Dwarf_Addr start, char**, Elf** elf) {
    auto& space = *static_cast<AddressSpace*>(*owner);
    const MappedFile& file = *space.file_at(start);
    if (file.path != "[vdso]") return open(file.readable_path.c_str(), O_RDONLY | O_CLOEXEC);
    space.vdso_ = space.memory_.bytes(file.start, file.end - file.start);
    *elf = elf_memory(space.vdso_.data(), space.vdso_.size());
    return -1;
  }

  // Unwind tables and exported symbols are in the libraries themselves.
  static int no_debug_file(Dwfl_Module*, void**, const char*, Dwarf_Addr, const char*, const char*, GElf_Word, char**) {
    return -1;
  }

  static constexpr Dwfl_Callbacks kFiles{find_elf, no_debug_file, nullptr, nullptr};
};

AddressSpace::AddressSpace(const std::vector<MappedFile>& files, const RemoteMemory& memory)
    : files_(files), memory_(memory), session_(dwfl_begin(&Callbacks::kFiles)) {
  if (session_ == nullptr) throw std::bad_alloc();
  for (const MappedFile& file : files) {
    Dwfl_Module* module =
        file.has_code ? dwfl_report_module(session_, file.path.c_str(), file.start, file.end) : nullptr;
    void** owner = nullptr;
    dwfl_module_info(module, &owner, nullptr, nullptr, nullptr, nullptr, nullptr, nullptr);
    if (owner != nullptr) *owner = this;
  }
  dwfl_report_end(session_, nullptr, nullptr);
}

AddressSpace::~AddressSpace() { dwfl_end(session_); }

const MappedFile* file_at(const std::vector<MappedFile>& files, uint64_t address) {
  for (const MappedFile& file : files) {
    if (address >= file.start && address < file.end) return &file;
  }
  return nullptr;
}

wire::Library AddressSpace::describe(const MappedFile& file) const {
  wire::Library library{{}, file.start};
  Dwfl_Module* module = dwfl_addrmodule(session_, file.start);
  if (module == nullptr || dwfl_module_getelf(module, &library.base) == nullptr) return library;
  const unsigned char* bytes = nullptr;
  GElf_Addr address = 0;
  library.build_id_size = std::clamp<int>(dwfl_module_build_id(module, &bytes, &address), 0, sizeof library.build_id);
  std::copy_n(bytes, library.build_id_size, library.build_id);
  return library;
}

uint64_t AddressSpace::symbol(const MappedFile& file, std::string_view name) const {
  Dwfl_Module* module = dwfl_addrmodule(session_, file.start);
  for (int index = dwfl_module_getsymtab(module); index-- > 0;) {
    GElf_Sym entry{};
    GElf_Addr address = 0;
    const char* found = dwfl_module_getsym_info(module, index, &entry, &address, nullptr, nullptr, nullptr);
    if (found != nullptr && entry.st_shndx != SHN_UNDEF && found == name) return address;
  }
  return 0;
}

std::optional<StackUnwinder::Library> AddressSpace::library_at(uint64_t address) const {
  const MappedFile* mapped = file_at(address);
  if (mapped == nullptr || !mapped->has_code) return std::nullopt;
  StackUnwinder::Library library{};
  library.file = dwfl_module_getelf(dwfl_addrmodule(session_, mapped->start), &library.base);
  return library.file != nullptr ? std::optional(library) : std::nullopt;
}

}  // namespace gputrace
