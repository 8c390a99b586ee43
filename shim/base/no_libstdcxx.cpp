// The standard headers mention these on paths that the shim never takes. Defining them avoids linking libstdc++.
namespace std {

[[noreturn]] void __throw_out_of_range_fmt(const char*, ...) { __builtin_trap(); }
[[noreturn]] void __glibcxx_assert_fail(const char*, int, const char*, const char*) noexcept { __builtin_trap(); }

}  // namespace std
