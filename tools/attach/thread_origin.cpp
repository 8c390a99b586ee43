#include "tools/attach/thread_origin.hpp"

#include "tracer/arch/arch.hpp"

namespace gputrace {

ThreadOrigins::ThreadOrigins(const std::vector<MappedFile>& files, const AddressSpace& space,
                             const RemoteMemory& memory)
    : memory_(memory) {
  for (const MappedFile& file : files) {
    const std::string_view name = base_name(file.path);
    if (!file.has_code || !(name.starts_with("libc.so") || name.starts_with("libpthread"))) continue;
    // For debuggers, glibc describes each field of a thread's descriptor by three words: size, count and offset.
    const auto offset_of = [&](std::string_view field) {
      const uint64_t description = space.symbol(file, field);
      return description != 0 ? memory.value<uint32_t>(description + 2 * sizeof(uint32_t)) : 0;
    };
    id_offset_ = offset_of("_thread_db_pthread_tid");
    start_routine_offset_ = offset_of("_thread_db_pthread_start_routine");
    if (start_routine_offset_ != 0) return;
  }
}

uint64_t ThreadOrigins::origin_of(int thread, const std::vector<MappedFile>& files) const {
  // The kernel knows where each thread's list of robust mutexes is, and glibc keeps that just after the thread's id.
  constexpr uint64_t kListAfterId = 16;
  uint64_t list = 0;
  size_t size = 0;
  if (id_offset_ == 0 || start_routine_offset_ == 0 || syscall(SYS_get_robust_list, thread, &list, &size) != 0)
    return 0;
  const uint64_t descriptor = list - kListAfterId - id_offset_;
  if (arch::kDescriptorNamesItself && memory_.value(descriptor) != descriptor) return 0;
  const uint64_t routine = memory_.value(descriptor + start_routine_offset_);
  const MappedFile* file = file_at(files, routine);
  if (file == nullptr || !base_name(file->path).starts_with("libstdc++")) return routine;
  // A std::thread. The routine's argument is an object whose virtual table lies in the library that made it.
  return memory_.value(memory_.value(descriptor + start_routine_offset_ + sizeof routine));
}

}  // namespace gputrace
