# The generator of ./dev bench accuracy. See docs/contributing/accuracy-benchmark.md.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
add_executable(accuracy_jobs ${sources})
set_target_properties(accuracy_jobs PROPERTIES RUNTIME_OUTPUT_DIRECTORY "${CMAKE_BINARY_DIR}/benchmarks")
target_compile_options(accuracy_jobs PRIVATE -O1)
target_link_libraries(accuracy_jobs PRIVATE analyzers libraries::nlohmann_json)
compile_by_folder(accuracy_jobs)
