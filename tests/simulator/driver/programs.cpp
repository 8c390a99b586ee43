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

std::vector<Parameter> read_parameter_records(std::string_view records) {
  constexpr char kSizedFormat = 4;
  constexpr char kPackedParameter = 0x17;
  constexpr char kLargeParameter = 0x45;
  std::vector<Parameter> parameters;
  for (size_t at = 0; at + 4 <= records.size();) {
    const char attribute = records[at + 1];
    const size_t length = records[at] == kSizedFormat ? read_at<uint16_t>(records, at + 2) : 0;
    if (length >= 12 && (attribute == kPackedParameter || attribute == kLargeParameter)) {
      const size_t ordinal = read_at<uint16_t>(records, at + 8);
      const auto word = read_at<uint32_t>(records, at + 12);
      parameters.resize(std::max(parameters.size(), ordinal + 1));
      parameters[ordinal] = {read_at<uint16_t>(records, at + 10), attribute == kPackedParameter ? word >> 18 : word};
    }
    at += 4 + length;
  }
  return parameters;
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
  const Cubin cubin(bytes);
  for (size_t i = 0; i < cubin.section_count(); ++i) {
    const Elf64_Shdr section = cubin.section(i);
    const std::string_view name = cubin.name(section);
    if (section.sh_type == SHT_SYMTAB) read_variables(cubin, section, program);
    if (name.starts_with(kInfoPrefix)) {
      program.kernels.emplace(name.substr(kInfoPrefix.size()), read_parameter_records(cubin.contents(section)));
    }
  }
}

void read_ptx(std::string_view text, Program& program) {
  PtxWords words(text);
  for (std::string_view word = words.next(); !word.empty(); word = words.next()) {
    if (word == ".entry") {
      auto& parameters = program.kernels[std::string(words.next())];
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
