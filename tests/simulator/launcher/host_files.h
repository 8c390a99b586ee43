// Gives the command a view of its own of the host's files: /dev/shm, the kernel's log, a cgroup and InfiniBand ports.
#pragma once

namespace sim {

// By the options in the environment. Ends the process with status 2 if the system allows no such view.
void replace_host_files();

}  // namespace sim
