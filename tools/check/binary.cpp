#include "tools/check/binary.hpp"

#include <ar.h>
#include <elf.h>
#include <lz4.h>
#include <zstd.h>

#include "analyzers/knowledge/toolkits.hpp"
#include "tracer/inspect/device_code.hpp"
#include "tracer/reader/trace.hpp"

namespace gputrace {
namespace {

constexpr uint64_t kContainerHeader = 16;

// The start of each entry of a fat binary.
struct EntryHeader {
  uint16_t kind;
  uint16_t unused;
  uint32_t header_size;
  uint64_t padded_size;
  uint32_t compressed_size;
  uint32_t options;
  uint16_t minor;  // For a cubin, its ABI version.
  uint16_t major;
  uint32_t sm;
  uint64_t name;
  uint64_t flags;
  uint64_t reserved;
  uint64_t size;  // Zero unless it is compressed.
};

// nvcc's link step adds a module without kernels, for its own architectures and with no PTX. Nothing ever loads it.
bool has_kernels(const EntryHeader& entry, std::string_view payload) {
  constexpr uint64_t kLargestEmptyCubin = 16 << 10, kLz4 = 0x2000, kZstd = 0x8000;
  if (static_cast<wire::CodeKind>(entry.kind) != wire::CodeKind::kCubin ||
      std::max(entry.size, entry.padded_size) > kLargestEmptyCubin)
    return true;
  std::string cubin(payload);
  if ((entry.flags & (kLz4 | kZstd)) != 0) {
    payload = slice(payload, 0, entry.compressed_size);
    cubin.assign(entry.size, '\0');
    const size_t size = (entry.flags & kZstd) != 0
                            ? ZSTD_decompress(cubin.data(), cubin.size(), payload.data(), payload.size())
                            : LZ4_decompress_safe(payload.data(), cubin.data(), payload.size(), cubin.size());
    if (size != cubin.size()) return true;
  }
  return !cubin.starts_with(ELFMAG) || contains(cubin, ".text.");
}

void add_module(Binary& binary, std::string_view image) {
  const CodeList list = list_device_code(image);
  if (list.items().empty()) return;
  DeviceModule& module = binary.modules.emplace_back(DeviceModule{{list.items().begin(), list.items().end()}});
  for (const wire::Code& code : module.codes) {
    if (const auto toolkit = first_toolkit_with(&Toolkit::ptx_version, code.ptx_version); code.ptx_version >= 70)
      binary.cuda_major = std::max(binary.cuda_major, toolkit.value_or(std::end(kToolkits)[-1]).version / 1000);
  }
  if (!is_fat_binary(image)) return;
  const auto entry = MemoryBytes(image).read<EntryHeader>(kContainerHeader);
  module.has_kernels = has_kernels(entry, slice(image, kContainerHeader + entry.header_size, entry.padded_size));
  // CUDA 12 uses the newer layout only from sm_100 on.
  if (static_cast<wire::CodeKind>(entry.kind) == wire::CodeKind::kCubin && entry.minor >= 8)
    binary.cuda_major = std::max(binary.cuda_major, entry.sm < 100 ? 13 : 12);
}

void add_containers(Binary& binary, Bytes& bytes, uint64_t at, uint64_t size) {
  if (size > bytes.size() || at > bytes.size() - size) throw InputError("it is cut off");
  for (const uint64_t end = at + size; at + kContainerHeader <= end;) {
    if (!is_fat_binary(bytes.view(at, kContainerHeader))) {
      if (bytes.read<uint32_t>(at) != 0) throw InputError("its device code is damaged, or of an unknown format");
      at += 4;
      continue;
    }
    const auto length = bytes.read<uint64_t>(at + 8);
    if (length > end - at - kContainerHeader) throw InputError("its device code is cut off");
    add_module(binary, bytes.view(at, kContainerHeader + length));
    at += kContainerHeader + length;
  }
}

// An ELF file that starts at `base`, which is not zero inside a static library.
class ElfFile {
 public:
  ElfFile(Bytes& bytes, uint64_t base) : bytes_(bytes), base_(base) {
    const auto header = bytes.read<Elf64_Ehdr>(base);
    if (header.e_ehsize == 0) throw InputError("it is cut off");
    if (header.e_shoff == 0) throw InputError("its section headers were stripped, so its device code cannot be found");
    const uint64_t table = base + header.e_shoff;
    const auto first = bytes.read<Elf64_Shdr>(table);
    const uint64_t count = header.e_shnum != 0 ? header.e_shnum : first.sh_size;
    if (table >= bytes.size() || count > (bytes.size() - table) / sizeof first) throw InputError("it is cut off");
    for (uint64_t index = 0; index < count; ++index)
      sections_.push_back(bytes.read<Elf64_Shdr>(table + index * sizeof first));
    const size_t names = header.e_shstrndx == SHN_XINDEX ? first.sh_link : header.e_shstrndx;
    if (names >= count) throw InputError("its section headers are damaged");
    names_ = bytes.view(base + sections_[names].sh_offset, sections_[names].sh_size);
  }

