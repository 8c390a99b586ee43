// C++ exceptions of the frameworks, at the throw, where the native stack still shows what was refused.
#include <typeinfo>

#include "shim/base/rate_limit.hpp"
#include "shim/loader/forwarding.hpp"
#include "shim/python/audit_hook.hpp"
#include "shim/recording/session.hpp"
#include "shim/stacks/site.hpp"

namespace gputrace::shim {
namespace {

// All of these keep a pointer to their message right after their virtual table. Calling what() would run their code.
bool is_framework_error(std::string_view type) {
  return (type.starts_with("N3c10") && type.ends_with("ErrorE")) || type.starts_with("N4gloo") ||
         type.starts_with("N6thrust") || type == "St13runtime_error";
}

[[gnu::noinline]] void note_throw(const void* exception, const std::type_info& type) {
  static RateLimit limit;
  if (!is_framework_error(type.name())) return;
  if (!limit.allows()) return session.writer.set_flag(wire::kSkippedExceptions);
  const Note note;
  if (!note) return;
  char message[wire::kMaxMessage];
  const size_t readable =
      read_safely(reinterpret_cast<void*>(output_of(static_cast<const char*>(exception) + sizeof(void*))), message);
  note.write_failure({.kind = wire::FailureKind::kThrown, .site = exact_site()}, {}, type.name(),
                     {message, strnlen(message, readable)});
  inspect_when_python_catches();
}

}  // namespace

extern "C" [[gnu::visibility("default")]] [[noreturn]] void gputrace_export_throw(void* exception,
                                                                                  const std::type_info* type,
                                                                                  void (*destroy)(void*)) {
  void* real = resolve_import(__builtin_return_address(0), {Library::kCxx, 0, 3 * kApisPerLibrary, "__cxa_throw"});
  if (has_called_cuda()) note_throw(exception, *type);
  reinterpret_cast<void (*)(void*, const std::type_info*, void (*)(void*))>(real)(exception, type, destroy);
  __builtin_unreachable();
}
asm(".symver gputrace_export_throw, __cxa_throw@CXXABI_1.3");

}  // namespace gputrace::shim
