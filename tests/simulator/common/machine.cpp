#include "common/machine.h"

#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>

namespace sim {
namespace {

[[noreturn]] void reject(const std::string& text, const char* expected) {
  std::fprintf(stderr, "simulate: cannot use '%s': expected %s\n", text.c_str(), expected);
  _exit(2);
}

std::string setting(const char* variable, const char* fallback = "") {
  const char* value = std::getenv(variable);
  return value && *value ? value : fallback;
}

double number(const std::string& text, double least, double most, const char* expected) {
  char* end = nullptr;
  const double value = std::strtod(text.c_str(), &end);
  if (text.empty() || *end || !(value >= least && value <= most)) reject(text, expected);
  return value;
}

int integer(const std::string& text, int least, int most, const char* expected) {
  if (text.find_first_not_of("0123456789") != std::string::npos) reject(text, expected);
  return static_cast<int>(number(text, least, most, expected));
}

uint64_t gibibytes(const std::string& text) {
  return static_cast<uint64_t>(number(text, 0, 4096, "a size in GiB") * 1024) * kMiB;
}

int count(const std::string& text) { return integer(text, 0, INT32_MAX, "a whole number"); }

int gpu_index(const Machine& host, const std::string& text) {
  return integer(text, 0, static_cast<int>(host.gpus.size()) - 1, "the index of one of the GPUs");
}

// The same on every run, so that tests can name a GPU.
std::array<unsigned char, 16> make_uuid(int node, int index) {
  std::array<unsigned char, 16> uuid{};
  uint64_t state = (node * kMaxGpus + index + 1) * 0x9e3779b97f4a7c15;
  for (unsigned char& byte : uuid) {
    state = state * 6364136223846793005 + 1442695040888963407;
    byte = state >> 56;
  }
  return uuid;
}

void add_gpus(Machine& host, const std::string& text) {
  const auto fields = split(text, ':');
  if (fields.size() < 3 || fields.size() > 4 || fields[0].empty()) reject(text, "NAME:SM:GIB[:COUNT]");
  for (int left = fields.size() == 4 ? count(fields[3]) : 1; left > 0; --left) {
    const int index = static_cast<int>(host.gpus.size());
    if (index == kMaxGpus) reject(text, "at most 80 GPUs");
    host.gpus.push_back({.index = index,
                         .name = fields[0],
                         .sm = integer(fields[1], 30, 999, "an SM number such as 80"),
                         .memory = gibibytes(fields[2]),
                         .pci_bus = (0x17 + 7 * index) % 256,
                         .uuid = make_uuid(host.node, index)});
  }
}

void add_held_memory(Machine& host, const std::string& text) {
  const auto fields = split(text, ':');
  if (fields.size() != 2) reject(text, "INDEX:GIB");
  Gpu& gpu = host.gpus[gpu_index(host, fields[0])];
  gpu.held += gibibytes(fields[1]);
  if (gpu.held > gpu.memory) reject(text, "no more memory than the GPU has");
}

void add_kernel_rule(Machine& host, const std::string& text) {
  const auto fields = split(text, ':');
  if (fields.size() < 2) reject(text, "NAME:EFFECT[:nth=N][:gpu=INDEX]");
  KernelRule rule{.name_part = fields[0]};
  const std::string& effect = fields[1];
  if (effect.starts_with("slow=")) {
    rule.milliseconds = count(effect.substr(5));
  } else if (effect == "hang") {
    rule.effect = KernelEffect::kHang;
  } else if (effect == "assert") {
    rule.effect = KernelEffect::kAssert;
  } else if (effect == "illegal-address") {
    rule.effect = KernelEffect::kIllegalAddress;
  } else if (effect == "ecc") {
    rule = {.name_part = fields[0], .effect = KernelEffect::kXid, .xid = 48};
  } else if (effect.starts_with("xid=")) {
    rule = {.name_part = fields[0], .effect = KernelEffect::kXid, .xid = count(effect.substr(4))};
  } else {
    reject(effect, "slow=MILLISECONDS, hang, assert, illegal-address, ecc or xid=CODE");
  }
  for (size_t i = 2; i < fields.size(); ++i) {
    if (fields[i].starts_with("nth=")) {
      rule.nth = count(fields[i].substr(4));
    } else if (fields[i].starts_with("gpu=")) {
      rule.gpu = gpu_index(host, fields[i].substr(4));
    } else if (fields[i].starts_with("past=")) {
      rule.past = count(fields[i].substr(5));
    } else {
      reject(fields[i], "nth=N, gpu=INDEX or past=BYTES");
    }
  }
  host.kernel_rules.push_back(rule);
}

void add_call_fault(Machine& host, const std::string& text) {
  const auto fields = split(text, ':');
  if (fields.size() < 2 || !fields[0].starts_with("cu")) reject(text, "DRIVER_FUNCTION:RESULT[:nth=N][:gpu=INDEX]");
  CallFault fault{fields[0], integer(fields[1], 1, 999, "a CUresult")};
  for (size_t i = 2; i < fields.size(); ++i) {
    if (fields[i].starts_with("nth=")) {
      fault.nth = count(fields[i].substr(4));
    } else if (fields[i].starts_with("gpu=")) {
      fault.gpu = gpu_index(host, fields[i].substr(4));
    } else {
      reject(fields[i], "nth=N or gpu=INDEX");
    }
  }
  host.call_faults.push_back(fault);
}

// The position of the word among the names, of which empty ones only hold a place.
int choice(const std::string& word, const std::vector<std::string>& names, const char* expected) {
  const auto found = std::find(names.begin(), names.end(), word);
  if (word.empty() || found == names.end()) reject(word, expected);
  return static_cast<int>(found - names.begin());
}

void add_broken_gpu(Machine& host, const std::string& text) {
  constexpr const char* kExpected = "INDEX:lost|reset|reboot|drain-and-reset";
  const auto fields = split(text, ':');
  if (fields.size() != 2) reject(text, kExpected);
  Gpu& gpu = host.gpus[gpu_index(host, fields[0])];
  gpu.recovery_action = choice(fields[1], {"lost", "reset", "reboot", "", "drain-and-reset"}, kExpected);
  gpu.is_lost = fields[1] == "lost";
}

void add_throttled_gpu(Machine& host, const std::string& text) {
  constexpr const char* kExpected = "INDEX:power-cap|slowdown|thermal|power-brake";
  const auto fields = split(text, ':');
  if (fields.size() != 2) reject(text, kExpected);
  host.gpus[gpu_index(host, fields[0])].clock_reasons |=
      1 << choice(fields[1], {"", "", "power-cap", "slowdown", "", "thermal", "", "power-brake"}, kExpected);
}

void set_mismatch(Machine& host, const std::string& text) {
  if (text == "finish") {
    host.mismatch_finishes_everywhere = true;
  } else if (text.starts_with("finish=")) {
    for (const auto& rank : split(text.substr(7), ',')) host.mismatch_finishes_on.push_back(count(rank));
  } else if (text != "hang") {
    reject(text, "hang, finish or finish=RANK,...");
  }
}

void add_nccl_fault(Machine& host, const std::string& text) {
  const auto fields = split(text, ':');
  constexpr const char* kExpected = "RANK:cuda|system|internal|usage|remote[:NTH]";
  if (fields.size() < 2 || fields.size() > 3) reject(text, kExpected);
  const int result = choice(fields[1], {"", "cuda", "system", "internal", "", "usage", "remote"}, kExpected);
  host.nccl_faults.push_back({count(fields[0]), result, fields.size() == 3 ? count(fields[2]) : 1});
}

Machine read_machine() {
  Machine host;
  host.node = count(setting("SIMULATE_NODE", "0"));
  for (const auto& text : split(setting("SIMULATE_GPU", "A100:80:32:4"), ';')) add_gpus(host, text);
  for (const auto& text : split(setting("SIMULATE_HELD"), ';')) add_held_memory(host, text);
  for (const auto& text : split(setting("SIMULATE_KERNEL"), ';')) add_kernel_rule(host, text);
  for (const auto& text : split(setting("SIMULATE_NCCL_ERROR"), ';')) add_nccl_fault(host, text);
  for (const auto& text : split(setting("SIMULATE_FAIL"), ';')) add_call_fault(host, text);
  for (const auto& text : split(setting("SIMULATE_BROKEN"), ';')) add_broken_gpu(host, text);
  for (const auto& text : split(setting("SIMULATE_THROTTLED"), ';')) add_throttled_gpu(host, text);
  host.nccl_text = setting("SIMULATE_NCCL_SAYS");
  host.nccl_warning = setting("SIMULATE_NCCL_WARNS");
  host.compute_mode =
      static_cast<ComputeMode>(choice(setting("SIMULATE_COMPUTE_MODE", "default"),
                                      {"default", "", "prohibited", "exclusive"}, "default, exclusive or prohibited"));
  host.has_nvlink = !setting("SIMULATE_NVLINK").empty();
  set_mismatch(host, setting("SIMULATE_MISMATCH", "hang"));
  const std::string driver = setting("SIMULATE_DRIVER", "13000");
  host.driver_version = driver == "none" ? 0 : integer(driver, 9000, 99999, "a CUDA version such as 12080, or none");
  if (const std::string delay = setting("SIMULATE_FAULT_DELAY"); !delay.empty()) host.fault_delay = count(delay);
  if (const std::string lag = setting("SIMULATE_GPU_LAG"); !lag.empty()) host.gpu_lag_milliseconds = count(lag);
  host.peer_access = setting("SIMULATE_NO_PEER").empty();
  host.integrated = !setting("SIMULATE_INTEGRATED").empty();
  host.pageable_access = host.integrated || !setting("SIMULATE_HMM").empty();
  host.nccl_lazy_connect = !setting("SIMULATE_NCCL_LAZY_CONNECT").empty() || setting("NCCL_RUNTIME_CONNECT") != "0";
  host.state_folder = setting("SIMULATE_STATE");
  return host;
}

}  // namespace

std::string Gpu::uuid_text() const {
  std::string text = "GPU";
  for (size_t i = 0; i < uuid.size(); ++i) {
    if (i == 0 || i == 4 || i == 6 || i == 8 || i == 10) text += '-';
    text += "0123456789abcdef"[uuid[i] >> 4];
    text += "0123456789abcdef"[uuid[i] & 15];
  }
  return text;
}

bool Gpu::has_bus_id(const char* text) const {
  const auto fields = split(text, ':');  // The domain in front is optional.
  return fields.size() >= 2 && std::strtol(fields[fields.size() - 2].c_str(), nullptr, 16) == pci_bus;
}

const Machine& machine() {
  // Never destroyed: programs call CUDA from exit handlers and from threads that outlive main.
  static const Machine* const host = new Machine(read_machine());
  return *host;
}

std::vector<std::string> split(const std::string& text, char separator) {
  std::vector<std::string> parts;
  if (text.empty()) return parts;
  size_t start = 0;
  for (size_t end = 0; (end = text.find(separator, start)) != std::string::npos; start = end + 1) {
    parts.push_back(text.substr(start, end - start));
  }
  parts.push_back(text.substr(start));
  return parts;
}

}  // namespace sim