  void add_section(Binary& binary, std::string_view wanted) {
    for (const Elf64_Shdr& section : sections_) {
      std::string_view name = slice(names_, section.sh_name);
      if (take_until(name, '\0') == wanted && section.sh_type != SHT_NOBITS)
        add_containers(binary, bytes_, base_ + section.sh_offset, section.sh_size);
    }
  }

  // Of the shared runtime that it links; zero if there is none.
  int runtime_major() {
    constexpr std::string_view kRuntime = "libcudart.so.";
    for (const Elf64_Shdr& section : sections_) {
      if (section.sh_type != SHT_DYNAMIC || section.sh_link >= sections_.size()) continue;
      const std::string table(bytes_.view(base_ + section.sh_offset, section.sh_size));
      MemoryBytes entries(table);
      for (uint64_t at = 0; at < table.size(); at += sizeof(Elf64_Dyn)) {
        const auto entry = entries.read<Elf64_Dyn>(at);
        if (entry.d_tag != DT_NEEDED) continue;
        const std::string_view name = bytes_.view(base_ + sections_[section.sh_link].sh_offset + entry.d_un.d_val, 16);
        if (name.starts_with(kRuntime)) return parse_integer(slice(name, kRuntime.size(), 2)).value_or(0);
      }
    }
    return 0;
  }

 private:
  Bytes& bytes_;
  uint64_t base_;
  std::vector<Elf64_Shdr> sections_;
  std::string names_;
};

// With -rdc, the linked module holds only machine code, and the PTX stays with the parts that it was linked from.
void join_relocatable(std::span<DeviceModule> linked, const Binary& parts) {
  CodeList ptx;
  for (const DeviceModule& part : parts.modules) {
    for (const wire::Code& code : part.codes) {
      if (code.kind == wire::CodeKind::kPtx) ptx.add(code);
    }
  }
  for (DeviceModule& module : linked) {
    const auto is_cubin = [](const wire::Code& code) { return code.kind == wire::CodeKind::kCubin; };
    if (std::all_of(module.codes.begin(), module.codes.end(), is_cubin))
      module.linkable.assign(ptx.items().begin(), ptx.items().end());
  }
}

void add_elf(Binary& binary, Bytes& bytes, uint64_t base) {
  // CUDA has no 32-bit or big-endian hosts.
  if (bytes.read<uint8_t>(base + EI_CLASS) == ELFCLASS32 || bytes.read<uint8_t>(base + EI_DATA) == ELFDATA2MSB) return;
  ElfFile file(bytes, base);
  const size_t first = binary.modules.size();
  Binary parts;
  file.add_section(binary, ".nv_fatbin");
  file.add_section(parts, "__nv_relfatbin");
  if (binary.modules.size() == first)
    binary.modules.insert(binary.modules.end(), parts.modules.begin(), parts.modules.end());
  else
    join_relocatable(std::span(binary.modules).subspan(first), parts);
  if (binary.modules.size() > first)
    binary.cuda_major = std::max({binary.cuda_major, parts.cuda_major, file.runtime_major()});
}

void add_archive(Binary& binary, Bytes& bytes) {
  for (uint64_t at = SARMAG; at < bytes.size();) {
    const auto header = bytes.read<ar_hdr>(at);
    std::string_view digits = field_text(header.ar_size);
    const auto size = parse_integer<uint64_t>(take_until(digits, ' '));
    at += sizeof header;
    if (!size || at + *size > bytes.size()) throw InputError("it is cut off");
    if (bytes.view(at, SELFMAG) == ELFMAG) add_elf(binary, bytes, at);
    at += *size + *size % 2;
  }
}

}  // namespace

std::optional<Binary> read_binary(const std::string& path, Bytes& bytes) {
  Binary binary{path};
  const std::string start(bytes.view(0, SARMAG));
  const bool is_elf = start.starts_with(ELFMAG);
  if (is_elf ? bytes.read<Elf64_Ehdr>(0).e_machine == EM_CUDA : path.ends_with(".ptx"))
    add_module(binary, bytes.view(0, bytes.size()));
  else if (is_elf)
    add_elf(binary, bytes, 0);
  else if (start == ARMAG)
    add_archive(binary, bytes);
  else if (is_fat_binary(start))
    add_containers(binary, bytes, 0, bytes.size());
  else
    return std::nullopt;
  return binary;
}

}  // namespace gputrace
