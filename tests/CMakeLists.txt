add_subdirectory(simulator)
add_subdirectory(programs)
if(NOT CMAKE_CROSSCOMPILING)
  add_subdirectory(benchmarks)
  add_subdirectory(accuracy)
endif()

find_package(GTest REQUIRED)
file(GLOB sources CONFIGURE_DEPENDS unit/*.cpp)
add_executable(unit_tests ${sources})
target_compile_options(unit_tests PRIVATE -O1)
compile_by_folder(unit_tests)
target_link_libraries(unit_tests PRIVATE commands trace_writer GTest::gtest_main)

add_subdirectory(fuzz)

# Built with ThreadSanitizer by fuzz/run.py.
add_executable(race_tests EXCLUDE_FROM_ALL races/race_test.cpp ../tools/report/selection.cpp ../tools/report/terminal.cpp)
target_link_libraries(race_tests PRIVATE analyzers trace_writer GTest::gtest_main)

add_test(NAME unit COMMAND unit_tests)
add_test(NAME scenarios COMMAND "${GPUTRACE_CACHE}/checks/bin/pytest" -c pytest.ini --tier quick .
         WORKING_DIRECTORY "${CMAKE_CURRENT_SOURCE_DIR}")
set_tests_properties(scenarios PROPERTIES ENVIRONMENT "BUILD_DIR=${CMAKE_BINARY_DIR};GPUTRACE_CACHE=${GPUTRACE_CACHE}")
