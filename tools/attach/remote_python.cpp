#include "tools/attach/remote_python.hpp"

#include <set>

#include "tools/attach/python_lines.hpp"
#include "tracer/format/hash.hpp"

namespace gputrace {
namespace {

// clang-format off
constexpr PythonThreadLayout kThreadLayouts[] = {
    {9, 40, 8, 8, 176, 40, 120},
    {10, 40, 8, 8, 176, 40, 120},
    {11, 48, 16, 8, 152, 72, 136},
    {12, 48, 72, 8, 136, 68, 136},
    {13, 640, 7344, 8, 152, 68, 136},
    {14, 816, 7344, 8, 152, 68, 136},
};
// clang-format on

// Where glibc keeps the kernel's id in what a pthread_t points to.
#if defined(__x86_64__)
constexpr int kThreadIdInHandle = 720;
#elif defined(__aarch64__)
constexpr int kThreadIdInHandle = 208;
#endif

// The memory may change under the reader, so every length and chain is bounded.
constexpr size_t kDeepest = 200, kMostThreads = 4096, kLongestText = 1024, kMostItems = 4096, kLargestTable = 1 << 20;

// Before 3.11 only the file's name tells the version.
int minor_in_name(std::string_view path) {
  const std::string_view name = base_name(path);
  const std::string_view rest = slice(slice(name, name.find("python3.")), strlen("python3."));
  return parse_integer(slice(rest, 0, rest.find_first_not_of("0123456789"))).value_or(0);
}

void append_utf8(std::string& text, uint32_t point) {
  // Python stands for a path's undecodable bytes with these surrogates.
  const bool raw_byte = point >= 0xdc80 && point <= 0xdcff;
  const int following = point < 0x80 || raw_byte ? 0 : point < 0x800 ? 1 : point < 0x10000 ? 2 : 3;
  text += static_cast<char>(following == 0 ? point : 0xff80 >> following | point >> 6 * following);
  for (int left = following; left-- > 0;) text += static_cast<char>(0x80 | (point >> 6 * left & 0x3f));
}

}  // namespace

RemotePython::RemotePython(const Target& target, const AddressSpace& space, const RemoteMemory& memory)
    : memory_(memory) {
  for (const MappedFile& file : target.files) {
    const bool may_be_python = &file == &target.files.front() || base_name(file.path).starts_with("libpython3");
    if (!may_be_python || !file.has_code || (runtime_ = space.symbol(file, "_PyRuntime")) == 0) continue;
    const uint64_t version = space.symbol(file, "Py_Version");
    const int minor = version != 0 ? memory.value<uint8_t>(version + 2) : minor_in_name(file.path);
    code_type_ = space.symbol(file, "PyCode_Type");
    // Free-threaded and reference-tracing builds have larger object headers.
    if (memory.value(code_type_ + python_offset::kType) != space.symbol(file, "PyType_Type")) return;
    for (const PythonThreadLayout& row : kThreadLayouts) {
      if (row.minor == minor) threads_ = &row;
    }
    if (threads_ != nullptr) layout_ = python_layout(minor);
    return;
  }
}

std::map<int, uint64_t> RemotePython::thread_states() const {
  std::map<int, uint64_t> states;
  if (layout_ == nullptr) return states;
  uint64_t state =
      memory_.value(memory_.value(runtime_ + threads_->runtime_interpreter) + threads_->interpreter_threads);
  // Newest first, and a thread that is being started briefly carries its creator's handle: so the last one wins.
  for (size_t count = 0; state != 0 && count < kMostThreads;
       ++count, state = memory_.value(state + threads_->thread_next))
    states[memory_.value<int>(memory_.value(state + threads_->thread_handle) + kThreadIdInHandle)] = state;
  return states;
}

std::vector<RemotePython::Position> RemotePython::positions(uint64_t thread_state) const {
  std::vector<Position> found;
  uint64_t frame = memory_.value(thread_state + layout_->thread_frame);
  if (layout_->has_cframe()) frame = memory_.value(frame + layout_->cframe_frame);
  for (; frame != 0 && found.size() < kDeepest; frame = memory_.value(frame + layout_->frame_previous)) {
    constexpr uint64_t kTagBits = 7;
    const uint64_t code = memory_.value(frame + layout_->frame_code) & ~kTagBits;
    const uint64_t instruction = memory_.value(frame + layout_->frame_instruction);
    const uint64_t offset = layout_->has_frame_objects_only() ? instruction * (layout_->minor == 9 ? 1 : 2)
                                                              : instruction - code - layout_->code_instructions;
    found.push_back({frame, code, static_cast<int>(offset)});
  }
  return found;
}

std::optional<Frame> RemotePython::resolve(const Position& position) const {
  const uint64_t code = position.code;
  if (memory_.value(code + python_offset::kType) != code_type_) return std::nullopt;
  Frame frame{true, text(memory_.value(code + layout_->code_name)), text(memory_.value(code + layout_->code_file))};
  if (frame.file == "<shim>") return std::nullopt;
  const uint64_t table = memory_.value(code + threads_->code_line_table);
  const size_t size = std::min<size_t>(memory_.value(table + python_offset::kSize), kLargestTable);
  frame.line = python_line(layout_->minor, memory_.bytes(table + python_offset::kBytesData, size),
                           memory_.value<int>(code + threads_->code_first_line), position.offset);
  return frame;
}

uint64_t RemotePython::progress_fingerprint(uint64_t thread_state) const {
  uint64_t hash = 0;
  std::set<uint64_t> modules;
  for (const Position& position : positions(thread_state)) {
    if (memory_.value(position.code + python_offset::kType) != code_type_) continue;
    const uint64_t names = memory_.value(position.code + layout_->code_local_names);
    const size_t locals = std::min<size_t>(memory_.value(names + python_offset::kSize), kMostItems);
    hash = mix(mix(hash, position.code), position.offset);
    hash = hash_text(memory_.bytes(position.frame + layout_->frame_locals, locals * sizeof(uint64_t)), hash);
    if (const uint64_t globals = memory_.value(position.frame + layout_->frame_globals); modules.insert(globals).second)
      hash = hash_text(dictionary_state(globals), hash);
  }
  return hash;
}

// Bytes that differ once an entry has been set: the version tag, or from 3.11 the entries themselves.
std::string RemotePython::dictionary_state(uint64_t dictionary) const {
  constexpr int kVersionTag = 24, kKeys = 32, kLogIndexBytes = 9, kEntryCount = 24, kIndices = 32, kEntrySize = 16;
  if (layout_->has_frame_objects_only()) return memory_.bytes(dictionary + kVersionTag, sizeof(uint64_t));
  const uint64_t keys = memory_.value(dictionary + kKeys);
  const uint64_t entries = keys + kIndices + (uint64_t{1} << (memory_.value<uint8_t>(keys + kLogIndexBytes) & 31));
  return memory_.bytes(entries, std::min<size_t>(memory_.value(keys + kEntryCount), kMostItems) * kEntrySize);
}

std::string RemotePython::text(uint64_t string) const {
  const auto state = memory_.value<uint8_t>(string + python_offset::kStringState);
  const size_t width = state >> 2 & 7;
  if (width == 0 || width > sizeof(uint32_t)) return "";
  const bool compact = (state >> 5 & 1) != 0, ascii = (state >> 6 & 1) != 0;
  const uint64_t data = compact ? string + (ascii ? layout_->ascii_data : layout_->compact_data)
                                : memory_.value(string + layout_->compact_data);
  const std::string points =
      memory_.bytes(data, std::min<size_t>(memory_.value(string + python_offset::kSize), kLongestText) * width);
  std::string result;
  for (size_t i = 0; i + width <= points.size(); i += width) {
    uint32_t point = 0;
    memcpy(&point, &points[i], width);
    append_utf8(result, point);
  }
  return result;
}

}  // namespace gputrace
