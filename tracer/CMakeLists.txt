add_library(trace_format INTERFACE)
target_include_directories(trace_format INTERFACE "${PROJECT_SOURCE_DIR}")

# For code that runs inside the job, without a C++ runtime.
add_library(in_job_options INTERFACE)
target_compile_options(in_job_options INTERFACE -fno-exceptions -fno-threadsafe-statics -fvisibility=hidden
                       -fvisibility-inlines-hidden -ffunction-sections -fdata-sections -fno-plt -U_FORTIFY_SOURCE)

if(CMAKE_SYSTEM_PROCESSOR STREQUAL aarch64)
  # Both would import symbols that musl lacks, and so stop a musl program that gets the preload.
  target_compile_options(in_job_options INTERFACE -mno-outline-atomics -fno-stack-protector)
endif()

set(arch arch/${CMAKE_SYSTEM_PROCESSOR})
add_library(shim_stubs OBJECT ${arch}/stubs.cpp)

file(GLOB sources CONFIGURE_DEPENDS inspect/*.cpp ${arch}/*.cpp)
list(FILTER sources EXCLUDE REGEX "stubs.cpp$")
add_library(inspect STATIC ${sources})
target_link_libraries(inspect PUBLIC trace_format PRIVATE in_job_options cuda13_headers)

file(GLOB sources CONFIGURE_DEPENDS writer/*.cpp copy/copier*.cpp copy/mirror.cpp copy/spool.cpp)
add_library(trace_writer STATIC ${sources})
target_link_libraries(trace_writer PUBLIC inspect PRIVATE in_job_options)

file(GLOB sources CONFIGURE_DEPENDS reader/*.cpp values/*.cpp copy/copied_trace.cpp copy/spooled_traces.cpp)
add_library(trace_reader STATIC ${sources})
target_link_libraries(trace_reader PUBLIC inspect libraries::fmt PRIVATE libraries::elfutils libraries::zlib libraries::zstd)

foreach(target inspect trace_writer trace_reader)
  compile_by_folder(${target})
endforeach()
