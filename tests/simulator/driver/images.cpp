#include "driver/images.h"

#include <elf.h>
#include <lz4.h>
#include <zstd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "driver/driver.h"

namespace sim {
namespace {

constexpr std::string_view kWrapperMagic = "\xb1\x43\x62\x46";
constexpr std::string_view kFatBinaryMagic = "\x50\xed\x55\xba";
constexpr std::string_view kElfMagic = ELFMAG;

struct FatBinaryHeader {
  uint32_t magic;
  uint16_t version;
  uint16_t header_size;
  uint64_t entries_size;
};

struct EntryHeader {
  uint16_t kind;
  uint16_t version;
  uint32_t header_size;
  uint64_t padded_size;
  uint32_t compressed_size;
  uint32_t options_offset;
  uint16_t minor;
  uint16_t major;
  uint32_t sm;
  uint32_t name_offset;
  uint32_t name_size;
  uint64_t flags;
  uint64_t unused;
  uint64_t full_size;
};

enum EntryKind { kPtxEntry = 1, kCubinEntry = 2 };
enum EntryFlag { kLz4Flag = 0x2000, kZstdFlag = 0x8000, kExactSmFlag = 0x100000, kFamilyFlag = 0x200000 };

bool has_magic(const char* bytes, std::string_view magic) { return std::strncmp(bytes, magic.data(), 4) == 0; }

std::vector<Code> list_fat_binary(std::string_view image) {
  std::vector<Code> found;
  for (size_t offset = read_at<FatBinaryHeader>(image, 0).header_size; offset < image.size();) {
    const auto entry = read_at<EntryHeader>(image, offset);
    if (entry.header_size < sizeof entry || entry.padded_size > image.size()) return {};
    Code code{entry.kind == kPtxEntry, static_cast<int>(entry.sm)};
    if (entry.flags & kExactSmFlag) code.suffix = 'a';
    if (entry.flags & kFamilyFlag) code.suffix = 'f';
    if (entry.flags & kLz4Flag) code.compression = Compression::kLz4;
    if (entry.flags & kZstdFlag) code.compression = Compression::kZstd;
    code.ptx_version = entry.major * 10 + entry.minor;
    code.full_size = entry.full_size;
    const size_t stored_size = code.compression == Compression::kNone ? entry.padded_size : entry.compressed_size;
    code.stored = slice(image, offset + entry.header_size, stored_size);
    if (entry.kind == kPtxEntry || entry.kind == kCubinEntry) found.push_back(code);
    offset += entry.header_size + entry.padded_size;
  }
  return found;
}

// CUDA 13 marks code for one exact SM with attribute 9 of this section instead of a header flag.
bool compat_section_says_exact(std::string_view cubin) {
  const std::string_view records = cubin_section(cubin, ".nv.compat");
  for (size_t offset = 0; offset + 4 <= records.size();) {
    const auto value = read_at<uint16_t>(records, offset + 2);
    if (records[offset + 1] == 9) return (value & 0xff) == 1;
    offset += 4 + (records[offset] == 4 ? value : 0);
  }
  return false;
}

std::vector<Code> list_cubin(std::string_view image) {
  const auto header = read_at<Elf64_Ehdr>(image, 0);
  if (header.e_machine != EM_CUDA) return {};
  const bool old_layout = header.e_ident[EI_ABIVERSION] < 8;
  const bool exact = old_layout ? header.e_flags & 0x800 : (header.e_flags & 0x8) || compat_section_says_exact(image);
  const int sm = static_cast<int>((old_layout ? header.e_flags : header.e_flags >> 8) & 0xff);
  return {{.sm = sm, .suffix = exact ? 'a' : '\0', .stored = image}};
}

std::vector<Code> list_ptx(std::string_view text) {
  Code code{.is_ptx = true, .stored = text};
  int major = 0;
  int minor = 0;
  if (std::sscanf(ptx_directive(text, ".version").c_str(), "%d.%d", &major, &minor) != 2) return {};
  if (std::sscanf(ptx_directive(text, ".target").c_str(), "sm_%d%c", &code.sm, &code.suffix) < 1) return {};
  code.ptx_version = major * 10 + minor;
  return {code};
}

bool fits(const Code& code, int sm) {
  if (code.suffix == 'a') return code.sm == sm;
  const bool same_family = code.sm / 10 == sm / 10;
  return code.sm <= sm && (same_family || (code.is_ptx && code.suffix != 'f'));
}

int newest_ptx_version() {
  const int major = machine().driver_version / 1000;
  const int minor = machine().driver_version % 1000 / 10;
  // CUDA 12.6 brought no new PTX version, so the later 12.x releases are one behind.
  return (major - 4) * 10 + (major == 12 && minor >= 6 ? minor - 1 : minor);
}

bool is_set(const char* variable) {
  const char* value = std::getenv(variable);
  return value && std::strcmp(value, "1") == 0;
}

}  // namespace

std::string_view measure_image(const void* image) {
  const char* bytes = static_cast<const char*>(image);
  if (has_magic(bytes, kWrapperMagic)) bytes = read_at<const char*>({bytes, 16}, 8);
  if (has_magic(bytes, kFatBinaryMagic)) {
    const auto header = read_at<FatBinaryHeader>({bytes, sizeof(FatBinaryHeader)}, 0);
    return {bytes, header.header_size + header.entries_size};
  }
  if (has_magic(bytes, kElfMagic)) {
    const auto header = read_at<Elf64_Ehdr>({bytes, sizeof(Elf64_Ehdr)}, 0);
    return {bytes, std::max(header.e_shoff + header.e_shnum * sizeof(Elf64_Shdr),
                            header.e_phoff + header.e_phnum * sizeof(Elf64_Phdr))};
  }
  return bytes;
}

std::vector<Code> list_code(std::string_view image) {
  if (image.starts_with(kFatBinaryMagic)) return list_fat_binary(image);
  return image.starts_with(kElfMagic) ? list_cubin(image) : list_ptx(image);
}

CUresult choose_code(const std::vector<Code>& choices, int sm, const Code*& chosen) {
  const bool ptx_only = is_set("CUDA_FORCE_PTX_JIT");
  const auto merit = [](const Code& code) {
    return std::tuple(!code.is_ptx, !code.is_ptx || code.ptx_version <= newest_ptx_version(), code.sm);
  };
  chosen = nullptr;
  for (const Code& code : choices) {
    if (fits(code, sm) && (code.is_ptx || !ptx_only) && (!chosen || merit(code) > merit(*chosen))) chosen = &code;
  }
  if (!chosen) return CUDA_ERROR_NO_BINARY_FOR_GPU;
  if (!chosen->is_ptx) return CUDA_SUCCESS;
  if (is_set("CUDA_DISABLE_PTX_JIT")) return CUDA_ERROR_JIT_COMPILATION_DISABLED;
  return chosen->ptx_version <= newest_ptx_version() ? CUDA_SUCCESS : CUDA_ERROR_UNSUPPORTED_PTX_VERSION;
}

CUresult read_program(const Code& code, Program& program) {
  std::string_view bytes = code.stored;
  std::string expanded;
  if (code.compression != Compression::kNone) {
    if (code.full_size > kGiB) return CUDA_ERROR_INVALID_IMAGE;
    expanded.resize(code.full_size);
    const size_t size = code.compression == Compression::kZstd
                            ? ZSTD_decompress(expanded.data(), expanded.size(), bytes.data(), bytes.size())
                            : LZ4_decompress_safe(bytes.data(), expanded.data(), static_cast<int>(bytes.size()),
                                                  static_cast<int>(expanded.size()));
    if (size > expanded.size()) return CUDA_ERROR_INVALID_IMAGE;
    bytes = expanded;
  }
  program.sm = code.sm;
  (code.is_ptx ? read_ptx : read_cubin)(bytes, program);
  return CUDA_SUCCESS;
}

}  // namespace sim
