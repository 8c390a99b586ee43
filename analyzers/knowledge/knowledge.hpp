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
  // All ranks run the same kernels, and their names are long.
  std::unordered_map<std::string, Meanings> of_kernels_;
};

// Of an exception of which only these are known.
Meanings meanings_of(std::string_view type, std::string_view message);

// Whether a warning of NCCL's is one that the tables know, or gives an error of CUDA's.
bool is_known_nccl_complaint(std::string_view message);

// What stands in for a message in a redacted pack: the tables' own phrases that it held, so it means what it did.
std::string redacted_message(std::string_view message);

// The driver, the runtime or NCCL.
bool is_gpu_library(std::string_view path);

}  // namespace gputrace
