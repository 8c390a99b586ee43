#include "analyzers/knowledge/launchers.hpp"

#include "tracer/format/text.hpp"

namespace gputrace {
namespace {

struct Launcher {
  std::string_view commands;  // Its command names, each between spaces.
  std::string_view folder;    // The folder of its Python package.
  std::string_view variable;  // A variable that it sets in its workers.
  std::string_view recipe;
};

// The first that fits decides, so those that run inside others come first. docs/launchers.md has the recipes in full.
constexpr Launcher kLaunchers[] = {
    {" ray ", "/ray/", "",
     "Ray's workers get their variables from `ray start`, so set LD_PRELOAD for that on every node, or in the "
     "runtime_env's env_vars"},
    {" deepspeed ds ", "/deepspeed/", "",
     "DeepSpeed's launcher does not pass LD_PRELOAD to other hosts; add it as a line of .deepspeed_env"},
    {" mpirun mpiexec ", "", "OMPI_COMM_WORLD_SIZE",
     "mpirun does not pass LD_PRELOAD to other hosts; write `mpirun ... gputrace run COMMAND`"},
    {" docker podman nerdctl ", "", "",
     "a container gets neither LD_PRELOAD nor the library; mount gputrace's folder, and write `gputrace run` before "
     "the container's command"},
    {" apptainer singularity enroot ", "", "",
     "a container does not see the library; bind gputrace's folder, and write `gputrace run` before the container's "
     "command"},
    {" kubectl ", "", "KUBERNETES_SERVICE_PORT",
     "every pod needs the preload and a volume for its traces; share/gputrace/kubernetes.yaml adds both"},
    {" ssh pdsh sudo ", "", "", "ssh and sudo drop LD_PRELOAD; write `gputrace run` after them"},
};

bool has_run(const Launcher& launcher, const Process& process) {
  if (!launcher.variable.empty() && process.variable(launcher.variable)) return true;
  return !launcher.folder.empty() &&
         (contains(process.program, launcher.folder) || process.stacks.has_text_with(launcher.folder));
}

}  // namespace

std::string_view recipe_for_command(std::span<const std::string> words) {
  for (const Launcher& launcher : kLaunchers) {
    for (const std::string& word : words) {
      // `python -m deepspeed.launcher.runner` names it too.
      const std::string_view name = base_name(word);
      const std::string_view program = name.ends_with(".py") ? name : slice(name, 0, name.find('.'));
      if (contains(launcher.commands, ' ' + std::string(program) + ' ')) return launcher.recipe;
    }
  }
  return {};
}

std::string_view recipe_for_job(const Job& job) {
  constexpr size_t kMostExamined = 16;
  const auto processes = std::span(job.processes).first(std::min(job.processes.size(), kMostExamined));
  for (const Launcher& launcher : kLaunchers) {
    if (std::ranges::any_of(processes, [&](const auto& process) { return has_run(launcher, *process); }))
      return launcher.recipe;
  }
  return {};
}

}  // namespace gputrace
