// Finds the kernels, their parameters and the variables in a cubin or in PTX.
#include <elf.h>

#include <algorithm>
#include <cctype>
#include <cstdlib>

#include "driver/images.h"

namespace sim {
namespace {

class Cubin {
 public:
  explicit Cubin(std::string_view bytes) : bytes_(bytes), header_(read_at<Elf64_Ehdr>(bytes, 0)) {}

  size_t section_count() const { return header_.e_shnum; }
  Elf64_Shdr section(size_t index) const {
    return read_at<Elf64_Shdr>(bytes_, header_.e_shoff + index * sizeof(Elf64_Shdr));
  }
  std::string_view contents(const Elf64_Shdr& section) const {
    return slice(bytes_, section.sh_offset, section.sh_size);
  }
  std::string_view string(size_t table, size_t offset) const {
    const std::string_view rest = slice(contents(section(table)), offset, std::string_view::npos);
    return rest.substr(0, rest.find('\0'));
  }
  std::string_view name(const Elf64_Shdr& section) const { return string(header_.e_shstrndx, section.sh_name); }

 private:
  std::string_view bytes_;
  Elf64_Ehdr header_;
};

// One record of a .nv.info section.
struct Attribute {
  char kind;
  std::string_view value;
};

std::vector<Attribute> read_attributes(std::string_view records) {
  constexpr char kSizedFormat = 4;
  std::vector<Attribute> attributes;
  for (size_t at = 0; at + 4 <= records.size();) {
    const size_t length = records[at] == kSizedFormat ? read_at<uint16_t>(records, at + 2) : 0;
    attributes.push_back({records[at + 1], slice(records, at + 4, length)});
    at += 4 + length;
  }
  return attributes;
}

void read_kernel_attributes(std::string_view records, Kernel& kernel) {
  constexpr char kMostThreads = 0x05;
  constexpr char kPackedParameter = 0x17;
  constexpr char kLargeParameter = 0x45;
  for (const auto& [kind, value] : read_attributes(records)) {
    if (value.size() < 12) continue;
    if (kind == kMostThreads) {
      kernel.most_threads = read_at<int>(value, 0) * read_at<int>(value, 4) * read_at<int>(value, 8);
    } else if (kind == kPackedParameter || kind == kLargeParameter) {
      const size_t ordinal = read_at<uint16_t>(value, 4);
      const auto word = read_at<uint32_t>(value, 8);
      kernel.parameters.resize(std::max(kernel.parameters.size(), ordinal + 1));
      kernel.parameters[ordinal] = {read_at<uint16_t>(value, 6), kind == kPackedParameter ? word >> 18 : word};
    }
  }
}

// The section that all kernels share gives each count with the index of the kernel's symbol.
void read_register_counts(const Cubin& cubin, const Elf64_Shdr& info, Program& program) {
  constexpr char kRegisterCount = 0x2f;
  const Elf64_Shdr table = cubin.section(info.sh_link);
  for (const auto& [kind, value] : read_attributes(cubin.contents(info))) {
    if (kind != kRegisterCount) continue;
    const auto symbol = read_at<Elf64_Sym>(cubin.contents(table), read_at<uint32_t>(value, 0) * sizeof(Elf64_Sym));
    const auto kernel = program.kernels.find(std::string(cubin.string(table.sh_link, symbol.st_name)));
    if (kernel != program.kernels.end()) kernel->second.registers = read_at<int>(value, 4);
  }
}

void read_shared_size(const std::string& kernel_name, const Elf64_Shdr& section, Program& program) {
  // From sm_90 on, the section includes what the system reserves in every block.
  const int reserved = program.sm >= 90 ? 1024 : 0;
  const auto kernel = program.kernels.find(kernel_name);
  if (kernel == program.kernels.end()) return;
  kernel->second.static_shared_bytes = std::max(static_cast<int>(section.sh_size) - reserved, 0);
}

void read_variables(const Cubin& cubin, const Elf64_Shdr& table, Program& program) {
  constexpr int kCudaObject = 13;
  const std::string_view symbols = cubin.contents(table);
  for (size_t offset = 0; offset < symbols.size(); offset += sizeof(Elf64_Sym)) {
    const auto symbol = read_at<Elf64_Sym>(symbols, offset);
    const int type = ELF64_ST_TYPE(symbol.st_info);
    if (type != STT_OBJECT && type != kCudaObject) continue;
    program.variables.emplace(cubin.string(table.sh_link, symbol.st_name), symbol.st_size);
  }
}

// Splits PTX into words and single punctuation marks, dropping comments.
class PtxWords {
 public:
  explicit PtxWords(std::string_view text) : rest_(text.substr(0, text.find('\0'))) {}

