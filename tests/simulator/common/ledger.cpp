#include "common/ledger.h"

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <cstring>
#include <span>

#include "common/shared_file.h"

namespace sim::ledger {
namespace {

constexpr int kMaxProcesses = 512;
constexpr int kOutsiderPid = 4190000;  // Plus the GPU's index: the owner of the memory given with --held.

struct Account {
  std::atomic<int> pid;
  std::atomic<uint64_t> bytes[kMaxGpus];
};

std::span<Account> accounts() {
  static Account* const first = [] {
    const Machine& host = machine();
    void* shared = nullptr;
    if (!host.state_folder.empty()) {
      const std::string path = host.state_folder + "/memory-" + std::to_string(host.node);
      shared = map_shared_file(path, kMaxProcesses * sizeof(Account));
    }
    return shared ? static_cast<Account*>(shared) : new Account[kMaxProcesses]();
  }();
  return {first, kMaxProcesses};
}

// A zombie has given its memory back already.
bool is_alive(int pid) {
  char text[256] = {};
  const int file = open(("/proc/" + std::to_string(pid) + "/stat").c_str(), O_RDONLY | O_CLOEXEC);
  if (file < 0) return false;
  const bool readable = read(file, text, sizeof text - 1) > 0;
  close(file);
  const char* name_end = std::strrchr(text, ')');
  return readable && name_end && name_end[2] != 'Z';
}

Account* open_account() {
  for (Account& account : accounts()) {
    int owner = account.pid;
    // Our own pid is there if this process used CUDA before an exec.
    if (owner != 0 && owner != getpid() && is_alive(owner)) continue;
    if (!account.pid.compare_exchange_strong(owner, getpid())) continue;
    for (auto& bytes : account.bytes) bytes = 0;
    return &account;
  }
  return nullptr;
}

Account* own_account() {
  static Account* const account = open_account();
  return account;
}

uint64_t used_by_living(const Gpu& gpu) {
  uint64_t total = 0;
  for (const Holder& holder : holders(gpu)) total += holder.bytes;
  return total;
}

}  // namespace

bool charge(const Gpu& gpu, uint64_t bytes) {
  if (bytes > gpu.memory || !own_account()) return false;
  // Charging before checking needs no lock, which a killed process could leave held.
  own_account()->bytes[gpu.index] += bytes;
  uint64_t upper_bound = gpu.held;
  for (const Account& account : accounts()) {
    if (account.pid == 0) break;
    upper_bound += account.bytes[gpu.index];
  }
  if (upper_bound <= gpu.memory || used_by_living(gpu) <= gpu.memory) return true;
  refund(gpu, bytes);
  return false;
}

void refund(const Gpu& gpu, uint64_t bytes) { own_account()->bytes[gpu.index] -= bytes; }

std::vector<Holder> holders(const Gpu& gpu) {
  std::vector<Holder> found;
  if (gpu.held) found.push_back({kOutsiderPid + gpu.index, gpu.held});
  for (const Account& account : accounts()) {
    const Holder holder{account.pid, account.bytes[gpu.index]};
    if (holder.pid == 0) break;
    if (holder.bytes && is_alive(holder.pid)) found.push_back(holder);
  }
  return found;
}

uint64_t used(const Gpu& gpu) { return std::min(used_by_living(gpu), gpu.memory); }

}  // namespace sim::ledger
