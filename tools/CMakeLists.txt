find_package(Threads REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS report/*.cpp profile/*.cpp commands/*.cpp attach/*.cpp run/*.cpp watch/*.cpp check/*.cpp pack/*.cpp)
add_library(commands STATIC ${sources})
target_link_libraries(commands PUBLIC analyzers PRIVATE trace_writer libraries::nlohmann_json Threads::Threads ${CMAKE_DL_LIBS}
                      cuda13_headers libraries::elfutils libraries::unwind libraries::zlib libraries::zstd libraries::lz4)
target_compile_definitions(commands PUBLIC GPUTRACE_VERSION="${PROJECT_VERSION}")
include(html/Page.cmake)
# Their time goes to the analyzers, and the JSON library is slow to optimise further.
target_compile_options(commands PRIVATE -O1)
compile_by_folder(commands)

# `gputrace kernel install` writes this file out, so that a tarball needs no Python package.
file(READ python/gputrace/magic.py magic)
file(CONFIGURE OUTPUT embedded/notebook_magic.inc CONTENT "R\"python(@magic@)python\"\n" @ONLY)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS python/gputrace/magic.py)
target_include_directories(commands PRIVATE "${CMAKE_CURRENT_BINARY_DIR}/embedded")

add_executable(gputrace main.cpp cli/completion.cpp)
target_link_libraries(gputrace PRIVATE commands libraries::CLI11)
target_compile_options(gputrace PRIVATE -O0)
set_target_properties(gputrace PROPERTIES UNITY_BUILD ${GPUTRACE_FOLDER_UNITS})
set_target_properties(gputrace PROPERTIES RUNTIME_OUTPUT_DIRECTORY "${CMAKE_BINARY_DIR}/bin")
add_custom_command(TARGET gputrace POST_BUILD
                   COMMAND "${CMAKE_COMMAND}" -E create_symlink gputrace "${CMAKE_BINARY_DIR}/bin/gputrace-report")

include(cmake/Install.cmake)
