# The programs behind ./dev bench. See docs/performance.md.
find_package(benchmark REQUIRED)

set(output "${CMAKE_BINARY_DIR}/benchmarks")
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY "${output}")
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY "${output}")

add_executable(write_job write_job.cpp)
target_link_libraries(write_job PRIVATE trace_writer)

add_executable(copy_ranks copy_ranks.cpp)
# `gputrace run` treats a process as a GPU job's once it has loaded a driver.
target_link_libraries(copy_ranks PRIVATE trace_writer trace_reader libraries::zstd null_driver)
target_link_options(copy_ranks PRIVATE LINKER:--no-as-needed)

# Calls within these bind locally, as in NVIDIA's libraries.
function(add_null_library name file major)
  add_library(null_${name} SHARED null/${name}.cpp)
  set_target_properties(null_${name} PROPERTIES OUTPUT_NAME ${file} SUFFIX .so.${major}
                                                LIBRARY_OUTPUT_DIRECTORY "${output}/null")
  target_link_libraries(null_${name} PUBLIC trace_format cuda13_headers nccl_headers PRIVATE ${CMAKE_DL_LIBS})
  target_link_options(null_${name} PRIVATE LINKER:-Bsymbolic)
endfunction()

add_null_library(driver cuda 1)
add_null_library(runtime cudart 13)
add_null_library(nccl nccl 2)
target_link_options(null_runtime PRIVATE "LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/null/runtime.map")
add_dependencies(null_runtime null_driver)

add_library(call_loops SHARED calls.cpp floor.cpp)
target_link_libraries(call_loops PRIVATE null_runtime null_nccl trace_writer benchmark::benchmark)

add_executable(native_caller native_caller.cpp)
target_link_libraries(native_caller PRIVATE call_loops)

# libgcc comes first, because some builds of libunwind define its functions too.
find_library(local_unwind_LIBRARY unwind REQUIRED)
add_executable(unwinders unwinders.cpp)
target_link_libraries(unwinders PRIVATE gcc_s ${local_unwind_LIBRARY} libraries::unwind ${CMAKE_DL_LIBS})
foreach(bytes 1000 1000000)
  add_library(frame_of_${bytes} MODULE unwinders_plugin.c)
  target_compile_definitions(frame_of_${bytes} PRIVATE FRAME_BYTES=${bytes})
  target_compile_options(frame_of_${bytes} PRIVATE -fno-stack-clash-protection -fomit-frame-pointer)
endforeach()

# ./dev bench installs LTTng; other builds do without.
find_package(PkgConfig REQUIRED)
pkg_check_modules(lttng QUIET IMPORTED_TARGET lttng-ust)
if(lttng_FOUND)
  add_library(lttng_tracer MODULE lttng/tracer.cpp)
  target_link_libraries(lttng_tracer PRIVATE trace_format cuda13_headers PkgConfig::lttng ${CMAKE_DL_LIBS})
endif()