  // Empty at the end.
  std::string_view next() {
    skip_blanks_and_comments();
    size_t length = 0;
    while (length < rest_.size() && is_word_character(rest_[length])) ++length;
    const std::string_view word = rest_.substr(0, std::max<size_t>(length, 1));
    rest_.remove_prefix(word.size());
    return word;
  }

 private:
  static bool is_word_character(unsigned char c) { return std::isalnum(c) || c == '_' || c == '.' || c == '$'; }

  void skip_past(std::string_view end) {
    const size_t found = rest_.find(end);
    rest_.remove_prefix(found == std::string_view::npos ? rest_.size() : found + end.size());
  }

  void skip_blanks_and_comments() {
    while (!rest_.empty()) {
      if (std::isspace(static_cast<unsigned char>(rest_[0]))) {
        rest_.remove_prefix(1);
      } else if (rest_.starts_with("//")) {
        skip_past("\n");
      } else if (rest_.starts_with("/*")) {
        skip_past("*/");
      } else {
        return;
      }
    }
  }

  std::string_view rest_;
};

struct Declaration {
  std::string_view name;
  size_t size = 0;
  size_t alignment = 1;
  std::string_view end;
};

size_t to_number(std::string_view word) { return std::strtoul(std::string(word).c_str(), nullptr, 10); }

// Reads the likes of ".align 8 .b8 name[24]", and the mark that ends it.
Declaration read_declaration(PtxWords& words) {
  Declaration declared;
  bool describing_pointee = false;
  for (std::string_view word = words.next(); !word.empty(); word = words.next()) {
    if (word.find_first_of(",);=") == 0) {
      declared.end = word;
      break;
    }
    if (word.starts_with(".ptr")) {
      describing_pointee = true;
    } else if (word.ends_with(".align")) {
      const size_t alignment = to_number(words.next());
      if (!describing_pointee) declared.alignment = std::max(declared.alignment, alignment);
    } else if (word.size() > 2 && word[0] == '.' && word.find_first_of("bsuf") == 1 && std::isdigit(word[2])) {
      declared.size = to_number(word.substr(2)) / 8;
      declared.alignment = std::max(declared.alignment, declared.size);
    } else if (word == "[") {
      declared.size *= to_number(words.next());
    } else if (word[0] != '.' && word != "]") {
      declared.name = word;
    }
  }
  return declared;
}

std::vector<Parameter> read_parameter_list(PtxWords& words) {
  std::vector<Parameter> parameters;
  for (size_t offset = 0;;) {
    const Declaration declared = read_declaration(words);
    offset = (offset + declared.alignment - 1) / declared.alignment * declared.alignment;
    if (declared.size) parameters.push_back({offset, declared.size});
    offset += declared.size;
    if (declared.end != ",") return parameters;
  }
}

}  // namespace

std::string_view cubin_section(std::string_view bytes, std::string_view name) {
  const Cubin cubin(bytes);
  for (size_t i = 0; i < cubin.section_count(); ++i) {
    if (cubin.name(cubin.section(i)) == name) return cubin.contents(cubin.section(i));
  }
  return {};
}

void read_cubin(std::string_view bytes, Program& program) {
  constexpr std::string_view kInfoPrefix = ".nv.info.";
  constexpr std::string_view kSharedPrefix = ".nv.shared.";
  const Cubin cubin(bytes);
  for (size_t i = 0; i < cubin.section_count(); ++i) {
    const Elf64_Shdr section = cubin.section(i);
    const std::string_view name = cubin.name(section);
    if (section.sh_type == SHT_SYMTAB) read_variables(cubin, section, program);
    if (name.starts_with(kInfoPrefix)) {
      read_kernel_attributes(cubin.contents(section), program.kernels[std::string(name.substr(kInfoPrefix.size()))]);
    }
  }
  // Now that all kernels are known.
  for (size_t i = 0; i < cubin.section_count(); ++i) {
    const Elf64_Shdr section = cubin.section(i);
    const std::string_view name = cubin.name(section);
    if (name == ".nv.info") read_register_counts(cubin, section, program);
    if (name.starts_with(kSharedPrefix)) {
      read_shared_size(std::string(name.substr(kSharedPrefix.size())), section, program);
    }
  }
}

void read_ptx(std::string_view text, Program& program) {
  PtxWords words(text);
  for (std::string_view word = words.next(); !word.empty(); word = words.next()) {
    if (word == ".entry") {
      auto& parameters = program.kernels[std::string(words.next())].parameters;
      if (words.next() == "(") parameters = read_parameter_list(words);
    } else if (word == ".global" || word == ".const") {
      const Declaration declared = read_declaration(words);
      if (declared.size) program.variables.emplace(declared.name, declared.size);
    }
  }
}

std::string ptx_directive(std::string_view text, std::string_view directive) {
  PtxWords words(text);
  for (std::string_view word = words.next(); !word.empty(); word = words.next()) {
    if (word == directive) return std::string(words.next());
  }
  return {};
}

}  // namespace sim
