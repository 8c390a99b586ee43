// Points the CUDA and NCCL imports of loaded libraries at the wrappers, and back.
#pragma once

namespace gputrace::shim {

// An import that is bound lazily is left alone until its first call, so this is worth repeating.
void redirect_imports();
void restore_imports();

}  // namespace gputrace::shim
