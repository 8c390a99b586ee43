#include "tools/attach/remote_python.hpp"

#include <array>
#include <set>

#include "tracer/arch/arch.hpp"
#include "tracer/format/hash.hpp"
#include "tracer/inspect/python_lines.hpp"
#include "tracer/inspect/python_walker.hpp"

namespace gputrace {
namespace {

// The memory may change under the reader, so every length and chain is bounded.
constexpr size_t kMostThreads = 4096, kLongestText = 1024, kMostItems = 4096, kLargestTable = 1 << 20;

// Spares a system call for each character of a string.
class ReadAhead {
 public:
  explicit ReadAhead(const RemoteMemory& memory) : memory_(memory) {}

  template <class T>
  T value(uint64_t address) const {
    constexpr size_t kWindow = 512;
    if (address < start_ || address - start_ + sizeof(T) > bytes_.size()) {
      start_ = address;
      bytes_ = memory_.bytes(address, kWindow);
    }
    T result{};
    if (bytes_.size() >= sizeof result) memcpy(&result, &bytes_[address - start_], sizeof result);
    return result;
  }

 private:
  const RemoteMemory& memory_;
  mutable uint64_t start_ = 0;
  mutable std::string bytes_;
};

// Before 3.11 only the file's name tells the version.
int minor_in_name(std::string_view path) {
  const std::string_view name = base_name(path);
  const std::string_view rest = slice(slice(name, name.find("python3.")), strlen("python3."));
  return parse_integer(slice(rest, 0, rest.find_first_not_of("0123456789"))).value_or(0);
}

}  // namespace

RemotePython::RemotePython(const std::vector<MappedFile>& files, const AddressSpace& space, const RemoteMemory& memory)
    : memory_(memory) {
  for (const MappedFile& file : files) {
    const bool may_be_python = &file == &files.front() || base_name(file.path).starts_with("libpython3");
    if (!may_be_python || !file.has_code || (runtime_ = space.symbol(file, "_PyRuntime")) == 0) continue;
    const uint64_t version = space.symbol(file, "Py_Version");
    const int minor = version != 0 ? memory.value<uint8_t>(version + 2) : minor_in_name(file.path);
    code_type_ = space.symbol(file, "PyCode_Type");
    layout_ = python_layout(minor, memory.value<std::array<uint64_t, kPublishedWords>>(runtime_));
    // A build that traces references has a larger object header.
    if (layout_ && member(code_type_, python_offset::kType) != space.symbol(file, "PyType_Type")) layout_.reset();
    return;
  }
}

std::map<int, uint64_t> RemotePython::thread_states() const {
  std::map<int, uint64_t> states;
  if (!layout_) return states;
  uint64_t state = memory_.value(memory_.value(runtime_ + layout_->runtime_interpreter) + layout_->interpreter_threads);
  // The list is newest first, and a thread that is being started briefly carries its creator's handle, so the last
  // entry for an id wins.
  for (size_t count = 0; state != 0 && count < kMostThreads;
       ++count, state = memory_.value(state + layout_->thread_next))
    states[memory_.value<int>(memory_.value(state + layout_->thread_handle) + arch::kThreadIdInHandle)] = state;
  return states;
}

std::vector<RemotePython::Position> RemotePython::positions(uint64_t thread_state) const {
  std::vector<Position> found;
  const PythonWalker frames(memory_, *layout_, code_type_);
  frames.walk(frames.innermost(thread_state), [&](uint64_t frame) {
    found.push_back({frame, frames.code_of(frame), frames.instruction_offset(frame)});
    return true;
  });
  return found;
}

std::optional<Frame> RemotePython::resolve(const Position& position) const {
  const uint64_t code = position.code;
  if (!PythonWalker(memory_, *layout_, code_type_).is_program_code(code)) return std::nullopt;
  Frame frame{true, text(memory_.value(code + layout_->code_name)), text(memory_.value(code + layout_->code_file))};

  const uint64_t table = memory_.value(code + layout_->code_line_table);
  const size_t size = std::min<size_t>(member(table, python_offset::kSize), kLargestTable);
  frame.line =
      python_line(layout_->minor, memory_.bytes(table + python_offset::kBytesData + layout_->header_growth, size),
                  memory_.value<int>(code + layout_->code_first_line), position.offset);
  return frame;
}

std::optional<SightedException> RemotePython::exception_in_flight(uint64_t thread_state) const {
  using namespace python_offset;
  const PythonWalker walker(memory_, *layout_, code_type_);
  const uint64_t exception = walker.exception_in_flight(thread_state);
  if (exception == 0) return std::nullopt;
  const auto name_of_type = [&](uint64_t object) {
    const std::string bytes = memory_.bytes(member(member(object, kType), kTypeName), 128);
    return bytes.substr(0, bytes.find('\0'));
  };
  SightedException seen{name_of_type(exception)};
  const uint64_t arguments = member(exception, kExceptionArguments);
  const uint64_t first = member(arguments, kSize) != 0 ? memory_.value(arguments + layout_->tuple_items) : 0;
  if (walker.is_a(first, PythonFamily::kString)) seen.message = text(first);
  uint64_t entry = memory_.value(exception + layout_->exception_traceback);
  for (size_t depth = 0; depth < walker.kDeepest && name_of_type(entry) == "traceback"; ++depth) {
    const uint64_t frame = walker.frame_of_object(member(entry, kTracebackFrame));
    if (auto resolved = resolve({frame, walker.code_of(frame), static_cast<int>(member(entry, kTracebackInstruction))}))
      seen.traceback.insert(seen.traceback.begin(), std::move(*resolved));
    entry = member(entry, kTracebackNext);
  }
  return seen;
}

uint64_t RemotePython::progress_fingerprint(uint64_t thread_state) const {
  uint64_t hash = 0;
  std::set<uint64_t> modules;
  for (const Position& position : positions(thread_state)) {
    if (member(position.code, python_offset::kType) != code_type_) continue;
    const uint64_t names = memory_.value(position.code + layout_->code_local_names);
    const size_t locals = std::min<size_t>(member(names, python_offset::kSize), kMostItems);
    hash = mix(mix(hash, position.code), position.offset);
    hash = hash_text(memory_.bytes(position.frame + layout_->frame_locals, locals * sizeof(uint64_t)), hash);
    if (const uint64_t globals = memory_.value(position.frame + layout_->frame_globals); modules.insert(globals).second)
      hash = hash_text(dictionary_state(globals), hash);
  }
  return hash;
}

// Bytes that differ once an entry has been set: the version tag, or from 3.11 the entries themselves.
std::string RemotePython::dictionary_state(uint64_t dictionary) const {
  constexpr int kVersionTag = 24, kLogIndexBytes = 9, kEntryCount = 24, kIndices = 32, kEntrySize = 16;
  if (layout_->has_frame_objects_only()) return memory_.bytes(dictionary + kVersionTag, sizeof(uint64_t));
  const uint64_t keys = member(dictionary, python_offset::kDictKeys);
  const uint64_t entries = keys + kIndices + (uint64_t{1} << (memory_.value<uint8_t>(keys + kLogIndexBytes) & 31));
  return memory_.bytes(entries, std::min<size_t>(memory_.value(keys + kEntryCount), kMostItems) * kEntrySize);
}

std::string RemotePython::text(uint64_t string) const {
  char buffer[kLongestText];
  return std::string(PythonWalker(ReadAhead(memory_), *layout_, code_type_).text(string, buffer));
}

}  // namespace gputrace
