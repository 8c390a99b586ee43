// What the names and texts in logs and dumps stand for.
#pragma once

#include <optional>
#include <string_view>

#include "analyzers/model/failures.hpp"

namespace gputrace {

// The result of CUDA or NCCL that an error message gives in words.
std::optional<PrintedResult> result_in(std::string_view message);

// Whether the message names a sticky error, after which a process can no longer use its GPU.
bool ends_all_gpu_work(std::string_view message);

// The operation that PyTorch or NCCL names so, such as "_all_gather_base", "ALLREDUCE" or "AllReduce", with no size.
std::optional<Operation> operation_named(std::string_view name);
// The ncclDataType_t of PyTorch's "Float", "BFloat16" and so on.
uint8_t type_named(std::string_view name);

// "SIGKILL", or the C library's "Killed". Zero if it is neither.
int signal_named(std::string_view name);

}  // namespace gputrace
