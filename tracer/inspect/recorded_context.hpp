// What may be recorded of a process's environment and command line.
#pragma once

#include "tracer/format/text.hpp"

namespace gputrace {

// Traces get attached to bug reports, so only these names are recorded. None holds a path or a credential.
inline constexpr std::string_view kRecordedVariables[] = {"CUDA_VISIBLE_DEVICES",
                                                          "CUDA_DEVICE_ORDER",
                                                          "CUDA_LAUNCH_BLOCKING",
                                                          "CUDA_MODULE_LOADING",
                                                          "CUDA_FORCE_PTX_JIT",
                                                          "CUDA_DISABLE_PTX_JIT",
                                                          "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE",
                                                          "NVIDIA_VISIBLE_DEVICES",
                                                          "PYTORCH_CUDA_ALLOC_CONF",
                                                          "PYTORCH_ALLOC_CONF",
                                                          "PYTORCH_NO_CUDA_MEMORY_CACHING",
                                                          "XLA_PYTHON_CLIENT_PREALLOCATE",
                                                          "XLA_PYTHON_CLIENT_MEM_FRACTION",
                                                          "TF_FORCE_GPU_ALLOW_GROWTH",
                                                          "CUDA_DEVICE_MAX_CONNECTIONS",
                                                          "NVIDIA_TF32_OVERRIDE",
                                                          "OMP_NUM_THREADS",
                                                          "TORCHDYNAMO_DISABLE",
                                                          "TORCH_COMPILE_DISABLE",
                                                          "TORCH_DISTRIBUTED_DEBUG",
                                                          "TORCH_CUDA_ARCH_LIST",
                                                          "TORCH_NCCL_BLOCKING_WAIT",
                                                          "TORCH_NCCL_ASYNC_ERROR_HANDLING",
                                                          "NCCL_DEBUG",
                                                          "NCCL_SOCKET_IFNAME",
                                                          "NCCL_IB_DISABLE",
                                                          "NCCL_IB_HCA",
                                                          "NCCL_IB_GID_INDEX",
                                                          "NCCL_IB_TIMEOUT",
                                                          "NCCL_IB_RETRY_CNT",
                                                          "NCCL_NET",
                                                          "NCCL_NET_GDR_LEVEL",
                                                          "NCCL_P2P_DISABLE",
                                                          "NCCL_P2P_LEVEL",
                                                          "NCCL_SHM_DISABLE",
                                                          "NCCL_NVLS_ENABLE",
                                                          "NCCL_CUMEM_ENABLE",
                                                          "NCCL_CUMEM_HOST_ENABLE",
                                                          "NCCL_MNNVL_ENABLE",
                                                          "NCCL_CROSS_NIC",
                                                          "NCCL_ALGO",
                                                          "NCCL_PROTO",
                                                          "NCCL_BUFFSIZE",
                                                          "NCCL_MAX_NCHANNELS",
                                                          "NCCL_COMM_BLOCKING",
                                                          "NCCL_HOSTID",
                                                          "NCCL_MULTI_RANK_GPU_ENABLE",
                                                          "NCCL_LAUNCH_ORDER_IMPLICIT",
                                                          "RANK",
                                                          "LOCAL_RANK",
                                                          "WORLD_SIZE",
                                                          "LOCAL_WORLD_SIZE",
                                                          "SLURM_JOB_ID",
                                                          "SLURM_PROCID",
                                                          "SLURM_STEP_ID",
                                                          "SLURM_NTASKS",
                                                          "SLURM_STEP_NUM_TASKS",
                                                          "SLURM_JOB_NUM_NODES",
                                                          "SLURM_GPUS_ON_NODE",
                                                          "KUBERNETES_SERVICE_PORT",
                                                          "OMPI_COMM_WORLD_SIZE",
                                                          "PMI_SIZE"};

// Python's script or module. Code given with -c, and all later arguments, may hold secrets.
inline std::string_view script_in(std::string_view arguments) {
  take_until(arguments, '\0');
  while (!arguments.empty()) {
    const std::string_view argument = take_until(arguments, '\0');
    if (!argument.starts_with('-')) return argument;
    if (argument.starts_with("--")) continue;
    const size_t valued = argument.find_first_of("cmXW");
    if (valued == std::string_view::npos) {
      if (argument == "-") return {};
      continue;
    }
    if (argument[valued] == 'c') return {};
    const std::string_view value =
        valued + 1 < argument.size() ? slice(argument, valued + 1) : take_until(arguments, '\0');
    if (argument[valued] == 'm') return value;
  }
  return {};
}

}  // namespace gputrace
