// Processes, GPUs, kernels and calls as a report words them.
#pragma once

#include "analyzers/describe/words.hpp"
#include "analyzers/model/job.hpp"

namespace gputrace {

using Processes = std::vector<const Process*>;

// "rank 1", or "process 41" if it has no rank.
std::string name_of(const Process& process);
// "ranks 0, 2-3"
std::string names_of(const Processes& processes);
std::vector<int> ranks_of(const Processes& processes);
// "was killed by SIGKILL"
std::string ending_of(const Process& process);

// "cuda:1", with " (nvidia-smi GPU 5)" where that differs.
std::string gpu_name(const Process& process, int ordinal);
// "cuda:0-5 = nvidia-smi 1-6"
std::string ordinal_map(const std::vector<wire::Device>& devices);

// "vectorized_elementwise_kernel<FillFunctor>"
std::string short_kernel_name(std::string_view mangled);
std::string kernel_name(const Trace& trace, wire::Id kernel);
// Empty for a kernel with a C name.
std::vector<std::string> parameter_types(std::string_view mangled);
// "sm_75, sm_80, PTX for compute_90"
std::string code_list(const std::vector<wire::Code>& codes);

// "cudaErrorMemoryAllocation (2)"
std::string result_name(const Event& call);
std::string_view memory_name(wire::Memory kind);
std::string_view type_name(uint8_t type);
std::string_view operation_name(wire::Operation operation);
std::string_view reduction_name(uint8_t reduction);
// "all_reduce(sum) of 10 x float32"
std::string describe(const Operation& operation);
// "cudaMalloc of 1 GiB"
std::string describe(const Trace& trace, const Event& call);
// "[8, 12] int64"
std::string describe(const wire::Value& value);
// "RuntimeError: ..."
std::string describe(const Failure& failure);

}  // namespace gputrace
