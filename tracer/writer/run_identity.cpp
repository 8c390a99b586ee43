#include "tracer/writer/run_identity.hpp"

#include <csignal>

#include "tracer/format/hash.hpp"
#include "tracer/inspect/process_status.hpp"
#include "tracer/writer/clock.hpp"

namespace gputrace {
namespace {

struct RankVariables {
  const char* rank;
  const char* local_rank;
  const char* world_size;
};

// Innermost launcher first: torchrun under srun inherits Slurm's variables, which then describe the node.
constexpr RankVariables kLaunchers[] = {
    {"RANK", "LOCAL_RANK", "WORLD_SIZE"},
    {"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_SIZE"},
    {"PMI_RANK", "MPI_LOCALRANKID", "PMI_SIZE"},
    {"SLURM_PROCID", "SLURM_LOCALID", "SLURM_STEP_NUM_TASKS"},
};

int number_in(std::string_view name) { return std::max(parse_integer(variable_text(name)).value_or(-1), -1); }

const RankVariables* launcher_variables() {
  for (const RankVariables& names : kLaunchers) {
    // Every batch script has SLURM_PROCID=0, and is no rank for that.
    const bool lone_task = &names == std::end(kLaunchers) - 1 && number_in(names.world_size) < 2;
    if (number_in(names.rank) >= 0 && !lone_task) return &names;
  }
  return nullptr;
}

bool file_contains(const char* path, std::string_view needle) {
  const Descriptor file(open(path, O_RDONLY | O_CLOEXEC));
  char buffer[2048];
  size_t carried = 0;
  for (ssize_t size = 0; file && (size = read(file.get(), buffer + carried, sizeof buffer - carried)) > 0;) {
    const std::string_view text(buffer, carried + size);
    if (contains(text, needle)) return true;
    carried = std::min(text.size(), needle.size());
    memmove(buffer, text.end() - carried, carried);
  }
  return false;
}

// The start of a variable's value, as another process had it when it began; empty if it was unset.
FixedText<512> initial_value(int pid, std::string_view name) {
  const Descriptor file(open(proc_path(pid, "environ").c_str(), O_RDONLY | O_CLOEXEC));
  FixedText<512> entry;
  char buffer[1024];
  for (ssize_t size = 0; file && (size = read(file.get(), buffer, sizeof buffer)) > 0;) {
    for (std::string_view rest(buffer, size); !rest.empty();) {
      const bool ends_here = rest.find('\0') != std::string_view::npos;
      entry << take_until(rest, '\0');
      if (!ends_here) break;
      if (std::string_view value = entry.view(); take_until(value, '=') == name) return FixedText<512>() << value;
      entry.shorten(0);
    }
  }
  return {};
}

bool has_shim(int pid) {
  // The environment is quick to read, but a process that sets its title wipes it.
  return contains(initial_value(pid, "LD_PRELOAD").view(), "libgputrace") ||
         file_contains(proc_path(pid, "maps").c_str(), "/libgputrace.so");
}

// These start one job after another, each in a process group of its own.
bool starts_separate_jobs(std::string_view name) {
  for (const std::string_view host : {"bash", "sh", "dash", "zsh", "fish", "ksh", "csh", "tcsh", "sshd", "screen"}) {
    if (name == host) return true;
  }
  return name.starts_with("tmux") || name.starts_with("jupyter");
}

// A shell without job control makes its background commands ignore Ctrl-C; one with it keeps the terminal from them.
bool runs_in_background() {
  struct sigaction interrupt {};
  if (sigaction(SIGINT, nullptr, &interrupt) == 0 && interrupt.sa_handler == SIG_IGN) return true;
  if (getpgrp() == getpgid(getppid())) return false;
  const Descriptor terminal(open("/dev/tty", O_RDONLY | O_CLOEXEC | O_NOCTTY | O_NONBLOCK));
  return !terminal || tcgetpgrp(terminal.get()) != getpgrp();
}

// Whether the parent has another child that runs this program, or has only just been forked and may be about to.
bool may_have_twin(const ProcessStatus& self, const ProcessStatus& parent) {
  PathText path = proc_path(self.parent, "task/");
  path << self.parent << "/children";
  char buffer[2048];
  std::string_view children = read_small_file(path.c_str(), buffer);
  // Not every kernel lists them.
  if (children.empty()) return true;
  while (!children.empty()) {
    const int pid = parse_integer(take_until(children, ' ')).value_or(0);
    const auto sibling = pid != getpid() ? process_status(pid) : std::nullopt;
    if (!sibling) continue;
    const std::string_view name = field_text(sibling->name);
    if (name == field_text(self.name) || name == field_text(parent.name)) return true;
  }
  return false;
}

// Rank variables alone do not show it: they may be exported for all that a shell starts.
bool is_one_of_parents_ranks() {
  const RankVariables* names = launcher_variables();
  if (names == nullptr || number_in(names->world_size) < 2 || !was_started_as_rank()) return false;
  const auto self = process_status(getpid());
  const auto parent = process_status(getppid());
  if (!self || !parent || !starts_separate_jobs(parent->name)) return true;
  return runs_in_background() || may_have_twin(*self, *parent);
}

// "4242-ab12cd". A batch script, or a Slurm step of one task, may hold several runs, and gives "8812.0-4242-ab12cd".
FixedText<96> run_id_of_process(int pid, uint64_t distinction) {
  FixedText<96> id;
  if (const int job = number_in("SLURM_JOB_ID"); job >= 0) {
    id << job;
    if (const int step = number_in("SLURM_STEP_ID"); step >= 0) id << '.' << step;
    id << '-';
  }
  (id << pid << '-').append_digits(distinction & 0xffffff, 16, 6);
  return id;
}

// The run is named after the outermost ancestor that has the shim loaded.
void identify_run(wire::Identity& identity, ProcessStatus root) {
  int root_pid = identity.pid;
  for (int depth = 0; depth < 32 && root.parent > 0; ++depth) {
    const auto parent = process_status(root.parent);
    if (!parent || (parent->group != root.group && starts_separate_jobs(parent->name))) break;
    if (!has_shim(root.parent)) break;
    root_pid = root.parent;
    root = *parent;
  }
  const int64_t boot_ns = clock_ns(CLOCK_REALTIME) - clock_ns(CLOCK_BOOTTIME);
  identity.run_started_ns = boot_ns + static_cast<int64_t>(root.start) * (1'000'000'000 / sysconf(_SC_CLK_TCK));

  FixedText<96> id = shared_run_id();
  if (id.empty()) {
    const uint64_t machine = hash_text(identity.host, hash_text(identity.boot_id, identity.pid_namespace));
    id = run_id_of_process(root_pid, mix(machine, root.start));
  }
  set_field(identity.run_id, id.view());
}

}  // namespace

FixedText<96> shared_run_id() {
  FixedText<96> id;
  if (!variable_text("GPUTRACE_RUN_ID").empty()) {
    id << variable_text("GPUTRACE_RUN_ID");
  } else if (number_in("SLURM_STEP_NUM_TASKS") > 1) {
    id << variable_text("SLURM_JOB_ID") << '.' << variable_text("SLURM_STEP_ID");
    if (number_in("SLURM_RESTART_COUNT") > 0) id << '.' << variable_text("SLURM_RESTART_COUNT");
  } else if (number_in("OMPI_COMM_WORLD_SIZE") > 1 && variable("PMIX_NAMESPACE") != nullptr) {
    id << variable_text("PMIX_NAMESPACE");
  }
  return id;
}

// A launcher may start `gputrace run` once for each rank and give no id. All of those must still choose the same one.
FixedText<96> choose_run_id() {
  FixedText<96> id = shared_run_id();
  if (!id.empty()) return id;
  const int owner = is_one_of_parents_ranks() ? getppid() : getpid();
  wire::Identity machine{};
  identify_machine(machine);
  const uint64_t start = process_status(owner).value_or(ProcessStatus{}).start;
  return run_id_of_process(owner, mix(hash_text(machine.host, hash_text(machine.boot_id)), start));
}

uint64_t job_array() {
  // The variable that only a task of an array has, and the one that its tasks share.
  constexpr std::pair<const char*, const char*> kSchedulers[] = {{"SLURM_ARRAY_TASK_ID", "SLURM_ARRAY_JOB_ID"},
                                                                 {"PBS_ARRAY_INDEX", "PBS_ARRAY_ID"},
                                                                 {"LSB_JOBINDEX", "LSB_JOBID"},
                                                                 {"SGE_TASK_ID", "JOB_ID"}};
  for (const auto& [task, array] : kSchedulers) {
    if (number_in(task) >= 0 && !variable_text(array).empty()) return hash_text(variable_text(array));
  }
  return 0;
}

bool has_rank_variable() { return launcher_variables() != nullptr; }

bool was_started_as_rank() {
  const RankVariables* names = launcher_variables();
  if (names == nullptr) return false;
  if (initial_value(getppid(), names->rank).view() != variable_text(names->rank)) return true;
  // A launcher may have its node's number as its rank, which one of its workers then shares in a larger world.
  const auto parents_world = initial_value(getppid(), names->world_size);
  return !parents_world.empty() && parents_world.view() != variable_text(names->world_size);
}

void identify_rank(wire::Identity& identity) {
  const RankVariables* names = launcher_variables();
  identity.rank = names != nullptr ? number_in(names->rank) : -1;
  identity.local_rank = number_in(names != nullptr ? names->local_rank : "LOCAL_RANK");
  identity.world_size = names != nullptr ? number_in(names->world_size) : -1;
  identity.attempt = std::max(number_in("TORCHELASTIC_RESTART_COUNT"), 0);
  // torchrun's own id is no run id: people give the same one to every run.
  if (variable("MASTER_ADDR") != nullptr && identity.world_size > 1) {
    identity.rendezvous = identity.world_size;
    for (const char* name : {"MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID"}) {
      identity.rendezvous = hash_text(variable_text(name), identity.rendezvous);
    }
  }
}

void identify_process(wire::Identity& identity) {
  identify_machine(identity);
  identity.pid = getpid();
  identity.parent_pid = getppid();
  identity.nonce = mix(clock_ns(CLOCK_REALTIME), identity.pid);
  ProcessStatus without_proc{};
  without_proc.start = clock_ns(CLOCK_BOOTTIME) / (1'000'000'000 / sysconf(_SC_CLK_TCK));
  const ProcessStatus self = process_status(identity.pid).value_or(without_proc);
  identity.process_start = self.start;
  identify_run(identity, self);
  identify_rank(identity);
}

}  // namespace gputrace
