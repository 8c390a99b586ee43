// Turns lines of table.def into functions. Each line becomes a Row, which is shared by the exported symbols and by the
// wrappers that look-ups are given.
#pragma once

#include <tuple>

#include "shim/api/intercept.hpp"
#include "shim/base/entry.hpp"
#include "shim/base/vendor.hpp"
#include "shim/loader/forwarding.hpp"
#include "shim/process/missing_imports.hpp"

namespace gputrace::shim {

// What a call returns when the process has imported it but no library defines it.
template <class Result>
[[gnu::noinline, gnu::cold]] Result without_library(const void* caller, const char* symbol) {
  note_missing_call(caller, symbol);
  if constexpr (std::is_same_v<Result, cudaError_t>)
    return cudaErrorInsufficientDriver;
  else if constexpr (std::is_same_v<Result, CUresult>)
    return CUDA_ERROR_NOT_FOUND;
  else if constexpr (std::is_same_v<Result, ncclResult_t>)
    return ncclSystemError;
  else
    return Result();
}

template <class Function>
struct Signature;

template <class R, class... Arguments>
struct Signature<R(Arguments...)> {
  using Result = R;
  // For making a recorder, which may keep the address of an argument.
  using ByReference = R(const Arguments&...);
  template <size_t index>
  using Argument = std::tuple_element_t<index, std::tuple<Arguments...>>;

  // Kept out of the exported function, which then need not save its arguments across the search.
  template <class Row>
  [[gnu::noinline]] static R resolve_and_run(const Import& import, Caller caller, Arguments... arguments) {
    const void* site = caller.return_address;
    void* real = import.runs_once_per_site ? resolve_for_library(site, import) : resolve_import(site, import);
    if (real == nullptr) return without_library<R>(site, Row::kSymbol);
    return intercept<Row>(real, caller, arguments...);
  }

  template <class Row, const Import& import>
  [[gnu::always_inline]] static R exported(Caller caller, Arguments... arguments) {
    if constexpr (!import.runs_once_per_site) {
      if (void* real = known_forward_target(caller.return_address, import)) [[likely]]
        return intercept<Row>(real, caller, arguments...);
    }
    return resolve_and_run<Row>(import, caller, arguments...);
  }

  // A look-up sets Row::real[binding] before it hands this out.
  template <class Row, int binding>
  [[gnu::noinline]] static R bound(Arguments... arguments) {
    return intercept<Row>(Row::real[binding], GT_CALLER, arguments...);
  }

  // Most driver calls come from the runtime. This passes them on without the frame that recording needs.
  template <class Row, int binding>
  static R bound_under_runtime(Arguments... arguments) {
    if (this_thread.level < Level::kCuda) return bound<Row, binding>(arguments...);
    return intercept<Row>(Row::real[binding], {}, arguments...);
  }

  template <class Row, int binding>
  static void* wrapper() {
    // With other arguments, the call of bound() might not be a jump, and would hide the caller's address.
    if constexpr (Row::kNumber / kApisPerLibrary == static_cast<int>(Library::kDriver) &&
                  (std::is_scalar_v<Arguments> && ...))
      return reinterpret_cast<void*>(&bound_under_runtime<Row, binding>);
    else
      return reinterpret_cast<void*>(&bound<Row, binding>);
  }
};

template <class Row>
Api describe_row() {
  using Wrappers = Signature<typename Row::Function>;
  return {Row::kSymbol,
          Row::kBaseName,
          Row::kVersion,
          static_cast<Library>(Row::kNumber / kApisPerLibrary),
          Row::kMajors,
          Row::kPerThread,
          {Wrappers::template wrapper<Row, 0>(), Wrappers::template wrapper<Row, 1>(),
           Wrappers::template wrapper<Row, 2>()},
          Row::real};
}

template <template <int> class Row, int... index>
std::span<const Api> describe_rows(std::integer_sequence<int, index...>) {
  static_assert(sizeof...(index) <= kApisPerLibrary);
  // Filled on first use, since look-ups can come before constructors. Threads that race here write the same values.
  static Api rows[sizeof...(index)];
  static bool filled;
  if (!load_acquire(filled)) {
    ((rows[index] = describe_row<Row<index>>()), ...);
    store_release(filled, true);
  }
  return rows;
}

}  // namespace gputrace::shim

// GT_PARAMETERS(F, a, b) declares a and b with the types of F's first two parameters.
#define GT_RESCAN(...) GT_RESCAN4(GT_RESCAN4(GT_RESCAN4(__VA_ARGS__)))
#define GT_RESCAN4(...) GT_RESCAN1(GT_RESCAN1(GT_RESCAN1(GT_RESCAN1(__VA_ARGS__))))
#define GT_RESCAN1(...) __VA_ARGS__
#define GT_EMPTY_CALL ()
#define GT_PARAMETERS(Function, ...) __VA_OPT__(GT_RESCAN(GT_PARAMETER(Function, 0, __VA_ARGS__)))
#define GT_PARAMETER(Function, index, name, ...)                         \
  [[maybe_unused]] Signature<Function>::Argument<index> name __VA_OPT__( \
      , GT_PARAMETER_AGAIN GT_EMPTY_CALL(Function, index + 1, __VA_ARGS__))
#define GT_PARAMETER_AGAIN() GT_PARAMETER
#define GT_APPLY(macro, ...) macro(__VA_ARGS__)
#define GT_NAMES(...) __VA_ARGS__
#define GT_MORE_NAMES(...) __VA_OPT__(, ) __VA_ARGS__
#define GT_MORE_REFERENCES(Function, ...) __VA_OPT__(, ) GT_PARAMETERS(Signature<Function>::ByReference, __VA_ARGS__)

// The file that includes the table declares `template <int> struct Row` and kLibrary, and numbers rows from zero.
#define GT_ROW(index, symbol, base_name, version, majors, per_thread, names, ...)                                   \
  template <>                                                                                                       \
  struct Row<index> {                                                                                               \
    using Function = Function##index;                                                                               \
    static constexpr const char* kSymbol = #symbol;                                                                 \
    static constexpr const char* kBaseName = #base_name;                                                            \
    static constexpr int kVersion = version;                                                                        \
    static constexpr uint8_t kMajors = majors;                                                                      \
    static constexpr bool kPerThread = per_thread;                                                                  \
    static constexpr uint16_t kNumber = static_cast<int>(kLibrary) * kApisPerLibrary + index;                       \
    static inline void* real[kBindings];                                                                            \
    [[gnu::always_inline]] static auto recorder([[maybe_unused]] Entry entry GT_APPLY(GT_MORE_REFERENCES, Function, \
                                                                                      GT_NAMES names)) {            \
      return __VA_ARGS__;                                                                                           \
    }                                                                                                               \
  };

// A single @ makes a version that imports bind to but dlsym does not see, so probes for CUDA are not misled.
#define GT_EXPORT(index, symbol, major, node, names)                                                            \
  extern "C" [[gnu::visibility("default")]] Signature<Function##index>::Result gputrace_export_##symbol##major( \
      GT_APPLY(GT_PARAMETERS, Function##index, GT_NAMES names)) {                                               \
    static constexpr Import kImport{kLibrary, major, Row<index>::kNumber, #symbol};                             \
    return Signature<Function##index>::exported<Row<index>, kImport>(GT_CALLER GT_MORE_NAMES names);            \
  }                                                                                                             \
  asm(".symver gputrace_export_" #symbol #major ", " #symbol "@" node);

// Driver and NCCL imports carry no version, and then bind to the first node.
#define GT_UNVERSIONED "GPUTRACE"
