find_package(Threads REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS report/*.cpp profile/*.cpp commands/*.cpp attach/*.cpp run/*.cpp watch/*.cpp check/*.cpp)
add_library(commands STATIC ${sources})
target_link_libraries(commands PUBLIC analyzers PRIVATE trace_writer libraries::nlohmann_json Threads::Threads ${CMAKE_DL_LIBS}
                      cuda13_headers libraries::elfutils libraries::unwind libraries::zlib libraries::zstd libraries::lz4)
target_compile_definitions(commands PUBLIC GPUTRACE_VERSION="${PROJECT_VERSION}")
include(html/Page.cmake)
# These only assemble or read a little JSON, and that library's templates are slow to optimise.
file(GLOB json_sources profile/*.cpp commands/diff.cpp commands/profile.cpp)
set_source_files_properties(${json_sources} PROPERTIES COMPILE_OPTIONS -O1)

# `gputrace kernel install` writes this file out, so that a tarball needs no Python package.
file(READ notebook/gputrace.py magic)
file(CONFIGURE OUTPUT embedded/notebook_magic.inc CONTENT "R\"python(@magic@)python\"\n" @ONLY)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS notebook/gputrace.py)
set_source_files_properties(commands/kernel.cpp PROPERTIES INCLUDE_DIRECTORIES "${CMAKE_CURRENT_BINARY_DIR}/embedded")

add_executable(gputrace main.cpp cli/completion.cpp)
target_link_libraries(gputrace PRIVATE commands libraries::CLI11)
set_source_files_properties(main.cpp cli/completion.cpp PROPERTIES COMPILE_OPTIONS -O0)
set_target_properties(gputrace PROPERTIES RUNTIME_OUTPUT_DIRECTORY "${CMAKE_BINARY_DIR}/bin")
add_custom_command(TARGET gputrace POST_BUILD
                   COMMAND "${CMAKE_COMMAND}" -E create_symlink gputrace "${CMAKE_BINARY_DIR}/bin/gputrace-report")

include(cmake/Install.cmake)
