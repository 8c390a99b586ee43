#include "analyzers/model/stacks.hpp"

#include <algorithm>

namespace gputrace {
namespace {

constexpr size_t kMostFrames = 512;

template <class Entry>
const Entry* entry_of(const std::vector<Entry>& entries, uint32_t id) {
  const auto found = std::ranges::lower_bound(entries, id, {}, &Entry::id);
  return found != entries.end() && found->id == id ? &*found : nullptr;
}

// Only a damaged stack has a caller that came later, and following it could go round in a circle.
template <class Entry>
const Entry* caller_of(const std::vector<Entry>& entries, const Entry& callee) {
  return callee.caller < callee.id ? entry_of(entries, callee.caller) : nullptr;
}

}  // namespace

uint32_t Stacks::add_text(std::string_view text) {
  if (text.empty()) return 0;
  texts_.emplace_back(text);
  return texts_.size() - 1;
}

void Stacks::add_python(uint32_t id, uint32_t caller, uint32_t file, uint32_t function, int line, uint32_t source) {
  python_.push_back({id, caller, file, function, source, line});
}

uint32_t Stacks::add_python_stack(const std::vector<Frame>& frames) {
  uint32_t caller = 0;
  for (auto frame = frames.rbegin(); frame != frames.rend(); ++frame) {
    const uint32_t id = python_.empty() ? 1 : python_.back().id + 1;
    add_python(id, caller, add_text(frame->file), add_text(frame->function), frame->line, add_text(frame->source));
    caller = id;
  }
  return caller;
}

void Stacks::add_native(uint32_t id, uint32_t caller, uint32_t library, uint64_t address) {
  constexpr size_t kMostLibraries = 4096;
  size_t index = std::ranges::find(library_ids_, library) - library_ids_.begin();
  if (index == kMostLibraries)
    index = 0;
  else if (index == library_ids_.size())
    library_ids_.push_back(library);
  native_.push_back({id, caller, address, index});
}

void Stacks::shrink_to_fit() {
  texts_.shrink_to_fit();
  python_.shrink_to_fit();
  native_.shrink_to_fit();
}

std::vector<Frame> Stacks::python(uint32_t innermost) const {
  constexpr size_t kUsualDepth = 24;
  std::vector<Frame> frames;
  if (innermost != 0) frames.reserve(kUsualDepth);
  for (const PythonEntry* entry = entry_of(python_, innermost); entry != nullptr && frames.size() < kMostFrames;
       entry = caller_of(python_, *entry)) {
    frames.push_back(
        {true, texts_[entry->function], texts_[entry->file], entry->line, "", texts_[entry->source], entry->id});
  }
  return frames;
}

std::vector<NativeFrame> Stacks::native(uint32_t innermost) const {
  std::vector<NativeFrame> frames;
  for (const NativeEntry* entry = entry_of(native_, innermost); entry != nullptr && frames.size() < kMostFrames;
       entry = caller_of(native_, *entry)) {
    const auto library = libraries.find(library_ids_[entry->library]);
    frames.push_back({library != libraries.end() ? &library->second : nullptr, entry->address});
  }
  return frames;
}

bool Stacks::has_text_with(std::string_view part) const {
  return std::ranges::any_of(texts_, [&](std::string_view text) { return text.find(part) != std::string_view::npos; });
}

std::string_view Stacks::library_of(uint32_t native_frame) const {
  const NativeEntry* entry = entry_of(native_, native_frame);
  const auto library = entry != nullptr ? libraries.find(library_ids_[entry->library]) : libraries.end();
  return library != libraries.end() ? std::string_view(library->second.path) : "";
}

}  // namespace gputrace
