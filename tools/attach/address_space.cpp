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

  static pid_t no_next_thread(Dwfl*, void*, void**) { return 0; }

  static bool get_thread(Dwfl*, pid_t, void* owner, void** thread_owner) {
    *thread_owner = owner;
    return true;
  }

  // From the copy: the thread has long moved on.
  static bool read_stack(Dwfl*, Dwarf_Addr address, Dwarf_Word* word, void* owner) {
    const ThreadCapture& capture = *static_cast<AddressSpace*>(owner)->capture_;
    const std::string_view bytes = slice(capture.stack, address - capture.stack_pointer, sizeof *word);
    return bytes.copy(reinterpret_cast<char*>(word), sizeof *word) == sizeof *word;
  }

  static bool set_registers(Dwfl_Thread* thread, void* owner) {
    const ThreadCapture& capture = *static_cast<AddressSpace*>(owner)->capture_;
    dwfl_thread_state_register_pc(thread, capture.program_counter);
    return capture.registers.empty()
               ? dwfl_thread_state_registers(thread, kStackPointerRegister, 1, &capture.stack_pointer)
               : dwfl_thread_state_registers(thread, 0, capture.registers.size(), capture.registers.data());
  }

  static int add_frame(Dwfl_Frame* frame, void* list) {
    constexpr size_t kDeepest = 256;
    auto& addresses = *static_cast<std::vector<uint64_t>*>(list);
    Dwarf_Addr address = 0;
    bool is_exact = false;
    if (!dwfl_frame_pc(frame, &address, &is_exact)) return DWARF_CB_ABORT;
    addresses.push_back(address + (is_exact ? 1 : 0));
    return addresses.size() < kDeepest ? DWARF_CB_OK : DWARF_CB_ABORT;
  }

  static constexpr Dwfl_Callbacks kFiles{find_elf, no_debug_file, nullptr, nullptr};
  static constexpr Dwfl_Thread_Callbacks kThreads{no_next_thread, get_thread, read_stack,
                                                  set_registers,  nullptr,    nullptr};
};

AddressSpace::AddressSpace(const Target& target, const RemoteMemory& memory)
    : target_(target), memory_(memory), session_(dwfl_begin(&Callbacks::kFiles)) {
  if (session_ == nullptr) throw std::bad_alloc();
  for (const MappedFile& file : target.files) {
    Dwfl_Module* module =
        file.has_code ? dwfl_report_module(session_, file.path.c_str(), file.start, file.end) : nullptr;
    void** owner = nullptr;
    dwfl_module_info(module, &owner, nullptr, nullptr, nullptr, nullptr, nullptr, nullptr);
    if (owner != nullptr) *owner = this;
  }
  dwfl_report_end(session_, nullptr, nullptr);
  dwfl_attach_state(session_, nullptr, target.pid, &Callbacks::kThreads, this);
}

AddressSpace::~AddressSpace() { dwfl_end(session_); }

const MappedFile* AddressSpace::file_at(uint64_t address) const {
  for (const MappedFile& file : target_.files) {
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

std::vector<uint64_t> AddressSpace::unwind(int thread, const ThreadCapture& capture) {
  std::vector<uint64_t> addresses;
  capture_ = &capture;
  if (capture.program_counter != 0) dwfl_getthread_frames(session_, thread, Callbacks::add_frame, &addresses);
  capture_ = nullptr;
  return addresses;
}

}  // namespace gputrace
