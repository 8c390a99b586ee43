// GPUs, kernels and calls as a report words them.
#pragma once

#include "analyzers/describe/words.hpp"
#include "analyzers/knowledge/purposes.hpp"
#include "analyzers/model/process.hpp"
#include "tracer/format/text.hpp"

namespace gputrace {

// "cuda:1", with " (nvidia-smi GPU 5)" where that differs.
std::string gpu_name(const Process& process, int ordinal);
// "cuda:0-5 = nvidia-smi 1-6"
std::string ordinal_map(const std::vector<Device>& devices);

// "vectorized_elementwise_kernel<FillFunctor>"
std::string short_kernel_name(std::string_view mangled);
std::string kernel_name(const Process& process, uint32_t kernel);
// Empty for a kernel with a C name.
std::vector<std::string> parameter_types(std::string_view mangled);
// "sm_75, sm_80, PTX for compute_90"
std::string code_list(const std::vector<Code>& codes);

// "cudaErrorMemoryAllocation (2)"
std::string result_name(const Call& call);
std::string_view memory_name(Memory kind);
std::string_view type_name(uint8_t type);
std::string_view operation_name(OperationKind operation);
std::string_view reduction_name(uint8_t reduction);
// "all_reduce(sum) of 10 x float32"
std::string describe(const Operation& operation);
Purpose purpose_of(const Process& process, const Operation& operation);
// "model.layers.3"; empty if unknown.
std::string module_name(const Process& process, const Operation& operation);
// "all_gather for model.vision (FSDP)", "a barrier"; or as above, if its purpose is unknown.
std::string describe(const Process& process, const Operation& operation);
// "cudaMalloc of 1 GiB"
std::string describe(const Process& process, const Call& call);
// "cudaMalloc of 1 GiB returned cudaErrorMemoryAllocation (2)"
std::string outcome_of(const Process& process, const Call& call);
// A kernel's name, or "a CUDA graph".
std::string describe(const Process& process, const Work& work);
// "[8, 12] int64"
std::string describe(const Value& value);
// "RuntimeError: ..."
std::string describe(const Exception& exception);
std::string describe(const CaughtExceptions& caught);

}  // namespace gputrace
