// The slots through which a loaded library calls the functions that it imports.
#pragma once

#include "shim/loader/loader.hpp"
#include "tracer/arch/arch.hpp"

namespace gputrace::shim {

// The library at this place in the loader's list, which cannot be unloaded while this lives.
class HeldObject {
 public:
  explicit HeldObject(size_t index);
  // False past the end of the list.
  explicit operator bool() const { return handle_.has_value(); }
  // Nothing if it was unloaded just before it could be held.
  std::optional<LoadedObject> object() const;

 private:
  size_t index_;
  std::optional<LibraryHandle> handle_;
};

struct ImportSlot {
  const char* name;
  void** slot;
  const ElfW(Sym) & symbol;
};

class ImportTable {
 public:
  explicit ImportTable(const LoadedObject& object);

  template <class Visit>
  void for_each(Visit visit) const {
    for (const std::span<const ElfW(Rela)> relocations : {calls_, addresses_}) {
      for (const ElfW(Rela) & entry : relocations) {
        if (!arch::is_import_slot(ELF64_R_TYPE(entry.r_info))) continue;
        const ElfW(Sym)& symbol = symbols_[ELF64_R_SYM(entry.r_info)];
        if (symbol.st_shndx == SHN_UNDEF)
          visit(ImportSlot{names_ + symbol.st_name, reinterpret_cast<void**>(object_.base + entry.r_offset), symbol});
      }
    }
  }

  // One aligned store, so a thread that is calling through the slot sees either target.
  void store(const ImportSlot& import, void* target) const;

 private:
  LoadedObject object_;
  const ElfW(Sym) * symbols_;
  const char* names_;
  std::span<const ElfW(Rela)> calls_, addresses_;
};

}  // namespace gputrace::shim
