// Finds the user's own frame in a stack, and the text of its line.
#pragma once

#include <filesystem>

#include "analyzers/model/job.hpp"
#include "tracer/reader/symbolizer.hpp"

namespace gputrace {

class SourceLocator : public Locator {
 public:
  // Code under `user_code` counts as the user's even if it is installed.
  explicit SourceLocator(const std::vector<std::string>& user_code);

  std::optional<Frame> location(const Process& process, Site site) override;
  std::vector<Frame> stack(const Process& process, Site site, bool complete) override;
  std::string source_line(const Process& process, const Frame& frame) override;
  std::vector<SourceBlock> blocks_around(const Process& process, const Frame& frame) override;
  bool is_users(std::string_view path) const;

 private:
  std::vector<Frame> native_stack(const Process& process, uint32_t innermost, bool complete);
  // Empty unless the file may be read, and is as it was when the process ran.
  std::filesystem::path readable_source(const Process& process, const std::string& file) const;

  std::vector<std::filesystem::path> user_code_;
  std::map<std::filesystem::path, std::vector<SourceBlock>> blocks_;
  Symbolizer symbolizer_;
};

}  // namespace gputrace
