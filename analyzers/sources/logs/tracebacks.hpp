// Follows Python's tracebacks, and messages of several lines, through lines of many voices.
#pragma once

#include "analyzers/sources/logs/heard_line.hpp"

namespace gputrace {

class Tracebacks {
 public:
  // Whether the line continues a traceback or a message that its voice has begun.
  bool go_on(const HeardLine& line);
  // Whether the match begins a traceback or a message, or announces the next one.
  bool begin(const HeardLine& line, const Match& match);

 private:
  enum class Place { kOutside, kInFrames, kInMessage };
  struct State {
    Place place = Place::kOutside;
    uint64_t last_line = 0;
    PrintedError error;
    std::string unknown_prefix;
    size_t frame_indent = 0;
    int unfinished = 0;  // Tracebacks begun and not ended. Those of ranks without prefixes can interleave.
    bool is_interleaved = false;
    bool has_heading = false;
    bool is_ignored = false;
    bool is_original = false;  // This traceback is quoted in the voice's last error.
    bool takes_next_line = false;
    // What a line has announced of the next traceback.
    std::optional<Raised> next_how;
    int next_rank = -1;
  };

  State& state_of(const HeardLine& line);
  static void open(const HeardLine& line, State& state, std::string_view before);
  static void add_frame(const HeardLine& line, State& state, const Match& match, std::string_view text);
  static bool go_on_in_frames(const HeardLine& line, State& state, std::string_view text);
  static bool go_on_in_message(const HeardLine& line, State& state, std::string_view text);
  static void close(const HeardLine& line, State& state, std::string_view type, std::string_view message);

  std::map<const Voice*, State> states_;
  const Voice* logging_ = nullptr;  // The voice whose message from C++ may continue on the next line.
};

}  // namespace gputrace
