# Each version of each driver call, for telling which one cuGetProcAddress handed out.
file(GLOB typedef_headers "${CUDA13_ROOT}/include/cuda*Typedefs.h")
set(versions "")
foreach(header ${typedef_headers})
  file(READ "${header}" text)
  string(REGEX MATCHALL "\\*PFN_cu[A-Za-z0-9]+_v[0-9]+\\)" typedefs "${text}")
  list(TRANSFORM typedefs REPLACE "\\*PFN_(.+)_v([0-9]+)\\)" "{\"\\1\", \\2},\n")
  string(APPEND versions ${typedefs})
endforeach()
file(CONFIGURE OUTPUT driver_versions.inc CONTENT "${versions}")

# glibc 2.34 moved these functions into libc under new versions. Linking against stubs of the libraries that used to
# hold them records the old versions, which every glibc from 2.28 on provides.
foreach(name dl.so.2 pthread.so.0)
  string(REGEX REPLACE "\\..*" "" short "${name}")
  add_library(old_${short} SHARED old_glibc/${short}.c)
  set_target_properties(old_${short} PROPERTIES OUTPUT_NAME lib${name} PREFIX "" SUFFIX "" LIBRARY_OUTPUT_DIRECTORY old_glibc)
  target_link_options(old_${short} PRIVATE -nostdlib "LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/old_glibc/${CMAKE_SYSTEM_PROCESSOR}.map")
endforeach()

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
add_library(gputrace_shim SHARED ${sources})
compile_by_folder(gputrace_shim)
# Each of these expands the table of calls with macros of its own.
file(GLOB table_users api/*_wrappers.cpp)
set_source_files_properties(${table_users} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
check_layers(gputrace_shim shim)
target_include_directories(gputrace_shim PRIVATE "${CMAKE_CURRENT_BINARY_DIR}")
# Vectorised copies of arguments that were just stored one by one stall the hot path.
target_compile_options(gputrace_shim PRIVATE -fno-tree-slp-vectorize)
# Intel's Skylake family decodes a jump anew each time if it crosses a 32-byte boundary.
include(CheckCXXCompilerFlag)
check_cxx_compiler_flag(-Wa,-mbranches-within-32B-boundaries can_align_jumps)
if(can_align_jumps)
  target_compile_options(gputrace_shim PRIVATE -Wa,-mbranches-within-32B-boundaries)
endif()
target_link_libraries(gputrace_shim PRIVATE old_dl old_pthread shim_stubs trace_writer inspect in_job_options cuda13_headers nccl_headers)
target_link_options(gputrace_shim PRIVATE "LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map"
                    LINKER:-z,defs,-z,now,-z,nodelete,--gc-sections -static-libgcc -nodefaultlibs)
target_link_libraries(gputrace_shim PRIVATE c gcc)
set_target_properties(gputrace_shim PROPERTIES OUTPUT_NAME gputrace LIBRARY_OUTPUT_DIRECTORY "${CMAKE_BINARY_DIR}/lib"
                      SKIP_BUILD_RPATH ON LINK_DEPENDS "${CMAKE_CURRENT_SOURCE_DIR}/exports.map")
install(TARGETS gputrace_shim LIBRARY DESTINATION lib)
