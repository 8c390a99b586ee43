# run.py builds these, in a folder of their own. Any other build only lets clang-tidy see them.
function(add_fuzzer name library)
  add_executable(fuzz_${name} EXCLUDE_FROM_ALL fuzz_${name}.cpp ${ARGN})
  target_link_libraries(fuzz_${name} PRIVATE ${library})
  target_link_options(fuzz_${name} PRIVATE -fsanitize=fuzzer)
endfunction()

add_library(fuzz_reports STATIC EXCLUDE_FROM_ALL reports.cpp)
target_link_libraries(fuzz_reports PUBLIC commands)

add_fuzzer(device_code inspect)
add_fuzzer(python_lines inspect)
add_fuzzer(package commands)
add_fuzzer(mask analyzers)
add_fuzzer(dump fuzz_reports)
add_fuzzer(log fuzz_reports)
add_fuzzer(pack fuzz_reports)
add_fuzzer(trace fuzz_reports)

if(CMAKE_BUILD_TYPE STREQUAL Sanitized)
  include(CompileLess.cmake)
endif()
