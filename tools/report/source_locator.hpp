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

  std::optional<Frame> location(const Process& process, wire::Site site) override {
    return location(process.trace, site);
  }
  std::vector<Frame> stack(const Process& process, wire::Site site, bool complete) override {
    return stack(process.trace, site, complete);
  }
  std::string source_line(const Process& process, const Frame& frame) override {
    return source_line(process.trace, frame);
  }

  std::optional<Frame> location(const Trace& trace, wire::Site site);
  std::vector<Frame> stack(const Trace& trace, wire::Site site, bool complete);
  std::string source_line(const Trace& trace, const Frame& frame) const;
  bool is_users(std::string_view path) const;

 private:
  std::vector<Frame> native_stack(const Trace& trace, wire::Id innermost, bool complete);

  std::vector<std::filesystem::path> user_code_;
  Symbolizer symbolizer_;
};

}  // namespace gputrace
