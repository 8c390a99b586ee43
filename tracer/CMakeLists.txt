add_library(trace_format INTERFACE)
target_include_directories(trace_format INTERFACE "${PROJECT_SOURCE_DIR}")

# For code that runs inside the job, without a C++ runtime.
add_library(in_job_options INTERFACE)
target_compile_options(in_job_options INTERFACE -fno-exceptions -fno-threadsafe-statics -fvisibility=hidden
                       -fvisibility-inlines-hidden -ffunction-sections -fdata-sections -fno-plt -U_FORTIFY_SOURCE)

file(GLOB sources CONFIGURE_DEPENDS inspect/*.cpp)
add_library(inspect STATIC ${sources})
target_link_libraries(inspect PUBLIC trace_format PRIVATE in_job_options cuda13_headers)

file(GLOB sources CONFIGURE_DEPENDS writer/*.cpp)
add_library(trace_writer STATIC ${sources})
target_link_libraries(trace_writer PUBLIC inspect PRIVATE in_job_options)

file(GLOB sources CONFIGURE_DEPENDS reader/*.cpp)
add_library(trace_reader STATIC ${sources})
target_link_libraries(trace_reader PUBLIC inspect libraries::fmt PRIVATE libraries::elfutils libraries::zstd)
