// A process's stacks, as a tree: each frame names its caller.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "analyzers/model/units.hpp"
#include "tracer/values/frame.hpp"

namespace gputrace {

struct Library {
  std::string path;
  std::string build_id;    // Empty if it has none.
  int version = 0;         // Of a CUDA runtime or NCCL that the job called.
  std::string first_user;  // The path of the library that brought it in, if that is known.
  bool was_preloaded = false;
  bool is_on_library_path = false;
};

struct NativeFrame {
  const Library* library;  // Null if the address was in none.
  uint64_t address;        // The return address, less the library's base.
};

// Ids are the importer's to choose. They must rise as frames are added, and a caller comes before its callees.
class Stacks {
 public:
  // For the other calls here. Zero is the empty text.
  uint32_t add_text(std::string_view text);
  void add_python(uint32_t id, uint32_t caller, uint32_t file, uint32_t function, int line, uint32_t source = 0);
  void add_native(uint32_t id, uint32_t caller, uint32_t library, uint64_t address);

  // Adds a Python stack whose frames are given innermost first, and returns its innermost one.
  uint32_t add_python_stack(const std::vector<Frame>& frames);
  void shrink_to_fit();

  // Innermost first, like all stacks.
  std::vector<Frame> python(uint32_t innermost) const;
  std::vector<NativeFrame> native(uint32_t innermost) const;
  // The path of the library that one native frame is in; empty if unknown.
  std::string_view library_of(uint32_t native_frame) const;

  // Whether the name of any frame's file or function holds this.
  bool has_text_with(std::string_view part) const;

  std::map<uint32_t, Library> libraries;

 private:
  struct PythonEntry {
    uint32_t id, caller, file, function, source;
    int line;
  };
  // Small, because a rank of PyTorch has thousands.
  struct NativeEntry {
    uint32_t id, caller;
    uint64_t address : 48;
    uint64_t library : 16;  // In `library_ids_`.
  };

  std::vector<std::string> texts_{""};
  std::vector<PythonEntry> python_;
  std::vector<NativeEntry> native_;
  std::vector<uint32_t> library_ids_{0};
};

}  // namespace gputrace
