// Shell completion. The scripts ask gputrace itself, which answers from its own tree of commands and options.
#pragma once

#include <span>
#include <string>

namespace CLI {
class App;
}

namespace gputrace {

inline constexpr std::string_view kCompletionRequest = "__complete";

// For "bash", "zsh" or "fish".
std::string_view completion_script(std::string_view shell);

// `words` follow the program's name, and the last is being typed. The first line of the answer is "words", "files",
// or "command N" if the words from the Nth on are another command's. Each further line is a word, a tab and its
// meaning.
std::string complete(const CLI::App& program, std::span<const std::string> words);

}  // namespace gputrace
