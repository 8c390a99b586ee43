#include "tools/cli/completion.hpp"

#include <CLI/App.hpp>
#include <CLI/Config.hpp>
#include <CLI/Formatter.hpp>

#include "analyzers/diagnose.hpp"

namespace gputrace {
namespace {

constexpr std::string_view kBash = R"script(_gputrace() {
  local word typed=${COMP_WORDS[COMP_CWORD]} answer=()
  [[ $typed == = ]] && typed=
  mapfile -t answer < <("${1/#\~/$HOME}" __complete "${COMP_WORDS[@]:1:COMP_CWORD}" 2>/dev/null)
  COMPREPLY=()
  case ${answer[0]-} in
    words)
      for word in "${answer[@]:1}"; do
        [[ $word == "$typed"* ]] && COMPREPLY+=("${word%%$'\t'*}")
      done
      compopt +o default 2>/dev/null
      ;;
    command*)
      if declare -F _command_offset >/dev/null; then
        _command_offset "${answer[0]#command }"
      elif ((COMP_CWORD == ${answer[0]#command })); then
        mapfile -t COMPREPLY < <(compgen -c -- "$typed")
      fi
      ;;
  esac
  return 0
}
complete -o default -F _gputrace gputrace gputrace-report
)script";

constexpr std::string_view kZsh = R"script(#compdef gputrace gputrace-report
_gputrace() {
  local -a answer choices
  answer=("${(@f)$(${~words[1]} __complete "${(@)words[2,CURRENT]}" 2>/dev/null)}")
  case $answer[1] in
    words)
      compset -P '--*='
      choices=("${(@)answer[2,-1]/$'\t'/:}")
      _describe value choices
      ;;
    command*)
      local skipped=${answer[1]#command }
      shift $skipped words
      ((CURRENT -= skipped))
      _normal
      ;;
    *)
      compset -P '--*='
      _files
      ;;
  esac
}
if [[ $funcstack[1] == _gputrace ]]; then _gputrace "$@"; else compdef _gputrace gputrace gputrace-report; fi
)script";

constexpr std::string_view kFish = R"script(function __gputrace_complete
    set -l words (commandline -opc)
    set -l typed (commandline -ct)
    set -l answer ($words[1] __complete $words[2..] "$typed" 2>/dev/null)
    switch "$answer[1]"
        case words
            set -l option (string match -r -- '^--[^=]*=' "$typed")
            printf '%s\n' "$option"$answer[2..]
        case 'command*'
            set -l first (math (string split ' ' $answer[1])[2] + 1)
            complete --do-complete=(string join ' ' -- (string escape -- $words[$first..]) "$typed")
        case '*'
            __fish_complete_path "$typed"
    end
end
complete -c gputrace -f -a '(__gputrace_complete)'
complete -c gputrace-report -f -a '(__gputrace_complete)'
)script";

std::string lines_of(std::string_view words) {
  std::string lines;
  while (!words.empty()) lines += fmt::format("{}\t\n", take_until(words, ','));
  return lines;
}

std::string values_of(const CLI::Option& option) {
  const std::string type = option.get_type_name(), name = option.get_name();
  if (const size_t open = type.find('{'); open != std::string::npos)
    return "words\n" + lines_of(slice(type, open + 1, type.find('}') - open - 1));
  if (type == "RULE" || name == "RULE") {
    std::string lines = "words\n";
    for (const Rule* rule : all_rules()) lines += lines_of(rule->name);
    return lines;
  }
  if (type == "GPU") {
    return "words\n" + lines_of(
                           "V100,T4,A10,A100,L4,L40S,H100,H200,B200,B300,RTX3090,RTX4090,RTX5090,sm_70,sm_75,"
                           "sm_80,sm_86,sm_89,sm_90,sm_100,sm_103,sm_120");
  }
  return type == "FILE" || type == "PATH" || name == "PATH" ? "files\n" : "words\n";
}

std::string options_of(const CLI::App& command) {
  std::string lines = "words\n";
  for (const CLI::Option* option : command.get_options()) {
    for (const std::string& name : option->get_lnames())
      lines += fmt::format("--{}\t{}\n", name, option->get_description());
  }
  return lines;
}

std::vector<const CLI::App*> commands_of(const CLI::App& command) {
  return command.get_subcommands([](const CLI::App*) { return true; });
}

const CLI::Option* option_with_value(const CLI::App& command, std::string_view word) {
  if (!word.starts_with('-')) return nullptr;
  const CLI::Option* option = command.get_option_no_throw(std::string(take_until(word, '=')));
  return option != nullptr && option->get_items_expected_max() > 0 ? option : nullptr;
}

}  // namespace

std::string_view completion_script(std::string_view shell) {
  return shell == "bash" ? kBash : shell == "zsh" ? kZsh : kFish;
}

std::string complete(const CLI::App& program, std::span<const std::string> words) {
  const CLI::App* command = &program;
  const CLI::Option* awaiting = nullptr;
  for (size_t index = 0; index < words.size(); ++index) {
    const std::string& word = words[index];
    const bool is_last = index + 1 == words.size();
    if (awaiting != nullptr) {
      if (is_last) return values_of(*awaiting);
      // bash makes three words of --format=json.
      if (word != "=") awaiting = nullptr;
    } else if (command->get_name() == "run" && (!word.starts_with('-') || (word == "--" && !is_last))) {
      return fmt::format("command {}\n", index + (word == "--" ? 2 : 1));
    } else if (word.starts_with('-')) {
      const CLI::Option* option = option_with_value(*command, word);
      if (is_last) return option != nullptr && contains(word, "=") ? values_of(*option) : options_of(*command);
      if (!contains(word, "=")) awaiting = option;
    } else if (!is_last) {
      for (const CLI::App* next : commands_of(*command)) {
        if (next->get_name() == word) command = next;
      }
    }
  }
  for (const CLI::Option* option : command->get_options()) {
    if (option->get_positional()) return values_of(*option);
  }
  std::string lines = "words\n";
  for (const CLI::App* next : commands_of(*command))
    lines += fmt::format("{}\t{}\n", next->get_name(), next->get_description());
  return commands_of(*command).empty() ? options_of(*command) : lines;
}

}  // namespace gputrace
