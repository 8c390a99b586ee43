// The only place that reads the wording of a message, or the name of a file, library or kernel, for what it means.
#pragma once

#include <unordered_map>

#include "analyzers/model/process.hpp"

namespace gputrace {

class Knowledge {
 public:
  // Fills in the meanings of the process, and of its exceptions, kernels and threads.
  void apply(Process& process);

 private:
  // A cache by kernel name, since all ranks run the same kernels and the names are long.
  std::unordered_map<std::string, Meanings> of_kernels_;
};

// The meanings of an exception of which only the type and the message are known.
Meanings meanings_of(std::string_view type, std::string_view message);

// Whether a warning of NCCL's is one that the tables know, or gives an error of CUDA's.
bool is_known_nccl_complaint(std::string_view message);

// The replacement for a message in a redacted pack. It keeps only the phrases that the tables match, so its meanings
// stay the same.
std::string redacted_message(std::string_view message);

// Whether the path is that of the CUDA driver, the CUDA runtime or NCCL.
bool is_gpu_library(std::string_view path);

}  // namespace gputrace
