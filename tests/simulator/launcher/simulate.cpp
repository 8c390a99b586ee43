// Runs a command on a simulated GPU host: puts the machine's description into the environment, then execs.
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <filesystem>

#include "common/machine.h"
#include "launcher/host_files.h"

namespace {

namespace fs = std::filesystem;

enum class Form { kSwitch, kValue, kRepeated };

struct Option {
  const char* name;
  const char* variable;
  Form form;
  const char* value;
};

constexpr Option kOptions[] = {
    {"--gpu", "SIMULATE_GPU", Form::kRepeated, "NAME:SM:GIB[:COUNT]"},
    {"--held", "SIMULATE_HELD", Form::kRepeated, "INDEX:GIB"},
    {"--driver", "SIMULATE_DRIVER", Form::kValue, "VERSION|none"},
    {"--no-peer", "SIMULATE_NO_PEER", Form::kSwitch, ""},
    {"--hmm", "SIMULATE_HMM", Form::kSwitch, ""},
    {"--integrated", "SIMULATE_INTEGRATED", Form::kSwitch, ""},
    {"--node", "SIMULATE_NODE", Form::kValue, "NUMBER"},
    {"--state", "SIMULATE_STATE", Form::kValue, "DIR"},
    {"--real-runtime", "SIMULATE_REAL_RUNTIME", Form::kSwitch, ""},
    {"--private-runtime", "SIMULATE_PRIVATE_RUNTIME", Form::kSwitch, ""},
    {"--kernel", "SIMULATE_KERNEL", Form::kRepeated,
     "NAME:slow=MS|hang|assert|illegal-address|ecc|xid=CODE[:nth=N][:gpu=INDEX][:past=BYTES]"},
    {"--fail", "SIMULATE_FAIL", Form::kRepeated, "DRIVER_FUNCTION:RESULT[:nth=N][:gpu=INDEX]"},
    {"--throttled", "SIMULATE_THROTTLED", Form::kRepeated, "INDEX:power-cap|slowdown|thermal|power-brake"},
    {"--broken", "SIMULATE_BROKEN", Form::kRepeated, "INDEX:lost|reset|reboot|drain-and-reset"},
    {"--compute-mode", "SIMULATE_COMPUTE_MODE", Form::kValue, "default|exclusive|prohibited"},
    {"--nvlink", "SIMULATE_NVLINK", Form::kSwitch, ""},
    {"--mps", "SIMULATE_MPS", Form::kSwitch, ""},
    {"--shm", "SIMULATE_SHM", Form::kValue, "MIB"},
    {"--kernel-log", "SIMULATE_KERNEL_LOG", Form::kSwitch, ""},
    {"--cgroup", "SIMULATE_CGROUP", Form::kValue, "v1|v2:MIB"},
    {"--infiniband", "SIMULATE_INFINIBAND", Form::kRepeated, "ADAPTER"},
    {"--gpu-lag", "SIMULATE_GPU_LAG", Form::kValue, "MILLISECONDS"},
    {"--fault-delay", "SIMULATE_FAULT_DELAY", Form::kValue, "LAUNCHES"},
    {"--mismatch", "SIMULATE_MISMATCH", Form::kValue, "hang|finish|finish=RANK,..."},
    {"--nccl-error", "SIMULATE_NCCL_ERROR", Form::kRepeated, "RANK:cuda|system|internal|usage|remote[:NTH]"},
    {"--nccl-says", "SIMULATE_NCCL_SAYS", Form::kValue, "TEXT|-"},
    {"--nccl-warns", "SIMULATE_NCCL_WARNS", Form::kValue, "TEXT"},
    {"--nccl-lazy-connect", "SIMULATE_NCCL_LAZY_CONNECT", Form::kSwitch, ""},
};

[[noreturn]] void exit_with_usage(int status) {
  std::FILE* out = status == 0 ? stdout : stderr;
  std::fputs("usage: simulate [OPTION...] -- COMMAND...\n", out);
  for (const Option& option : kOptions) std::fprintf(out, "  %s %s\n", option.name, option.value);
  std::exit(status);
}

[[noreturn]] void exit_with_error(const std::string& subject, int status) {
  std::fprintf(stderr, "simulate: %s: %s\n", subject.c_str(), std::strerror(errno));
  std::exit(status);
}

void append_to_variable(const char* variable, char separator, const std::string& value) {
  const char* old = std::getenv(variable);
  setenv(variable, (old && *old ? std::string(old) + separator + value : value).c_str(), 1);
}

void add_once_to_path_list(const char* variable, const std::string& value) {
  const char* old = std::getenv(variable);
  if (!old || !std::strstr(old, value.c_str())) append_to_variable(variable, ':', value);
}

// Returns the command.
char** apply_options(char** arguments) {
  for (const Option& option : kOptions) unsetenv(option.variable);
  while (*arguments) {
    const std::string word = *arguments++;
    if (word == "--" && *arguments) return arguments;
    if (word == "--help") exit_with_usage(0);
    const Option* option = std::ranges::find_if(kOptions, [&](const Option& known) { return word == known.name; });
    if (option == std::end(kOptions) || (option->form != Form::kSwitch && !*arguments)) break;
    if (option->form != Form::kRepeated) unsetenv(option->variable);
    append_to_variable(option->variable, ';', option->form == Form::kSwitch ? "1" : *arguments++);
  }
  exit_with_usage(2);
}

// Nothing of the launcher survives the exec, so later launches tidy up. The minute is for orphans of the command.
void remove_finished_states(const fs::path& parent) {
  std::error_code ignored;
  for (const auto& entry : fs::directory_iterator(parent, ignored)) {
    const int pid = std::atoi(entry.path().filename().c_str());
    const bool old = entry.last_write_time(ignored) < fs::file_time_type::clock::now() - std::chrono::minutes(1);
    if (old && pid > 0 && kill(pid, 0) != 0 && errno == ESRCH) fs::remove_all(entry.path(), ignored);
  }
}

std::string make_private_state_folder() {
  std::error_code ignored;
  const fs::path parent = fs::temp_directory_path(ignored) / ("simulated-gpu-host-" + std::to_string(getuid()));
  mkdir(parent.c_str(), 0700);
  struct stat status {};
  if (lstat(parent.c_str(), &status) != 0 || !S_ISDIR(status.st_mode) || status.st_uid != getuid()) {
    exit_with_error(parent.string() + " is not a folder of this user", 2);
  }
  remove_finished_states(parent);
  std::string folder = parent / (std::to_string(getpid()) + "-XXXXXX");
  if (!mkdtemp(folder.data())) exit_with_error(folder, 2);
  return folder;
}

void prepare_state_folder() {
  const char* chosen = std::getenv("SIMULATE_STATE");
  std::error_code error;
  const fs::path folder = fs::absolute(chosen ? chosen : make_private_state_folder(), error);
  if (!error) fs::create_directories(folder, error);
  errno = error.value();
  if (error) exit_with_error(folder, 2);
  setenv("SIMULATE_STATE", folder.c_str(), 1);
}

}  // namespace

int main(int /*count*/, char** arguments) {
  char** command = apply_options(arguments + 1);
  sim::machine();  // Rejects a malformed description now, rather than inside the job.
  prepare_state_folder();
  sim::replace_host_files();
  add_once_to_path_list("LD_AUDIT", STAND_IN_FOLDER "/libsimulate-audit.so");
  // With an auditor, glibc sizes static TLS before it has seen the program's libraries.
  add_once_to_path_list("GLIBC_TUNABLES", "glibc.rtld.optional_static_tls=65536");
  // Triton links a helper against the driver, which it would otherwise look for in the linker's cache.
  setenv("TRITON_LIBCUDA_PATH", STAND_IN_FOLDER, 1);
  execvp(command[0], command);
  exit_with_error(command[0], errno == ENOENT ? 127 : 126);
}
