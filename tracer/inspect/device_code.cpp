#include "tracer/inspect/device_code.hpp"

#include <elf.h>

#include "tracer/format/text.hpp"

namespace gputrace {
namespace {

constexpr uint32_t kWrapperMagic = 0x466243B1;
constexpr uint32_t kContainerMagic = 0xBA55ED50;
constexpr uint32_t kElfMagic = 0x464C457F;
constexpr size_t kContainerHeader = 16;
constexpr size_t kSmallestEntryHeader = 48;
constexpr size_t kPtxPreamble = 8192;

// Zero if it lies outside the image.
template <class T>
T read_at(std::string_view image, uint64_t offset) {
  T value{};
  if (offset <= image.size() && image.size() - offset >= sizeof value) memcpy(&value, &image[offset], sizeof value);
  return value;
}

void list_container(std::string_view image, CodeList& codes) {
  std::string_view entries = slice(image, read_at<uint16_t>(image, 6), read_at<uint64_t>(image, 8));
  while (entries.size() >= kSmallestEntryHeader) {
    const auto kind = static_cast<wire::CodeKind>(read_at<uint16_t>(entries, 0));
    const auto header_size = read_at<uint32_t>(entries, 4);
    if (header_size < kSmallestEntryHeader) return;
    const auto flags = read_at<uint64_t>(entries, 40);
    wire::Code code{static_cast<uint16_t>(read_at<uint32_t>(entries, 28)), 0, kind};
    if (kind == wire::CodeKind::kPtx)
      code.ptx_version = read_at<uint16_t>(entries, 26) * 10 + read_at<uint16_t>(entries, 24);
    if ((flags & 0x100000) != 0) code.suffix = 'a';
    if ((flags & 0x200000) != 0) code.suffix = 'f';
    codes.add(code);
    entries = slice(slice(entries, header_size), read_at<uint64_t>(entries, 8));
  }
}

Elf64_Shdr section_at(std::string_view image, const Elf64_Ehdr& header, size_t index) {
  return read_at<Elf64_Shdr>(image, header.e_shoff + index * sizeof(Elf64_Shdr));
}

// CUDA 13 marks architecture-specific cubins only in attribute 9 of .nv.compat.
bool marked_specific(std::string_view image, const Elf64_Ehdr& header) {
  const std::string_view names = slice(image, section_at(image, header, header.e_shstrndx).sh_offset);
  for (size_t index = 0; index < header.e_shnum; ++index) {
    const Elf64_Shdr section = section_at(image, header, index);
    if (!slice(names, section.sh_name).starts_with(".nv.compat")) continue;
    for (auto records = slice(image, section.sh_offset, section.sh_size); records.size() >= 4;) {
      if (records[1] == 9) return records[2] == 1;
      records = slice(records, records[0] == 4 ? 4 + read_at<uint16_t>(records, 2) : 4);
    }
    break;
  }
  return false;
}

void list_cubin(std::string_view image, CodeList& codes) {
  const auto header = read_at<Elf64_Ehdr>(image, 0);
  if (header.e_machine != EM_CUDA) return;
  const bool old_layout = header.e_ident[EI_ABIVERSION] < 8;
  const bool specific =
      old_layout ? (header.e_flags & 0x800) != 0 : (header.e_flags & 8) != 0 || marked_specific(image, header);
  const auto sm = static_cast<uint16_t>((old_layout ? header.e_flags : header.e_flags >> 8) & 0xff);
  codes.add({sm, 0, wire::CodeKind::kCubin, specific ? 'a' : '\0'});
}

void list_ptx(std::string_view text, CodeList& codes) {
  wire::Code code{0, 0, wire::CodeKind::kPtx};
  for (text = slice(text, 0, kPtxPreamble); !text.empty() && code.sm == 0;) {
    std::string_view line = take_until(text, '\n');
    line = slice(line, line.find_first_not_of(" \t"));
    std::string_view number = slice(line, line.find_first_of("0123456789"));
    const size_t end = number.find_first_not_of("0123456789.");
    const std::string_view after = slice(number, end);
    number = slice(number, 0, end);
    if (line.starts_with(".version")) {
      const auto major = parse_integer<uint8_t>(take_until(number, '.')).value_or(0);
      code.ptx_version = major * 10 + parse_integer<uint8_t>(number).value_or(0);
    } else if (line.starts_with(".target")) {
      code.sm = parse_integer<uint16_t>(number).value_or(0);
      if (after.starts_with('a') || after.starts_with('f')) code.suffix = after[0];
    }
  }
  if (code.sm != 0) codes.add(code);
}

}  // namespace

void CodeList::add(wire::Code code) {
  if (size_ < std::size(codes_) && std::find(codes_, codes_ + size_, code) == codes_ + size_) codes_[size_++] = code;
}

CodeList list_device_code(std::string_view image) {
  CodeList codes;
  const auto magic = read_at<uint32_t>(image, 0);
  if (magic == kContainerMagic)
    list_container(image, codes);
  else if (magic == kElfMagic)
    list_cubin(image, codes);
  else
    list_ptx(image, codes);
  return codes;
}

bool is_fat_binary(std::string_view image) { return read_at<uint32_t>(image, 0) == kContainerMagic; }

std::string_view image_at(const void* address) {
  const auto* start = static_cast<const char*>(address);
  if (start == nullptr) return {};
  if (strnlen(start, 4) < 4) return {};
  if (read_at<uint32_t>({start, 4}, 0) == kWrapperMagic) start = read_at<const char*>({start, 16}, 8);
  if (start == nullptr) return {};
  const auto magic = read_at<uint32_t>({start, 4}, 0);
  if (magic == kContainerMagic) return {start, kContainerHeader + read_at<uint64_t>({start, kContainerHeader}, 8)};
  if (magic == kElfMagic) {
    const auto header = read_at<Elf64_Ehdr>({start, sizeof(Elf64_Ehdr)}, 0);
    return {start, std::max<size_t>(header.e_shoff + header.e_shnum * sizeof(Elf64_Shdr), sizeof header)};
  }
  return {start, strnlen(start, kPtxPreamble)};
}

}  // namespace gputrace
