# Shortens a sanitized build: only what reads input is sanitized and optimised.
get_target_property(sources commands SOURCES)
list(FILTER sources INCLUDE REGEX "/(saved_samples|saved_sighting|side_file|binary|bytes|wheel|dump|export)\\.cpp$")
set_source_files_properties(${sources} TARGET_DIRECTORY commands PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
foreach(folder commands attach run watch check)
  set_source_files_properties("${PROJECT_BINARY_DIR}/tools/CMakeFiles/commands.dir/Unity/unity_${folder}_cxx.cxx"
                              TARGET_DIRECTORY commands PROPERTIES COMPILE_OPTIONS "-O0;-fno-sanitize=all")
endforeach()

get_target_property(sources unit_tests SOURCES)
list(FILTER sources INCLUDE REGEX "/(input_test|parsing_test|writer_test)\\.cpp$")
set_target_properties(unit_tests PROPERTIES SOURCES "${sources}")
target_compile_options(unit_tests PRIVATE -O0 -fno-sanitize=fuzzer-no-link)
